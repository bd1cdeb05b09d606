"""Runs single steps of a plan on arrays that a test supplies."""

import ctypes
import mmap
from array import array

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from atomic._engine import Engine, Feed
from atomic._gguf import GGUF, TYPES, Tensor
from atomic._sequence import Sequence
from atomic.models._plan import Plan


def guarded(data):
    """A map that holds `data` just before a page that faults when read; also its offset there."""
    end = len(data) + -len(data) % mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    memory[end - len(data) : end] = data
    guard = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory, end - len(data)


def encode(values, kind):
    """The stored bytes, and the floats that they stand for by the `gguf` package."""
    values = np.asarray(values, np.float32)
    if kind == "q6_k":  # which it cannot write: any bytes will do, with a fitting scale
        shape = (len(values), values.shape[1] // 256)
        codes = np.random.default_rng(0).integers(256, size=(*shape, 208), dtype=np.uint8)
        scales = np.float16(values.reshape(*shape, 256)[..., :1] / 1000).view(np.uint8)
        stored = np.concatenate([codes, scales], axis=-1).reshape(len(values), -1)
    else:
        stored = gguf.quantize(values, Type[kind.upper()])
    return stored, gguf.dequantize(stored, Type[kind.upper()])


class MemoryFile(GGUF):
    """Tensors, as {name: (stored array, type, shape)}; the last one ends at a guard page."""

    def __init__(self, tensors):
        self.path, self.keys, self.tensors = "memory", {}, {}
        self.data, offset = guarded(b"".join(data.tobytes() for data, _, _ in tensors.values()))
        for name, (data, kind, shape) in tensors.items():
            self.tensors[name] = Tensor(TYPES[Type[kind.upper()]], shape, offset)
            offset += data.nbytes


def floats(values):
    return np.asarray(values, np.float32), "f32", np.shape(values)


class Rig:
    def __init__(self, tensors=None, pack=True):
        tensors = {"token_embd.weight": floats([[0]]), **(tensors or {})}
        self.plan = Plan(MemoryFile(tensors), pack)
        self.plan.token_work = 1  # the engine divides by it, and a rig may have no product
        self.engine = self.sequence = None

    def buffer(self, role, width):
        return self.plan.arena.buffer(role, width)

    def _view(self, buffer, rows):
        start, stride = buffer["offset"], buffer["stride"]
        memory = self.engine.arena[start : start + 4 * rows * stride].view(np.float32)
        return memory.reshape(rows, stride)[:, : buffer["width"]]

    def run(self, inputs, out, tokens=None):
        """Fills each (buffer, rows), runs one batch, and returns the rows of `out`."""
        if self.engine is None:
            self.engine, self.sequence = Engine(self.plan, 2, None), Sequence(self.plan)
        tokens = tokens or [0] * len(inputs[0][1])
        for buffer, values in inputs:
            self._view(buffer, len(tokens))[:] = values
        self.engine._speed = 1e30  # or it might be cut into several batches
        self.engine.run([Feed(self.sequence, array("i", tokens), 0)])
        return self._view(out, len(tokens)).copy()

"""Runs single steps of a plan on arrays that a test supplies."""

import ctypes
import mmap
import sys
from array import array

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from atomic.plan import Plan
from atomic.runtime import Engine, Feed, Sequence, Workers
from atomic.store.gguf import GGUF, TYPES, Tensor

HALVES_AT = {  # the bytes of a block at which its F16 numbers start
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "iq4_nl": (0,),
    "iq4_xs": (0,),
    "tq2_0": (64,),
}


def guarded(data):
    """A map that holds `data` just before a page that faults when read; also its offset there."""
    end = len(data) + -len(data) % mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    memory[end - len(data) : end] = data
    guard = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + end)
    size, before = ctypes.c_size_t(mmap.PAGESIZE), ctypes.byref(ctypes.c_ulong())
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(guard, size, 1, before)
    else:
        assert ctypes.CDLL(None).mprotect(guard, size, 0) == 0
    return memory, end - len(data)


def encode(values, kind):
    """The stored bytes, and the floats that they stand for by the `gguf` package."""
    values = np.asarray(values, np.float32)
    if kind in HALVES_AT:  # which it cannot write: any bytes will do, with fitting scales
        block, size = gguf.GGML_QUANT_SIZES[Type[kind.upper()]]
        blocks = values.reshape(len(values), -1, block)
        stored = np.random.default_rng(0).integers(
            256, size=(*blocks.shape[:2], size), dtype=np.uint8
        )
        for i, at in enumerate(HALVES_AT[kind]):
            stored[..., at : at + 2] = np.float16(blocks[..., i : i + 1] / 1000).view(np.uint8)
        stored = stored.reshape(len(values), -1)
    else:
        stored = gguf.quantize(values, Type[kind.upper()])
    return stored, gguf.dequantize(stored, Type[kind.upper()])


class MemoryFile(GGUF):
    """Tensors, as {name: (stored array, type, shape)}; the last one ends at a guard page."""

    is_rotated = False

    def __init__(self, tensors):
        self.path, self.keys, self.tensors, self.parts = "memory", {}, {}, []
        self._data, offset = guarded(b"".join(data.tobytes() for data, _, _ in tensors.values()))
        for name, (data, kind, shape) in tensors.items():
            self.tensors[name] = Tensor(TYPES[Type[kind.upper()]], shape, self.data, offset)
            offset += data.nbytes

    def check_unchanged(self):
        """No other program can write to it."""


def floats(values):
    return np.asarray(values, np.float32), "f32", np.shape(values)


class Rig:
    def __init__(self, tensors=None, pack=True, kv=None):
        tensors = {"token_embd.weight": floats([[0]]), **(tensors or {})}
        self.plan = Plan(MemoryFile(tensors), pack, kv=kv)
        self.plan.token_work = 1  # the engine divides by it, and a rig may have no product
        self.engine = self.sequence = None

    def buffer(self, role, width):
        return self.plan.arena.buffer(role, width)

    def _view(self, buffer, rows):
        start, stride = buffer.offset, buffer.stride
        memory = self.engine.arena[start : start + 4 * rows * stride].view(np.float32)
        return memory.reshape(rows, stride)[:, : buffer.width]

    def run(self, inputs, out, tokens=None):
        """Fills each (buffer, rows), runs one batch, and returns the rows of `out`."""
        if self.engine is None:
            self.engine, self.sequence = Engine(self.plan, Workers(2), None), Sequence(self.plan)
        tokens = tokens or [0] * len(inputs[0][1])
        for buffer, values in inputs:
            self._view(buffer, len(tokens))[:] = values
        self.engine._speed = 1e30  # or it might be cut into several batches
        self.engine.run([Feed(self.sequence, array("i", tokens), 0)])
        return self._view(out, len(tokens)).copy()

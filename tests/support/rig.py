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

KINDS = {kind.name.lower(): kind for kind in TYPES.values()}

# The types whose blocks are drawn at random, and the bytes at which their F16 numbers start.
HALVES_AT = {
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "tq1_0": (52,),
    "tq2_0": (64,),
    **dict.fromkeys(("iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"), (0,)),
    **dict.fromkeys(("iq1_s", "q1_0", "q2_0"), (0,)),
    **dict.fromkeys(("iq1_m", "mxfp4", "nvfp4"), ()),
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


def decode(stored, kind):
    """By the `gguf` package, if it can."""
    if kind not in ("q1_0", "q2_0"):
        return gguf.dequantize(stored, Type[kind.upper()])
    blocks = stored.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if kind == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].view(np.float16) * levels).reshape(len(stored), -1)


def set_scales(blocks, kind, scales):
    """In place. `scales` has a last axis of at least two."""
    for i, at in enumerate(HALVES_AT.get(kind, (0, 2) if kind == "q5_1" else (0,))):
        blocks[..., at : at + 2] = np.float16(scales[..., i : i + 1]).view(np.uint8)
    if kind == "mxfp4":
        blocks[..., 0] = np.frexp(scales[..., 0])[1] + 127
    if kind == "iq1_m":  # in the top nibbles of four halves
        nibbles = np.float16(scales[..., :1]).view(np.uint16) >> [0, 4, 8, 12] & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4


def encode(values, kind):
    """The stored bytes, and the floats that they stand for."""
    values = np.asarray(values, np.float32)
    if kind in HALVES_AT:  # any bytes will do, with fitting scales
        blocks = values.reshape(len(values), -1, KINDS[kind].block)
        shape = *blocks.shape[:2], KINDS[kind].block_bytes
        stored = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        set_scales(stored, kind, blocks / 1000)
        stored = stored.reshape(len(values), -1)
    else:
        stored = gguf.quantize(values, Type[kind.upper()])
    return stored, decode(stored, kind)


class MemoryFile(GGUF):
    """Tensors, as {name: (stored array, type, shape)}; the last one ends at a guard page."""

    is_rotated = False

    def __init__(self, tensors):
        self.path, self.keys, self.tensors, self.parts = "memory", {}, {}, []
        self._data, offset = guarded(b"".join(data.tobytes() for data, _, _ in tensors.values()))
        for name, (data, kind, shape) in tensors.items():
            self.tensors[name] = Tensor(KINDS[kind], shape, self.data, offset)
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

"""A pytest plug-in for runs under AddressSanitizer, which does not watch mapped memory.

It takes the engine's memory from the heap, and puts a forbidden gap after each part of the arena.
"""

import ctypes

import numpy as np

from atomic import platform
from atomic._kernels import native
from atomic.plan.arena import Arena
from atomic.runtime import Engine

_PAGE, _GAP = 4096, 256

assert ctypes.CDLL(native.__file__)["__asan_init"], "the kernels are not instrumented"
_poison = ctypes.CDLL(None)["__asan_poison_memory_region"]
_poison.argtypes = ctypes.c_void_p, ctypes.c_size_t
_claim, _start, _map = Arena._claim, Engine.__init__, platform.allocate
_next_gaps = []


def _allocate(size, huge=False):
    if size > 1 << 32:  # to be refused
        return _map(size, huge)
    memory = np.zeros(size + 2 * _PAGE, np.uint8)
    start = _PAGE - memory.ctypes.data % _PAGE
    gaps = [(-start, 0), (size, len(memory) - start), *_next_gaps]
    _next_gaps.clear()
    for first, end in gaps:
        _poison(memory.ctypes.data + start + first, end - first)
    return memory[start : start + size]


def _claim_with_gap(arena, size):
    offset = _claim(arena, size + _GAP)
    vars(arena).setdefault("gaps", []).append((offset + size, arena.size))
    return offset


def _start_with_gaps(engine, plan, *arguments):
    _next_gaps[:] = plan.arena.gaps
    _start(engine, plan, *arguments)


Arena._claim, Engine.__init__, platform.allocate = _claim_with_gap, _start_with_gaps, _allocate

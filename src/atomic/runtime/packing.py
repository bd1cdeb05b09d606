"""Copies a file's matrices into the panels that the kernels read fastest, a batch at a time."""

import warnings
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic._kernels import native
from atomic.errors import Notice
from atomic.plan import Plan, round_up
from atomic.plan.steps import Matrix
from atomic.platform.locks import importing
from atomic.store.gguf import Tensor

_BATCH_BYTES = 16 << 20  # of the file in memory at once, or a huge page for each thread


class Rows(NamedTuple):
    matrix: Matrix
    memory: NDArray[np.uint8]  # keeps its address valid
    file_range: tuple[mmap, int, int]


class Batch(NamedTuple):
    parts: list[Rows]
    packed_end: int  # after it, the tensors whose panels start before this offset are whole


def _as_q8_0(stored: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.uint8]:
    with importing:
        import gguf

    kinds = gguf.GGMLQuantizationType
    with np.errstate(all="ignore"):  # NaN stays NaN, and is reported when it reaches the logits
        values = gguf.dequantize(stored, kinds(tensor.type.number))
        return np.ascontiguousarray(gguf.quantize(values, kinds.Q8_0))


def runs_unpacked(plan: Plan) -> bool:
    """Whether the plan's matrices can be read from the file until they are packed."""
    tensors, columns = plan.file.tensors, plan.arena.columns
    return all(
        tensors[name].type.has_kernels and columns[name] % native.BLOCK == 0
        for name in plan.arena.packed
    )


def batches(plan: Plan, threads: int) -> Iterator[Batch]:
    file, arena = plan.file, plan.arena
    if foreign := {t.type.name for t in file.tensors.values() if not t.type.has_kernels}:
        warning = (
            f"there are no kernels for {', '.join(sorted(foreign))}; "
            "it is converted to Q8_0, which takes time and more memory"
        )
        warnings.warn(warning, Notice, stacklevel=2)
    parts: list[Rows] = []
    room = most = max(_BATCH_BYTES, threads * platform.HUGE_PAGE)
    for name, panels in arena.packed.items():
        tensor, kind, cols = file.tensors[name], arena.format_of(name), arena.columns[name]
        stored = tensor.stored().reshape(-1, tensor.type.bytes_of(cols))
        budget = most if tensor.type.has_kernels else _BATCH_BYTES // 32
        step = round_up(budget // stored.shape[1] + 1, native.STRIP)
        for row in range(0, len(stored), step):
            rows = stored[row : row + step]
            ready = rows if tensor.type.has_kernels else _as_q8_0(rows, tensor)
            if ready.nbytes > room:
                yield Batch(parts, panels)
                parts, room = [], most
            start = panels + row * kind.bytes_of(round_up(cols))
            matrix = Matrix(name, start, ready.ctypes.data, 0, kind.number, len(rows), cols)
            file_range = tensor.file, tensor.offset + row * stored.shape[1], rows.nbytes
            parts.append(Rows(matrix, ready, file_range))
            room -= ready.nbytes
    yield Batch(parts, arena.size)

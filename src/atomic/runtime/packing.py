"""Copies a file's matrices into the panels that the kernels read fastest, a batch at a time."""

import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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


# Told how many matrices have been packed, and of how many, while a model loads.
on_packing = ContextVar[Callable[[int, int], None] | None]("on_packing", default=None)


class _Rows(NamedTuple):
    matrix: Matrix
    memory: NDArray[np.uint8]  # keeps its address valid
    file_range: tuple[mmap, int, int]


def _as_q8_0(stored: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.uint8]:
    with importing:
        import gguf

    kinds = gguf.GGMLQuantizationType
    with np.errstate(all="ignore"):  # NaN stays NaN, and is reported when it reaches the logits
        values = gguf.dequantize(stored, kinds(tensor.type.number))
        return np.ascontiguousarray(gguf.quantize(values, kinds.Q8_0))


def _batches(plan: Plan, threads: int) -> Iterator[list[_Rows]]:
    file, arena = plan.file, plan.arena
    if foreign := {t.type.name for t in file.tensors.values() if not t.type.has_kernels}:
        warning = (
            f"there are no kernels for {', '.join(sorted(foreign))}; "
            "it is converted to Q8_0, which takes time and more memory"
        )
        warnings.warn(warning, Notice, stacklevel=2)
    parts: list[_Rows] = []
    room = most = max(_BATCH_BYTES, threads * platform.HUGE_PAGE)
    for done, (name, panels) in enumerate(arena.packed.items()):
        if report := on_packing.get():
            report(done, len(arena.packed))
        tensor, kind, cols = file.tensors[name], arena.format_of(name), arena.columns[name]
        stored = tensor.stored().reshape(-1, tensor.type.bytes_of(cols))
        budget = most if tensor.type.has_kernels else _BATCH_BYTES // 32
        step = round_up(budget // stored.shape[1] + 1, native.STRIP)
        for row in range(0, len(stored), step):
            rows = stored[row : row + step]
            ready = rows if tensor.type.has_kernels else _as_q8_0(rows, tensor)
            if ready.nbytes > room:
                yield parts
                parts, room = [], most
            start = panels + row * kind.bytes_of(round_up(cols))
            matrix = Matrix(name, start, ready.ctypes.data, 0, kind.number, len(rows), cols)
            file_range = tensor.file, tensor.offset + row * stored.shape[1], rows.nbytes
            parts.append(_Rows(matrix, ready, file_range))
            room -= ready.nbytes
    yield parts


def pack(plan: Plan, threads: int, write_panels: Callable[[list[dict[str, object]]], None]) -> None:
    """Packs every matrix that the plan wants so, and lets go of the file's pages behind it."""
    for batch in _batches(plan, threads):
        write_panels([vars(rows.matrix) for rows in batch])
        for rows in batch:
            platform.let_go(*rows.file_range)
    for part in (plan.file, *plan.file.parts):
        platform.let_go(part.data, 0, len(part.data))

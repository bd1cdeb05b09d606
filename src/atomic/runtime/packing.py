"""Copies a file's matrices into the panels that the kernels read fastest, a batch at a time."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from mmap import mmap
from typing import NamedTuple

from atomic import platform
from atomic._kernels import native
from atomic.plan import Plan, grid_address, round_up
from atomic.plan.steps import Matrix

_BATCH_BYTES = 16 << 20  # of the file in memory at once, or a huge page for each thread


# Told how many matrices have been packed, and of how many, while a model loads.
on_packing = ContextVar[Callable[[int, int], None] | None]("on_packing", default=None)


class _Rows(NamedTuple):
    matrix: Matrix
    file_range: tuple[mmap, int, int]


def _batches(plan: Plan, threads: int) -> Iterator[list[_Rows]]:
    file, arena = plan.file, plan.arena
    parts: list[_Rows] = []
    room = most = max(_BATCH_BYTES, threads * platform.HUGE_PAGE)
    for done, (name, panels) in enumerate(arena.packed.items()):
        if report := on_packing.get():
            report(done, len(arena.packed))
        tensor, cols = file.tensors[name], arena.columns[name]
        kind, grid = tensor.type, grid_address(tensor.type.name)
        stored = tensor.stored().reshape(-1, kind.bytes_of(cols))
        step = round_up(most // stored.shape[1] + 1, native.STRIP)
        for row in range(0, len(stored), step):
            rows = stored[row : row + step]
            if rows.nbytes > room:
                yield parts
                parts, room = [], most
            start = panels + row * kind.bytes_of(round_up(cols), packed=True)
            matrix = Matrix(name, start, rows.ctypes.data, 0, kind.number, len(rows), cols, grid)
            file_range = tensor.file, tensor.offset + row * stored.shape[1], rows.nbytes
            parts.append(_Rows(matrix, file_range))
            room -= rows.nbytes
    yield parts


def pack(plan: Plan, threads: int, write_panels: Callable[[list[dict[str, object]]], None]) -> None:
    """Packs every matrix that the plan wants so, and lets go of the file's pages behind it."""
    for batch in _batches(plan, threads):
        write_panels([vars(rows.matrix) for rows in batch])
        for rows in batch:
            platform.let_go(*rows.file_range)
    for part in (plan.file, *plan.file.parts):
        platform.let_go(part.data, 0, len(part.data))

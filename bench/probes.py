"""How fast this machine reads a model's weights, and multiplies bytes."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from mmap import mmap

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.plan import round_up
from atomic.runtime import Engine

_STREAMS = (1, 2, 4)
_SECONDS = 0.015  # of each probe
_LINE = 64
_TASK_MULTIPLE = max(_STREAMS) * _LINE  # or a task would skip its last bytes
_TASK_BYTES = 1 << 20
_MOST_TASKS = 16  # for each thread
_MOST_BYTES = 2 << 30  # far beyond any cache
_ARENA_GAP = 128  # alignment; a wider one is a buffer, whose pages may never have been written
_FILE_GAP = 1 << 16  # norms and biases

Memory = NDArray[np.uint8]


def _joined(memory: Memory, spans: list[tuple[int, int]], gap: int) -> Iterator[Memory]:
    """Spans of (start, size), as one where less than `gap` parts them."""
    runs: list[list[int]] = []
    for start, size in sorted(spans):
        if runs and start - runs[-1][1] < gap:
            runs[-1][1] = start + size
        else:
            runs.append([start, start + size])
    return (memory[round_up(start, _LINE) : end] for start, end in runs)


def weight_regions(engine: Engine) -> list[Memory]:
    """The memory that the engine's products read, in the arena and in the mapped file."""
    arena = engine.plan.arena
    packed = [(offset, values.nbytes) for offset, values in arena.constants]
    mapped: dict[mmap, list[tuple[int, int]]] = {}
    for name in engine.plan.multiplied_tensors:
        tensor, cols = arena.file.tensors[name], arena.columns[name]
        if name in arena.packed:
            rows = round_up(math.prod(tensor.shape) // cols, native.STRIP)
            size = rows * tensor.type.bytes_of(round_up(cols), packed=True)
            packed.append((arena.packed[name], size))
        else:
            mapped.setdefault(tensor.file, []).append((tensor.offset, tensor.size))
    regions = list(_joined(engine.arena, packed, _ARENA_GAP))
    for file, spans in mapped.items():
        regions += _joined(np.frombuffer(file, np.uint8), spans, _FILE_GAP)
    # On a scrap, a probe would time the call and not the memory.
    least = max(_TASK_MULTIPLE, max(map(len, regions)) // 100)
    return [region for region in regions if len(region) >= least]


def _rate(work: Callable[[], int]) -> float:
    started, done = time.perf_counter(), 0
    while True:
        done += work()
        if (seconds := time.perf_counter() - started) >= _SECONDS:
            return done / seconds


class Probes:
    """The best rates so far. They read the model's own weights, so that they take no more memory
    and the caches help them as they help the model.
    """

    def __init__(self, engine: Engine) -> None:
        self.bandwidth = 0.0  # bytes a second
        self.int8_peak = 0.0  # multiply-adds a second
        self._engine = engine
        self._reads: list[tuple[Memory, int]] = []  # with the number of tasks
        left, threads = _MOST_BYTES, engine.threads
        for region in weight_regions(engine):
            size = min(len(region), left)
            each = max(1, min(_MOST_TASKS, size // (threads * _TASK_BYTES)))
            if tasks := min(threads * each, size // _TASK_MULTIPLE):
                self._reads.append((region[: size - size % (tasks * _TASK_MULTIPLE)], tasks))
            left -= size

    def _read(self, streams: int) -> int:
        for region, tasks in self._reads:
            self._engine.runner.probe_read(region, streams, tasks)
        return sum(len(region) for region, _ in self._reads)

    def _multiply(self) -> int:
        tasks = 2 * self._engine.threads
        self._engine.runner.probe_dots(tasks)
        return tasks * native.PROBE_WORK

    def run(self) -> None:
        self._engine.workers.in_turn(self._run)

    def _run(self) -> None:
        self.int8_peak = max(self.int8_peak, _rate(self._multiply))
        for streams in _STREAMS:
            self.bandwidth = max(self.bandwidth, _rate(partial(self._read, streams)))

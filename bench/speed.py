"""Times prefill and decode in our own engine."""

import re
import time
from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.bench.workload import Test, context_ids
from atomic.plan import Plan
from atomic.plan.steps import products_of
from atomic.runtime import Engine, Feed, Sequence

OUTSIDE = "outside C"
_SIMULATED_CORES = (2, 4, 8, 16)


def contexts(engine: Engine, depth: int, count: int) -> list[Sequence]:
    """Returns sequences prefilled to `depth`. Forks would share KV pages, and so read less."""
    first = Sequence(engine.plan)
    engine.run([Feed(first, array("i", context_ids(depth, engine.plan.vocabulary)), 0)])
    others = [Sequence(engine.plan) for _ in range(count - 1)]
    for other in others:
        other.hold(first.tokens[:], [])
        other.state[:] = first.state
        for page in other.needed_pages(depth):
            other.pages[page][:] = first.pages[page]
    return [first, *others]


def _step_labels(plan: Plan) -> list[str]:
    labels = []
    for step in plan.steps:
        tensors = [name for product in products_of(step) for name in product.tensors]
        roles = [re.sub(r"^blk\.\d+\.|\.weight$", "", name) for name in tensors]
        if any(product.result == native.LOGITS for product in products_of(step)):
            roles = ["logits"]
        labels.append(f"{step.kind} {'+'.join(roles)}".strip())
    return labels


class Timer:
    """Runs one test, each time from the same contexts."""

    def __init__(self, engine: Engine, test: Test, starts: list[Sequence]) -> None:
        self._engine, self._starts = engine, starts
        self.state_bytes = 0  # of all the sequences, at the end of a run
        batches = (test.batches(engine.plan.vocabulary, i) for i in range(test.sequences))
        self._passes = [[array("i", ids) for ids in rows] for rows in zip(*batches, strict=True)]
        self._run(self._passes[:1])  # warms the caches, and faults the arena in

    def _run(self, passes: "list[list[array[int]]]") -> float:
        sequences = [start.fork() for start in self._starts]
        feeds = [
            [Feed(sequence, ids, 1) for sequence, ids in zip(sequences, rows, strict=True)]
            for rows in passes
        ]
        started = time.perf_counter()
        for together in feeds:
            self._engine.run(together)
        seconds = time.perf_counter() - started
        self.state_bytes = sum(sequence.size for sequence in sequences)
        return seconds

    def seconds(self) -> float:
        return self._run(self._passes)

    def _profiled(self, cores: int) -> tuple[float, NDArray[np.float64]]:
        """Returns the seconds of one more run, and of each field of `profile_t` in each step."""
        engine = self._engine
        nanoseconds = np.zeros((len(engine.plan.steps), 4), np.int64)
        engine.profile(nanoseconds, cores)
        try:
            return self.seconds(), nanoseconds.T / 1e9
        finally:
            engine.profile(None, engine.threads)

    def profile(self) -> dict[str, object]:
        """Returns the fields that `--profile` adds to a result."""
        threads = self._engine.threads
        total, (in_steps, in_jobs, busy, _) = self._profiled(threads)
        seconds = defaultdict[str, float](float)
        for label, spent in zip(_step_labels(self._engine.plan), in_steps.tolist(), strict=True):
            seconds[label] += spent
        seconds[OUTSIDE] = total - sum(seconds.values())
        return {
            "profile": dict(sorted(seconds.items(), key=lambda item: -item[1])),
            "serial_share": 1 - in_jobs.sum() / total,
            "waiting_share": (in_jobs.sum() - busy.sum() / threads) / total,
            "simulated_seconds": {str(cores): self._simulate(cores) for cores in _SIMULATED_CORES},
        }

    def _simulate(self, cores: int) -> float:
        """Returns the seconds of a run on `cores`, with tasks as fast as here and free barriers."""
        total, (_, in_jobs, _, simulated) = self._profiled(cores)
        return float(total - in_jobs.sum() + simulated.sum())

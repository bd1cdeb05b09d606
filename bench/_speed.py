"""Tokens a second, measured as llama-bench does: random tokens, and no sampling."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from atomic._model import Model


class Test(NamedTuple):
    kind: str  # "pp" reads the tokens as one prompt; "tg" takes them one at a time
    tokens: int
    depth: int  # tokens already in the context

    def token_ids(self, vocabulary: int) -> tuple[list[int], list[list[int]]]:
        """The context, and the batches to time."""
        ids = random.Random(0).choices(range(vocabulary), k=self.depth + self.tokens)
        context, timed = ids[: self.depth], ids[self.depth :]
        return context, [timed] if self.kind == "pp" else [[token] for token in timed]


class PeerError(Exception):
    """A peer is missing or failed; this is shown in place of its speed."""


Timer = Callable[[], float]  # runs a test once; returns tokens a second


class Peer(NamedTuple):
    name: str
    timers: Callable[[Test], dict[str, Timer]]  # one for each of its settings


def summary(runs: list[float]) -> dict[str, float]:
    return {"tok_s": median(runs), "tok_s_min": min(runs), "tok_s_max": max(runs)}


@dataclass
class PeerResult:
    name: str
    runs: dict[str, list[float]] = field(default_factory=dict)  # by setting
    error: str = ""

    def beside(self, ours: list[float]) -> dict[str, object]:
        """Its best setting, and the median ratio of each of our runs to its run beside it."""
        if self.error:
            return {"name": self.name, "error": self.error}
        setting, theirs = max(self.runs.items(), key=lambda item: median(item[1]))
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        return {"name": self.name, "setting": setting, **summary(theirs), "ratio": ratio}


def _timer(model: Model, test: Test) -> Timer:
    context, batches = test.token_ids(model._engine.plan.vocabulary)
    start = model.session()
    if context:
        start.feed(context)
    start.fork().feed(batches[0])  # warms the caches, and faults the arena in

    def once() -> float:
        session = start.fork()
        started = time.perf_counter()
        for batch in batches:
            session.feed(batch)
        return test.tokens / (time.perf_counter() - started)

    return once


def measure(
    model: Model, test: Test, repetitions: int, peers: Sequence[Peer]
) -> tuple[list[float], list[PeerResult]]:
    """Runs us and the peers in turn, so that a drift in the machine's speed falls on all alike."""
    once, runs = _timer(model, test), []
    results = [PeerResult(peer.name) for peer in peers]
    for _ in range(repetitions):
        runs.append(once())
        for peer, result in zip(peers, results, strict=True):
            try:
                for setting, timer in () if result.error else peer.timers(test).items():
                    result.runs.setdefault(setting, []).append(timer())
            except PeerError as error:
                result.error = str(error)
    return runs, results

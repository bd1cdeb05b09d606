"""The part of llama-bench's command line that peers are run with, for engines in Python."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Protocol

from atomic.bench.workload import Test, context_ids


class Subject(Protocol):
    vocabulary: int
    weight_bytes: int | None  # if they are not the file's

    def reset(self) -> None: ...

    def feed(self, ids: list[int]) -> object:
        """Appends tokens, and computes the logits after the last."""


def _counts(text: str) -> list[int]:
    return [count for count in map(int, text.split(",")) if count]


def _speed(subject: Subject, test: Test) -> float:
    batches = test.batches(subject.vocabulary)
    subject.reset()
    subject.feed(batches[0])  # warm-up
    subject.reset()
    if test.depth:
        subject.feed(context_ids(test.depth, subject.vocabulary))
    started = time.perf_counter()
    for batch in batches:
        subject.feed(batch)
    return test.tokens / (time.perf_counter() - started)


def main(load: Callable[[argparse.Namespace], Subject]) -> None:
    parser = argparse.ArgumentParser()
    for flag in ("-t", "-d", "-r", "-fa"):
        parser.add_argument(flag, type=int, default=0)
    for flag in ("-p", "-n"):
        parser.add_argument(flag, type=_counts, default=[])
    parser.add_argument("-m")
    parser.add_argument("-o")
    flags = parser.parse_args()
    tests = [Test("pp", tokens, flags.d) for tokens in flags.p]
    tests += [Test("tg", tokens, flags.d) for tokens in flags.n]
    try:
        subject = load(flags)
    except ModuleNotFoundError as error:
        raise SystemExit(f"it needs the module {error.name}; install it") from None
    except Exception as error:  # of many kinds, and only the last line is shown
        raise SystemExit(" ".join(f"it cannot load the model: {error}".split())[:300]) from None
    weights = {"weight_bytes": subject.weight_bytes}
    print(json.dumps([{"avg_ts": _speed(subject, test), **weights} for test in tests]))

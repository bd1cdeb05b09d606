"""How well the confidence tells the bundled model's right answers from its wrong ones.

Run as `python -m bench.scripts.confidence`.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np

import atomic
from atomic.bench.reasoning import Question, frozen, grade, greedy_replies, questions_in
from atomic.generation import End
from atomic.serve.confidence import DEFAULT_THRESHOLD
from atomic.train.tasks import generator

_THRESHOLDS = sorted({0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, DEFAULT_THRESHOLD})


class Outcome(NamedTuple):
    declined: bool
    right: bool
    confidence: float


def outcomes(model: atomic.Model, questions: Sequence[Question]) -> Iterator[Outcome]:
    """Greedy. Any answer to a question that should be declined is wrong."""
    for index, events in greedy_replies(model, questions, logprobs=0, decline_below=0):
        outcome = grade(model, questions[index], events).outcome
        (confidence,) = (event.confidence or 0 for event in events if isinstance(event, End))
        yield Outcome(outcome == "declined", outcome == "right", confidence)


def auroc(right: list[float], wrong: list[float]) -> float:
    """The chance that a right answer has more confidence than a wrong one; a tie counts half."""
    return float(np.sign(np.subtract.outer(right, wrong)).mean() + 1) / 2


def _report(name: str, found: list[Outcome]) -> None:
    answered = [each for each in found if not each.declined]
    right, wrong = ([e.confidence for e in answered if e.right == r] for r in (True, False))
    area = f"{auroc(right, wrong):.3f}" if right and wrong else "-"
    print(f"{name}: {len(found):,} questions, {len(found) - len(answered):,} declined, ", end="")
    print(f"{len(right):,} right, {len(wrong):,} wrong; AUROC {area}")
    print("  threshold   declined  accuracy of the rest  wrong caught  right lost")
    for threshold in _THRESHOLDS:
        kept = [each.right for each in answered if each.confidence >= threshold]
        shares = (kept, [c < threshold for c in wrong], [c < threshold for c in right])
        accuracy, caught, lost = (f"{fmean(each):.1%}" if each else "-" for each in shares)
        declined = 1 - len(kept) / len(found)
        print(f"  {threshold:9.2f}  {declined:9.1%}  {accuracy:>20}  {caught:>12}  {lost:>10}")


def _validation(count: int) -> list[Question]:
    random, mix = Random(0), dict.fromkeys(generator.KINDS, 1.0)
    drawn = (generator.mixed_example(mix, random, "validation") for _ in range(count))
    return [Question(each.kind, each.question, each.answer) for each in drawn]


def _sample(name: str, count: int | None) -> list[Question]:
    every = frozen(name)
    return Random(0).sample(every, min(count or len(every), len(every)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", help="a GGUF file; default: the bundled model")
    add("-t", "--threads", type=int)
    add("-f", "--file", type=Path, help="JSONL of questions and answers, in place of the sets")
    add("--limit", type=int, help="questions from each set")
    add("--validation", action="store_true", help="on these alone may a threshold be chosen")
    arguments = parser.parse_args()
    model = atomic.load(arguments.model, threads=arguments.threads)
    if arguments.file:
        questions = questions_in(arguments.file)[: arguments.limit]
        _report(arguments.file.name, list(outcomes(model, questions)))
        return
    if arguments.validation:
        _report("validation", list(outcomes(model, _validation(arguments.limit or 4000))))
        return
    together: list[Outcome] = []
    for name in ("numbers", "wordings", "free"):
        _report(name, found := list(outcomes(model, _sample(name, arguments.limit))))
        together += found
    _report("together", together)


if __name__ == "__main__":
    main()

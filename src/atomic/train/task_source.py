"""Training on the built-in reasoning tasks."""

from collections.abc import Iterator
from random import Random
from typing import Any

from atomic.chat import normalized
from atomic.train import vocabulary
from atomic.train.sources import Sample, Turn, reasoning_turn, sample_of
from atomic.train.tasks import generator, turkish
from atomic.train.tasks.word_problems import FORMULAS

# How often each kind is drawn; those not named have weight 1.
_WEIGHTS = {
    **dict.fromkeys(generator.PUBLISHED_KINDS, 2),
    **dict.fromkeys(["add", "subtract", "multiply", "out_of_range", "drill"], 2.5),
    **dict.fromkeys(["comparison", "syllogism", "divide", "expression", "progression"], 4),
    **dict.fromkeys(["gain_loss", "price_extra", "budget", "discount"], 3),
    "greeting": 0.7,
    "unrelated": 9,
    "turkish": 21,
    "story": 190,
}
_EVERY_KIND = {kind: _WEIGHTS.get(kind, 1) for kind in [*generator.KINDS, "drill"]}
_FINISH = {"story": 45, "turkish": 8, "unrelated": 5, "drill": 6, "comparison": 6, "progression": 3}
_PUBLISHED = dict.fromkeys(generator.PUBLISHED_KINDS, 3.0)
_PUBLISHED |= {"gain_loss": 7, "price_extra": 7, "syllogism": 4.5, "budget": 4.5, "discount": 4.5}
_PUBLISHED |= {"progression": 4.5, "comparison": 6, "count_even": 1, "minimum": 1.5}
# From these shares of the budget on. Reading is slowest to learn, and arithmetic must end up exact.
_MIXES: dict[str, dict[float, dict[str, float]]] = {
    "reasoning": {
        0: _EVERY_KIND | {"story": 60, "turkish": 12},
        0.13: _EVERY_KIND,
        0.4: _EVERY_KIND | {"story": 135, "turkish": 16, "drill": 14, "expression": 7},
        0.91: _EVERY_KIND | dict.fromkeys(FORMULAS.keys() & generator.KINDS.keys(), 2.5) | _FINISH,
    },
    "published": {0: _PUBLISHED},
}

# The scratchpads' fixed phrases, a token each, so that training spends its time on the rest.
_PHRASES = (
    *("Question:", "1. Work out", "1. Given:", "1. If", ", so", " (borrow),", ".\n", ", point,"),
    *(f".\n{number}." for number in range(2, 16)),
    *(f" ({negation}{letter})" for negation in ("", "not ") for letter in "AB"),
    *(" (C)", " (D)", " Given:", " Asked:", " The order is", " (keep", " (yes,", " (no,", "),"),
    *(f" {letter}=" for letter in "abcdefg"),
    *(" With the point,", ": move the point", " Each step is", "1. The terms are"),
    *(" Known:", ", asked:", " The rule has", " not A", " not B"),
    *("1. Hesapla:", ", yani", " (ödünç),", " how many", " how much"),
    *(" Backwards,", " In short,"),
    *("1. This is not a", " kind of", " that I learnt", "1. I only work", " of up to four"),
    *("I cannot answer", "Cannot tell", "Yes", "No"),
)
_FOR_TOKENIZER = 40_000  # examples

# The share of word problems that end after their first step, which says what to work out. Reading
# is harder to learn than the arithmetic that all kinds share, and this way it gets more examples.
_PLAN_ONLY = dict.fromkeys(FORMULAS, 0.35) | {"story": 0.84, "turkish": 0.55}
_PLANS = "Work out", turkish.translated("Work out")
_ROUNDINGS = "Rounded up", "Rounded down", "What is left over"
_ROUNDINGS_IN_EITHER = (*_ROUNDINGS, *map(turkish.translated, _ROUNDINGS))


def _turn(example: generator.Example) -> Turn:
    return reasoning_turn(normalized(example.question), example.steps, example.answer)


def _ends_at_plan(example: generator.Example, random: Random) -> bool:
    planned = example.steps[0].startswith(_PLANS)
    rounds = example.steps[-1].startswith(_ROUNDINGS_IN_EITHER)
    return planned and not rounds and random.random() < _PLAN_ONLY.get(example.kind, 0)


class TaskSource:
    chat_template: str | None = None
    gets_harder = False
    normalizes_questions = True
    decline_below = 0.85

    def __init__(self, name: str) -> None:
        self.identity = name
        self._mixes = _MIXES[name]

    def tokenizer(self, size: int) -> dict[str, Any]:
        random = Random("tokenizer")
        mix = self._mixes[0]
        drawn = (generator.mixed_example(mix, random, "train") for _ in range(_FOR_TOKENIZER))
        return vocabulary.learn((text for each in drawn for text in _turn(each)), size, _PHRASES)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        self._encode = vocabulary.Encoder(tokenizer)

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        mix = self._mixes[max(start for start in self._mixes if start <= progress)]
        while True:
            example = generator.mixed_example(mix, random, "validation" if held_out else "train")
            prompt, reply = _turn(example)
            if not held_out and _ends_at_plan(example, random):
                ids, scored = sample_of([(prompt, reply.partition("\n")[0] + "\n2.")], self._encode)
                yield Sample(ids[:-1], scored[:-1])
            else:
                yield sample_of([(prompt, reply)], self._encode)

"""Training on the built-in reasoning tasks."""

from collections.abc import Iterator
from random import Random
from typing import Any

from atomic.train import vocabulary
from atomic.train.sources import Sample, Turn, reasoning_turn, sample_of
from atomic.train.tasks import generator
from atomic.train.tasks.word_problems import FORMULAS

# How often each kind is drawn; those not named have weight 1.
_WEIGHTS = {
    **dict.fromkeys(generator.PUBLISHED_KINDS, 3),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "out_of_range"], 3),
    **dict.fromkeys(["comparison", "syllogism", "budget", "discount", "expression"], 4.5),
    **dict.fromkeys(["gain_loss", "price_extra"], 7),
    **dict.fromkeys(["reverse", "count_even", "minimum", "progression"], 2),
    "unrelated": 7,
}
# From this share of the budget on, the kinds that are slowest to learn get more examples.
_LATE = 0.5
_LATE_WEIGHTS = {
    **dict.fromkeys(["divide", "progression", "comparison"], 6),
    **dict.fromkeys(["two_purchases", "change", "share_rest", "average", "speed"], 2.4),
    **dict.fromkeys(["list_sum", "duration"], 1.8),
    **dict.fromkeys(["count_even", "count_odd"], 0.7),
    "syllogism": 3.5,
    "discount": 3.5,
    "distance": 2.2,
    "unrelated": 5,
    "drill": 10,
}
_EVERY_KIND = {kind: _WEIGHTS.get(kind, 1.2) for kind in generator.KINDS}
_PUBLISHED = {kind: _WEIGHTS[kind] for kind in generator.PUBLISHED_KINDS}
_PUBLISHED |= {"progression": 4.5, "comparison": 6, "count_even": 1, "minimum": 1.5}
_MIXES = {
    "reasoning": (_EVERY_KIND, _EVERY_KIND | _LATE_WEIGHTS),
    "published": (_PUBLISHED, _PUBLISHED),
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
    *("1. Distance is", " speed times", "1. Take the", " percentage off:"),
    *(" Backwards,", " In short,"),
    *("1. This is not a", " kind of", " that I learnt", "1. I only work", " of up to four"),
    *("I cannot answer", "Cannot tell", "Yes", "No"),
)
_FOR_TOKENIZER = 12_000  # examples

# The share of word problems that end after their first step, which says what to work out. Reading
# is harder to learn than the arithmetic that all kinds share, and this way it gets more examples.
_PLAN_ONLY = 0.5


def _turn(example: generator.Example) -> Turn:
    return reasoning_turn(example.question, example.steps, example.answer)


class TaskSource:
    chat_template: str | None = None
    gets_harder = False

    def __init__(self, name: str) -> None:
        self.identity = name
        self._mix, self._late_mix = _MIXES[name]

    def tokenizer(self, size: int) -> dict[str, Any]:
        random = Random("tokenizer")
        drawn = (generator.mixed_example(self._mix, random, "train") for _ in range(_FOR_TOKENIZER))
        return vocabulary.learn((text for each in drawn for text in _turn(each)), size, _PHRASES)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        self._encode = vocabulary.Encoder(tokenizer)

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        mix = self._late_mix if progress >= _LATE else self._mix
        while True:
            example = generator.mixed_example(mix, random, "validation" if held_out else "train")
            prompt, reply = _turn(example)
            if example.kind in FORMULAS and not held_out and random.random() < _PLAN_ONLY:
                ids, scored = sample_of([(prompt, reply.partition("\n")[0] + "\n2.")], self._encode)
                yield Sample(ids[:-1], scored[:-1])
            else:
                yield sample_of([(prompt, reply)], self._encode)

"""Training on the built-in reasoning tasks."""

from collections.abc import Iterator
from random import Random
from typing import Any

from atomic.train import _vocabulary
from atomic.train._sources import Sample, Turn, reasoning_turn, sample_of
from atomic.train._tasks import generator

# How often each kind is drawn; those not named have weight 1.
_WEIGHTS = {
    **dict.fromkeys(generator.PUBLISHED_KINDS, 3),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "out_of_range"], 3),
    **dict.fromkeys(["comparison", "syllogism", "gain_loss", "price_extra", "expression"], 5),
    "unrelated": 7,
}
MIXES = {
    "reasoning": {kind: _WEIGHTS.get(kind, 1.2) for kind in generator.KINDS},
    "published": {kind: _WEIGHTS[kind] for kind in generator.PUBLISHED_KINDS},
}

# The scratchpads' fixed phrases, a token each, so that training spends its time on the rest.
_PHRASES = (
    *("Question:", "1. Work out", "1. Given:", "1. If", ", so", " (borrow),", ".\n", ", point,"),
    *(f".\n{number}." for number in range(2, 16)),
    *(f" ({negation}{letter})" for negation in ("", "not ") for letter in "AB"),
    *(" (C)", " (D)", " Given:", " Asked:", " The order is", " (keep", " (yes,", " (no,", "),"),
    *(f" {letter}=" for letter in "abcdefg"),
    *(" With the point,", ": move the point", " Each step is", "1. The last", " terms are"),
    *("1. Distance is", " speed times", "1. Take the", " percentage off:", " Backwards,"),
    *("1. This is not a", " kind of", " that I learnt", "1. I only work", " of up to four"),
    *("I cannot answer", "Cannot tell", "Yes", "No"),
)
_EXAMPLES_FOR_TOKENIZER = 12_000


class TaskSource:
    chat_template: str | None = None

    def __init__(self, name: str) -> None:
        self.identity = name
        self._mix = MIXES[name]

    def _turn(self, random: Random, held_out: bool = False) -> Turn:
        example = generator.mixed_example(self._mix, random, "validation" if held_out else "train")
        return reasoning_turn(example.question, example.steps, example.answer)

    def tokenizer(self, size: int) -> dict[str, Any]:
        random = Random("tokenizer")
        texts = (text for _ in range(_EXAMPLES_FOR_TOKENIZER) for text in self._turn(random))
        return _vocabulary.learn(texts, size, _PHRASES)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        self._encode = _vocabulary.Encoder(tokenizer)

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        while True:
            yield sample_of([self._turn(random, held_out)], self._encode)

"""Multi-query associative recall: key-value pairs, then each key again among filler tokens.

After each repeated key comes its value, which is the only thing that is scored.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

from atomic.errors import InputError
from atomic.train import vocabulary
from atomic.train.sources import Sample

PAIRS, LENGTH, FAR = 64, 512, 4096
SYMBOLS = 256  # of each sort
_NAMES = "abcdefghijklmnop"
TOKENS = [f" {sort}{a}{b}" for sort in "KVF" for a in _NAMES for b in _NAMES]


def sequence(ids: list[int], random: Random, pairs: int, length: int, gap: int = 0) -> Sample:
    """`ids` are those of TOKENS. `gap` more fillers stand between the pairs and the queries."""
    keys, values, fillers = (ids[start : start + SYMBOLS] for start in range(0, len(ids), SYMBOLS))
    table = list(zip(random.sample(keys, pairs), random.choices(values, k=pairs), strict=True))
    tokens = [token for pair in table for token in pair]
    tokens += random.choices(fillers, k=length + gap - len(tokens))
    places = random.sample(range(2 * pairs + gap, length + gap - 1, 2), pairs)
    for place, pair in zip(places, table, strict=True):
        tokens[place : place + 2] = pair
    return Sample(tokens, sorted(place + 1 for place in places))


class RecallSource:
    """A curriculum: from 4 pairs to 64, then ever longer gaps."""

    identity = "mqar"
    chat_template: str | None = ""
    gets_harder = True
    normalizes_questions = False
    decline_below = 0.0

    def tokenizer(self, size: int) -> dict[str, Any]:
        if size < (needed := vocabulary.SMALLEST + len(TOKENS)):
            raise InputError(f"the recall task has {needed:,} tokens; use --vocab-size {needed}")
        return vocabulary.learn([], needed, TOKENS)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        self.ids = vocabulary.Encoder(tokenizer)("".join(TOKENS))
        if len(self.ids) != len(TOKENS):
            raise InputError(
                "the model of --teacher or --from lacks the recall task's tokens; "
                "name one trained on it"
            )

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        pairs = min(PAIRS, round(4 * 16 ** (max(0, progress - 0.03) / 0.17)))
        longest_gap = int(64 * (FAR / 64) ** min(1, (progress - 0.2) / 0.3) * 1.1)
        while True:
            far = progress > 0.2 and random.random() < 0.2 and not held_out
            length = LENGTH if held_out else 2 * pairs * random.choice([2, 2, 3, 4])
            yield sequence(self.ids, random, pairs, length, random.randint(0, longest_gap) * far)

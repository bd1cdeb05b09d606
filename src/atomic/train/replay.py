"""New data mixed with what a model was trained on, so that it does not forget that."""

from collections.abc import Iterator
from random import Random
from typing import Any

from atomic.train.sources import Sample, Source


class ReplaySource:
    """Is `new` in all but this: `share` of the tokens that it trains on come from `old`."""

    gets_harder = False

    def __init__(self, new: Source, old: Source, share: float) -> None:
        self._new, self._old, self._share = new, old, share
        self.identity, self.chat_template = new.identity, new.chat_template
        self.normalizes_questions, self.decline_below = new.normalizes_questions, new.decline_below

    def tokenizer(self, size: int) -> dict[str, Any]:
        """The old data's tokens, of which the rarest quarter may make way for the new data's."""
        old = self._old.tokenizer(size)
        added = [t for t in self._new.tokenizer(size)["vocab"] if t not in old["vocab"]]
        del added[size // 4 :]
        tokens = [*old["vocab"]][: size - len(added)] + added
        return old | {"vocab": {token: index for index, token in enumerate(tokens)}}

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        self._new.prepare(tokenizer)
        self._old.prepare(tokenizer)

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        new = self._new.samples(random, progress, held_out)
        if held_out:
            yield from new
            return
        old = self._old.samples(random, 1, False)  # as at the end of the model's training
        owed = 0.0  # to the old data, in tokens
        while True:
            replayed = owed > 0 if owed else random.random() < self._share
            yield (sample := next(old if replayed else new))
            owed += (self._share - replayed) * len(sample.ids)

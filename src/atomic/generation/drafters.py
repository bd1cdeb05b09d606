"""Where draft tokens come from. A drafter serves one reply."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.generation.params import SamplingParams
from atomic.generation.prefix_cache import PrefixCache, shared_start
from atomic.generation.sampling import Noise
from atomic.runtime import Engine, Feed, Sequence

Floats = NDArray[np.float32]

MOST_DRAFTS = 23  # with the token before them, whole tiles on every instruction set

# How often a draft is right at each level of confidence, until a reply has shown otherwise.
PRIOR = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.85, 0.9, 0.9, 0.93)
_SEARCHED_TOKENS = 1 << 15


def level_of(chance: float) -> int:
    return bisect_left(PRIOR, chance, hi=len(PRIOR) - 1)


class Drafter:
    # A draft head reads the model's hidden states: of so many tokens at the end of the prompt, and
    # of each later one.
    reads = 0
    noise = Noise(SamplingParams(temperature=0))  # until a reply gives it its own

    def observe(self, sequence: Sequence, end: int, hidden: Floats) -> None:
        """Takes the hidden states of the tokens before position `end` of the model's `sequence`."""

    def observe_logits(self, logits: Floats) -> None:
        """Takes the row that a token has been drawn from."""

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        """Yields tokens, each with a level of confidence. `history` only ever grows."""
        raise NotImplementedError

    def guess(self, engine: Engine, logits: Floats, ahead: int) -> tuple[int, int]:
        """Returns the token to draft after so many others, or -1 for NaN, and its level."""
        token, chance = native.guess(engine.isa.table, logits, self.noise.for_draft(ahead))
        return token, level_of(chance)

    def close(self) -> None:
        """Follows the reply's end."""


class NgramDrafter(Drafter):
    """Continues the latest of the longest earlier matches of the history's end."""

    def __init__(self) -> None:
        self._text = ""  # a character for each of the latest tokens, since `rfind` is quick
        self._seen = 0
        self._matched = 0

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        fresh, self._seen = history[self._seen :][-_SEARCHED_TOKENS:], len(history)
        text = self._text + "".join([chr(token % 0x110000) for token in fresh])
        text = self._text = text[-_SEARCHED_TOKENS:]
        length = min(self._matched + len(fresh), len(PRIOR))
        while length and (start := text.rfind(text[-length:], 0, -1)) < 0:
            length -= 1
        self._matched = length
        if length:
            period = len(text) - start - length
            for i in range(MOST_DRAFTS):
                yield history[i % period - period], min(length + i, len(PRIOR)) - 1


class ModelDrafter(Drafter):
    """The tokens of a smaller model."""

    def __init__(self, engine: Engine, cache: PrefixCache, owner: str) -> None:
        self._engine, self._cache, self._owner = engine, cache, owner
        self._sequence: Sequence | None = None

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        engine = self._engine
        if engine.draft_room(len(history)) < MOST_DRAFTS:
            return
        sequence = self._sequence or self._cache.resume(history[:-1], self._owner).sequence
        self._sequence = sequence
        sequence.rollback(shared_start(sequence.tokens, history[:-1]))
        logits = engine.run([Feed(sequence, history[len(sequence.tokens) :], 1)])[0]
        sequence.checkpoint()
        for ahead in count():
            token, level = self.guess(engine, logits, ahead)
            if token < 0:
                return
            yield token, level
            logits = engine.run([Feed(sequence, array("i", [token]), 1)])[0]

    def close(self) -> None:
        if self._sequence:
            self._sequence.rollback(0)
            self._cache.keep(self._sequence, self._owner)

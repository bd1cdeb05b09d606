"""Speculative decoding: draft tokens, which one pass verifies.

A draft only decides which rows are computed. Every token is still drawn from the model's own
logits, so neither the drafts nor the timings that choose their number can change a reply.
"""

import time
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import numpy as np

from atomic.generation.prefix_cache import PrefixCache, shared_start
from atomic.runtime import Engine, Feed, Sequence

MOST_DRAFTS = 23  # with the token before them, whole tiles on every instruction set

# How often a draft is right at each level of confidence, until a reply has shown otherwise.
_PRIOR = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.85, 0.9, 0.9, 0.93)
_PRIOR_WEIGHT = 6  # in draft tokens
_MEMORY = 40  # draft tokens at one level
_FIRST_ROW_COST = 0.15
_SEARCHED_TOKENS = 1 << 15


class Drafter(Protocol):
    seconds: float  # that one draft token takes

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        """Yields tokens, each with a level of confidence. `history` only ever grows."""

    def close(self) -> None: ...


class NgramDrafter:
    """Continues the latest of the longest earlier matches of the history's end."""

    seconds = 0.0

    def __init__(self) -> None:
        self._text = ""  # a character for each of the latest tokens, since `rfind` is quick
        self._seen = 0
        self._matched = 0

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        fresh, self._seen = history[self._seen :][-_SEARCHED_TOKENS:], len(history)
        text = self._text + "".join([chr(token % 0x110000) for token in fresh])
        text = self._text = text[-_SEARCHED_TOKENS:]
        length = min(self._matched + len(fresh), len(_PRIOR))
        while length and (start := text.rfind(text[-length:], 0, -1)) < 0:
            length -= 1
        self._matched = length
        if length:
            period = len(text) - start - length
            for i in range(MOST_DRAFTS):
                yield history[i % period - period], min(length + i, len(_PRIOR)) - 1

    def close(self) -> None:
        pass


class ModelDrafter:
    """The likeliest tokens of a smaller model."""

    def __init__(self, engine: Engine, cache: PrefixCache, owner: str) -> None:
        self._engine, self._cache, self._owner = engine, cache, owner
        self._sequence: Sequence | None = None
        self.seconds = 0.0

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        engine = self._engine
        if engine.draft_room(len(history)) < MOST_DRAFTS:
            return
        sequence = self._sequence or self._cache.resume(history[:-1], self._owner).sequence
        self._sequence = sequence
        sequence.rollback(shared_start(sequence.tokens, history[:-1]))
        logits = engine.run([Feed(sequence, history[len(sequence.tokens) :], 1)])[0]
        sequence.checkpoint()
        while np.isfinite(top := logits[token := int(logits.argmax())]):
            chance = 1 / np.exp(logits[logits > top - 8] - top).sum()
            yield token, int(np.searchsorted(_PRIOR[:-1], chance))
            started = time.perf_counter()
            logits = engine.run([Feed(sequence, array("i", [token]), 1)])[0]
            self.seconds = _blend(self.seconds, time.perf_counter() - started)

    def close(self) -> None:
        if self._sequence:
            self._sequence.rollback(0)
            self._cache.keep(self._sequence, self._owner)


def _blend(average: float, sample: float) -> float:
    """A running average that one stalled pass does not upset."""
    return average + 0.15 * (min(sample, 2 * average) - average) if average else sample


class Speculator:
    """Drafts as many tokens as promise the most tokens a second."""

    def __init__(self, drafter: Drafter, engine: Engine) -> None:
        self.drafter = drafter
        self._right = list(_PRIOR)
        self._weight = [_PRIOR_WEIGHT] * len(_PRIOR)
        self._predicted: list[tuple[int, int]] = []  # also those that were not worth checking
        self._plain_seconds = 0.0  # of a pass with one row; the costs below are shares of it
        self._row_cost = _FIRST_ROW_COST
        state_bytes = 8 * engine.plan.state_floats  # read and written
        self._checkpoint_cost = state_bytes / (state_bytes + engine.plan.weight_bytes)

    def propose(self, history: "array[int]", pending_rows: int, most: int) -> list[int]:
        """Returns the draft tokens worth verifying. `pending_rows` are in the pass already."""
        self._predicted = []
        if not self._plain_seconds:
            return []
        row = self._row_cost
        each = row + self.drafter.seconds / self._plain_seconds
        cost = 1 + row * (pending_rows - 1)
        best, count = 1 / cost, 0
        tokens = reach = 1.0  # expected of the pass; the chance that all so far are right
        for token, level in islice(self.drafter.drafts(history), min(most, MOST_DRAFTS)):
            self._predicted.append((token, level))
            reach *= self._right[level]
            tokens, cost = tokens + reach, cost + each
            # After a rollback, recurrent state is fed the accepted tokens again.
            again = self._checkpoint_cost and self._checkpoint_cost + row * (1 - reach) * (
                pending_rows + tokens - 1
            )
            if tokens / (cost + again) > best:
                best, count = tokens / (cost + again), len(self._predicted)
            if reach * self._right[-1] < each * best:
                break
        return [token for token, _ in self._predicted[:count]]

    def learn(self, drawn: "array[int]", rows: int, seconds: float) -> None:
        for token, (draft, level) in zip(drawn, self._predicted, strict=False):
            self._weight[level] = min(self._weight[level] + 1, _MEMORY)
            self._right[level] += ((token == draft) - self._right[level]) / self._weight[level]
            if token != draft:
                break
        if rows == 1:
            self._plain_seconds = _blend(self._plain_seconds, seconds)
        elif self._plain_seconds:
            extra = seconds / self._plain_seconds - 1 - self._checkpoint_cost
            self._row_cost = _blend(self._row_cost, max(0.01, extra / (rows - 1)))

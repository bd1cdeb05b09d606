"""Draft tokens from the heads that are published with models."""

from array import array
from collections.abc import Iterator
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from atomic.generation.drafters import Drafter, Floats
from atomic.runtime import Engine, Feed, Sequence

_LONGEST = 4096  # rows of a head's own KV cache; then it starts again from the latest
_RECENT = 32  # tokens, which show whether the shortlist covers the text's language
_MOST_UNLISTED = 0.25  # of them


class HeadDrafter(Drafter):
    """Feeds a head each token that it drafts, with the state that it drafted it from."""

    def scores(self, history: "array[int]") -> Iterator[tuple[Floats, tuple[int, int]]]:
        """Yields the logits of each draft token, with the `guess` from them."""
        raise NotImplementedError

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        return takewhile(lambda draft: draft[0] >= 0, (draft for _, draft in self.scores(history)))


class NextnDrafter(HeadDrafter):
    """Qwen3.5's head, whose KV cache has a row for each hidden state that it was shown.

    That may start anywhere in the text, since rotary positions are relative.
    """

    reads = 128

    def __init__(self, engine: Engine, model: Engine, _owner: str) -> None:
        self._engine, self._width = engine, model.plan.shape["width"]
        self._sequence = Sequence(engine.plan)
        self._hidden = np.empty((0, self._width), np.float32)  # the latest
        self._end = self._fed = 0  # where those end in the text, and where the sequence does

    def observe(self, sequence: Sequence, end: int, hidden: Floats) -> None:
        # A recurrent model shows some rows twice, after a wrong draft.
        again = self._end - (end - len(hidden))
        earlier = self._hidden[: max(0, len(self._hidden) - again) if again >= 0 else 0]
        self._hidden = np.concatenate([earlier, hidden[:, -self._width :]])[-self.reads :]
        self._end = end

    def scores(self, history: "array[int]") -> Iterator[tuple[Floats, tuple[int, int]]]:
        engine, width, rows = self._engine, self._width, self._end - self._fed
        if self._end != len(history) - 1 or not rows:  # tokens were written for the model
            return
        self._sequence.rollback(0)
        if rows > len(self._hidden) or len(self._sequence.tokens) > _LONGEST:
            self._sequence, rows = Sequence(engine.plan), len(self._hidden)
        out = np.empty((1, engine.plan.hidden_width), np.float32)
        unlisted = sum(token >= out.size - width for token in history[-_RECENT:])
        wanted = int(unlisted > _MOST_UNLISTED * min(_RECENT, len(history)))
        logits = engine.run(
            [Feed(self._sequence, history[-rows:], wanted, out, self._hidden[-rows:])]
        )
        self._fed = self._end
        self._sequence.checkpoint()
        for ahead in count():
            scores = logits[0] if wanted else out[0, width:]
            yield scores, (draft := self.guess(engine, scores, ahead))
            token, state = array("i", draft[:1]), out[:, :width].copy()
            logits = engine.run([Feed(self._sequence, token, wanted, out, state)])


class _Reader(Sequence):
    """Lets a plan that stores nothing attend to another sequence's pages."""

    source: Sequence

    def make_room(self, count: int) -> NDArray[np.uintp]:
        return self.source.make_room(0)


class AssistantDrafter(HeadDrafter):
    """Gemma 4's head. All its draft tokens take the same position, and it keeps no state."""

    reads = 1

    def __init__(self, engine: Engine, model: Engine, _owner: str) -> None:
        self._engine, self._reader, self._end = engine, _Reader(engine.plan), 0
        self._hidden = np.empty((1, engine.plan.hidden_width), np.float32)
        # The model's last norm is divided by it.
        self._cap = model.plan.optional("final_logit_softcapping") or 1

    def observe(self, sequence: Sequence, end: int, hidden: Floats) -> None:
        self._hidden[0] = hidden[-1, -self._hidden.size :] * self._cap
        self._reader.source, self._end = sequence, end

    def scores(self, history: "array[int]") -> Iterator[tuple[Floats, tuple[int, int]]]:
        if not 0 < self._end == len(history) - 1:  # tokens were written for the model
            return
        reader, token, state = self._reader, history[-1:], self._hidden
        reader.tokens = history[:-2]
        for ahead in count():
            feed = Feed(reader, token, 1, out := np.empty_like(state), state)
            logits = self._engine.run([feed])[0]
            yield logits, (draft := self.guess(self._engine, logits, ahead))
            token, state = array("i", draft[:1]), out
            reader.tokens.pop()

"""Draft tokens from a drafter that was trained on the model's own hidden states."""

import warnings
from array import array
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.errors import ModelError, Notice
from atomic.generation.drafters import Drafter, Floats, level_of
from atomic.generation.sampling import Noise
from atomic.models import drafter
from atomic.runtime import Engine, Feed, Sequence
from atomic.store.gguf import GGUF

LEAST_LIKENESS = 0.7

_KEY = f"{drafter.ARCHITECTURE}."
_MOST_PROBE_TOKENS = 64  # each load runs them
_TEXT_TOKENS = native.COPY_WINDOW + 8  # with those that its first tokens follow


def check_kind(file: GGUF, kind: str) -> None:
    """Refuses a drafter for a model of another `kind`, or from a later release."""
    if (version := file.count(f"{_KEY}format_version")) > drafter.FORMAT_VERSION:
        raise file.error(f"drafter format version {version} is newer than this release; upgrade it")
    if (theirs := file.get(f"{_KEY}target.kind", str)) != kind:
        raise for_another_model(file, f" ({theirs:.200})", f"this one ({kind})")


def for_another_model(file: GGUF, details: str, ours: str) -> ModelError:
    return file.error(
        f"this drafter is for {file.get(f'{_KEY}target.name', str)!r:.200}{details}, not for "
        f"{ours}; make one with `atomic train --draft-for MODEL`"
    )


def hidden_states(engine: Engine, tokens: "array[int]") -> Floats:
    hidden = np.empty((len(tokens), engine.plan.hidden_width), np.float32)
    engine.run([Feed(Sequence(engine.plan), tokens, 0, hidden)])
    return hidden


def candidates(engine: Engine, logits: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Returns the likeliest tokens, and their logits less the largest. See draft.h."""
    tokens, values = np.empty(native.CANDIDATES, np.int32), np.empty(native.CANDIDATES, np.float32)
    native.candidates(engine.isa.table, logits, tokens, values)
    return tokens, values


class TrainedHead:
    """A drafter's weights, which all the replies of a model share."""

    def __init__(self, file: GGUF, model: Engine) -> None:
        hidden_width, vocabulary = model.plan.hidden_width, model.plan.vocabulary
        plan = drafter.plan_for(file, hidden_width)
        self._model, self.width = model, plan.shape["width"]
        shortlist = file.integers(plan.key("shortlist"))
        probe = file.integers(plan.key("probe_tokens"))
        in_range = all(len(t) and 0 <= t.min() <= t.max() < vocabulary for t in (shortlist, probe))
        plan.require(in_range and plan.vocabulary == vocabulary, "tokens")
        plan.require(len(probe) <= _MOST_PROBE_TOKENS, "probe tokens")
        self._probe = array("i", probe[: model.longest].tolist())
        self._expected = plan.arena.values("probe", len(probe), hidden_width)[: model.longest]
        self._scale, self._bias = (
            plan.arena.values(f"standardize.{part}", hidden_width) for part in ("weight", "bias")
        )
        rows = plan.arena.matrix("unlisted.weight", vocabulary, self.width, looked_up=True)
        plan.require(file.tensor(rows.name).type.name == "Q8_0" and self._scale.all(), "types")
        with np.errstate(all="ignore"):
            self.mean = -self._bias / self._scale
        plan.require(np.isfinite(self.mean).all(), "means and deviations")
        self._unlisted_bias = float(plan.arena.values("unlisted.bias", 1)[0])
        self._shortlist, self._places = (
            shortlist.astype(np.int32),
            np.full(vocabulary, -1, np.int32),
        )
        self._places[shortlist] = np.arange(len(shortlist))
        self._slots = np.zeros(vocabulary, np.int16)  # scratch, under the GIL
        plan.refuse_unused()
        self.engine = Engine(plan, model.workers, None)
        self.is_lost = False  # its file has been written over

    @np.errstate(all="ignore")  # a damaged file gives NaN, which is like no model
    def likeness(self) -> float:
        """Correlates the model's states over a few tokens with those of the drafter's own model.

        That tells models apart whatever their names and their quantization.
        """
        found = hidden_states(self._model, self._probe) * self._scale + self._bias
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(self._expected, axis=1)
        return float(np.mean((found * self._expected).sum(1) / (lengths + 1e-20)))

    def choose(
        self, text: "array[int]", ahead: int, ranks: Floats, noise: Noise, out: Floats
    ) -> tuple[int, float]:
        rows = self.engine.plan.file.tensor("unlisted.weight").stored()
        tables = rows, self._unlisted_bias, self._shortlist, self._places, self._slots
        context = text, ahead > 0, ranks, noise.for_draft(ahead)
        return native.draft_token(self.engine.isa.table, *tables, *context, out)


class TrainedDrafter(Drafter):
    """Reads nothing of the prompt but its last token's row, so it costs a prefill nothing."""

    reads = 1

    def __init__(self, head: TrainedHead, _owner: str) -> None:
        self._head, self._sequence = head, Sequence(head.engine.plan)
        self._first = np.zeros((1, head.width + len(head.mean)), np.float32)
        self._later = self._first.copy()
        self._later[0, head.width :] = head.mean
        self._out = np.empty((1, head.engine.plan.hidden_width), np.float32)
        self._ranks = np.zeros((2, head.engine.plan.vocabulary), np.float32)
        self._end = 0

    def observe(self, sequence: Sequence, end: int, hidden: Floats) -> None:
        self._first[0, self._head.width :], self._end = hidden[-1], end

    def observe_logits(self, logits: Floats) -> None:
        native.note_candidates(*candidates(self._head.engine, logits), *self._ranks)

    def drafts(self, history: "array[int]") -> Iterator[tuple[int, int]]:
        if self._head.is_lost or self._end != len(history) - 1:  # or tokens were forced on it
            return
        head, text, given = self._head, history[-_TEXT_TOKENS:], self._first
        del self._sequence.tokens[:]
        for ahead in count():
            try:
                head.engine.run([Feed(self._sequence, text[-1:], 0, self._out, given)])
            except ModelError as error:  # no reply depends on a draft
                head.is_lost = True
                warnings.warn(f"the drafter is left out: {error}", Notice, stacklevel=2)
                return
            token, chance = head.choose(text, ahead, self._ranks, self.noise, self._out[0])
            if token < 0:
                return
            yield token, level_of(chance)
            text.append(token)
            given = self._later
            given[0, : head.width] = self._out[0, : head.width]

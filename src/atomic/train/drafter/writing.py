"""The model writes its own training text, many replies at once."""

from array import array
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.errors import InputError
from atomic.generation import Sampler, SamplingParams, shared_start
from atomic.generation.trained_drafter import candidates
from atomic.model import Model
from atomic.runtime import Feed, Sequence
from atomic.train.drafter.prompts import OPENINGS, Frame, frames_of

_REPLY_TOKENS, _QUESTION_TOKENS = 256, 48
_LEAST_REPLY = 3  # tokens, to learn a second draft token from
_FREE_TOKENS = 8  # at the start of a question, drawn from nearly all tokens, for variety
_MOST_REPLIES = 60
_MEMORY_BYTES, _LEAST_BYTES = 2.8e9, 5e8  # for the model and the replies under way; for those alone


class Reply(NamedTuple):
    """Each row belongs to one of the text's last tokens, which was drawn from it."""

    text: NDArray[np.int32]
    hidden: NDArray[np.float32]  # [rows][width]
    likeliest: NDArray[np.int32]  # [rows][CANDIDATES], the likeliest first
    logits: NDArray[np.float32]  # of those, less the largest


class _Text:
    def __init__(self, sequence: Sequence, tokens: "array[int]", frame: Frame | None) -> None:
        self.sequence, self.tokens = sequence, tokens
        self.frame = frame  # while its question is being written
        self.size = 0  # in bytes, at its end
        self.rows: list[tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.float32]]] = []

    def reply(self) -> Reply:
        text = np.array(self.tokens[-len(self.rows) - native.COPY_WINDOW :], np.int32)
        return Reply(text, *map(np.stack, zip(*self.rows, strict=True)))


class Writer:
    """If the user has given `prompts`, they are half of what it answers."""

    def __init__(self, model: Model, prompts: list["array[int]"], seed: str) -> None:
        self._engine, self._tokenizer = engine, tokenizer = model.engine, model.tokenizer
        self._prompts, self._random, self._frames = prompts, Random(seed), frames_of(model)
        room = engine.longest - max(len(f.before) + len(f.after) for f in self._frames)
        openings = (array("i", tokenizer.continuation(opening)) for opening in OPENINGS)
        self._openings = [ids for ids in openings if len(ids) + _LEAST_REPLY + 1 <= room]
        if not self._openings:
            raise InputError(
                f"a context of {engine.longest:,} tokens holds no question with its reply; "
                "use a model with a longer one"
            )
        self._start = Sequence(engine.plan)
        engine.run([Feed(self._start, self._frames[0].before, 0)])
        self._texts: list[_Text] = []

        def sampler(**options: float) -> Sampler:
            params = SamplingParams(seed=self._random.getrandbits(63), **options)
            return Sampler(params, engine.isa, engine.plan.vocabulary, tokenizer.vocabulary.unused)

        self._usual, self._free = sampler(), sampler(temperature=1.1, top_p=1, min_p=0.002)

    def _begin(self) -> _Text:
        frame = None
        if self._prompts and self._random.random() < 0.5:
            tokens = self._random.choice(self._prompts)[:]
        else:
            frame = self._random.choice(self._frames)
            tokens = frame.before + self._random.choice(self._openings)
        text = _Text(
            self._start.branch(shared_start(self._start.tokens, tokens[:-1])), tokens, frame
        )
        plan = self._engine.plan
        pages = (len(tokens) + _QUESTION_TOKENS + _REPLY_TOKENS) // native.PAGE_TOKENS + 1
        text.sequence.most_snapshots = 2
        text.size = pages * plan.page_bytes + 4 * (3 * plan.state_floats + plan.vocabulary)
        text.size += 4 * _REPLY_TOKENS * plan.hidden_width
        return text

    def _ask(self, text: _Text, frame: Frame, logits: NDArray[np.float32]) -> None:
        length = len(text.tokens) - len(frame.before)
        token = (self._free if length < _FREE_TOKENS else self._usual).choose(logits, [], 0)
        piece = self._tokenizer.bytes_of(token)
        ended = token in self._tokenizer.vocabulary.endings or b"\n" in piece
        if not ended:
            text.tokens.append(token)
            is_whole = (
                length >= _FREE_TOKENS and piece.endswith(b".") and self._random.random() < 0.7
            )
            room = self._engine.longest - len(text.tokens) - len(frame.after)
            is_long = length >= min(_QUESTION_TOKENS, room - _LEAST_REPLY)
            ended = piece.endswith(b"?") or is_whole or is_long
        if ended:
            text.tokens += frame.after or array("i", self._tokenizer.continuation("\n"))
            text.frame = None

    def _answer(
        self, text: _Text, logits: NDArray[np.float32], hidden: NDArray[np.float32]
    ) -> bool:
        """Returns whether the reply has ended."""
        token = self._usual.choose(logits, [], 0)
        text.rows.append((hidden.copy(), *candidates(self._engine, logits)))
        text.tokens.append(token)
        is_full = len(text.rows) == _REPLY_TOKENS or len(text.tokens) > self._engine.longest
        return is_full or token in self._tokenizer.vocabulary.endings

    def step(self) -> list[Reply]:
        """Adds a token to each text. Returns the replies that have ended."""
        texts = self._texts
        room = max(_LEAST_BYTES, _MEMORY_BYTES - self._engine.plan.arena.size)
        while len(texts) < _MOST_REPLIES and sum(text.size for text in texts) < room:
            texts.append(self._begin())
            if len(texts[-1].tokens) - len(texts[-1].sequence.tokens) > _QUESTION_TOKENS:
                break  # so that a step stays short
        hidden = np.empty((len(texts), 1, self._engine.plan.hidden_width), np.float32)
        feeds = [
            Feed(text.sequence, text.tokens[len(text.sequence.tokens) :], 1, states)
            for text, states in zip(texts, hidden, strict=True)
        ]
        ended = []
        for text, logits, states in zip(texts, self._engine.run(feeds), hidden, strict=True):
            if text.frame:
                self._ask(text, text.frame, logits)
            elif self._answer(text, logits, states[0]):
                ended.append(text)
        self._texts = [text for text in texts if text not in ended]
        return [text.reply() for text in ended if len(text.rows) >= _LEAST_REPLY]

    def unfinished(self) -> list[Reply]:
        return [text.reply() for text in self._texts if len(text.rows) >= _LEAST_REPLY]

    def questions(self, count: int) -> list["array[int]"]:
        """Returns so many prompts, with no replies."""
        texts = [self._begin() for _ in range(count)]
        while asking := [(text, text.frame) for text in texts if text.frame]:
            feeds = [Feed(t.sequence, t.tokens[len(t.sequence.tokens) :], 1) for t, _ in asking]
            for (text, frame), logits in zip(asking, self._engine.run(feeds), strict=True):
                self._ask(text, frame, logits)
        return [text.tokens for text in texts]

"""From a prompt's tokens to a reply, one pass of the engine at a time."""

import time
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from atomic.chat.reasoning import END_OF_THOUGHT, Reply, Splitter
from atomic.errors import InputError, Notice
from atomic.generation.prefix_cache import PrefixCache, shared_start
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import Sampler, SamplingParams, Scored, log_probabilities, scored
from atomic.generation.speculation import Drafter, Speculator
from atomic.generation.stream import TextStream
from atomic.runtime.engine import Engine, Feed
from atomic.runtime.sequence import Sequence
from atomic.text.tokenizer import Tokenizer

CONTEXT_FULL = "the reply ends here because the context is full; raise it with -c (`context=`)"

_WORTH_A_SNAPSHOT = 32  # tokens saved; taking one costs a pass

Ending = Literal["turn", "stop", "max_tokens", "context", "cancelled"]


class Constraint(Protocol):
    """Says which tokens may come next, outside the scratchpad."""

    spoken: frozenset[int]  # control tokens that belong to the text

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of the others to minus infinity."""

    def accept(self, token: int) -> None: ...


class Reader(NamedTuple):
    """What the generations of one model share."""

    engine: Engine
    tokenizer: Tokenizer
    cache: PrefixCache
    guesser: Callable[[], Drafter] | None


@dataclass
class Statistics:
    prompt_tokens: int
    reused_tokens: int = 0  # of the prompt
    read_tokens: int = 0  # of the prompt so far, those reused included
    first_token_seconds: float = 0
    tokens: int = 0  # of the reply, with the one that ended the turn
    reasoning_tokens: int = 0
    seconds: float = 0  # from the first token to the last
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    state_bytes: int = 0

    @property
    def prompt_speed(self) -> float:
        return (self.read_tokens - self.reused_tokens) / (self.first_token_seconds or np.inf)

    @property
    def speed(self) -> float:
        return max(0, self.tokens - 1) / (self.seconds or np.inf)


class Generation:
    """Iterate once for the reply's pieces, or give it to a `Batch`.

    Making one only checks it, and may be done on any thread.
    """

    def __init__(
        self,
        reader: Reader,
        prompt: Prompt,
        settings: SamplingParams,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        if not prompt.ids:
            raise InputError("the prompt is empty; give some text to continue")
        engine, tokenizer = reader.engine, reader.tokenizer
        engine.check_fit(len(prompt.ids), "the prompt")
        self._reader, self._prompt, self._settings = reader, prompt, settings
        self._constraint, self._top_logprobs = constraint, top_logprobs
        self._sampler = Sampler(
            settings, engine.isa, engine.plan.vocabulary, tokenizer.vocabulary.unused
        )
        rows = range(engine.plan.vocabulary)
        self._endings = [token for token in tokenizer.vocabulary.endings if token in rows]
        spoken = constraint.spoken if constraint else ()
        self._stream = TextStream(
            tokenizer,
            settings.stop,
            None if prompt.thinking is None else Splitter(prompt.thinking, prompt.spaced),
            spoken,
        )
        self._speculator = Speculator(reader.guesser(), engine) if reader.guesser else None
        self._history = array("i", prompt.ids)  # and the reply so far
        self._sequence: Sequence | None = None
        self._boundaries: list[int] = []  # ahead in the prompt, where the state is to be kept
        self._guesses: list[int] = []
        self._rows = 0  # in the pass that is under way, if it is to be timed
        self._started = self._pass_started = 0.0

        self.reading = True  # the prompt
        self.ending: Ending | None = "max_tokens" if settings.max_tokens == 0 else None
        self.pieces: deque[Reply] = deque()  # for the caller to take
        self.scores: deque[Scored] = deque()  # likewise, with `top_logprobs`: one for each draw
        self.statistics = Statistics(len(prompt.ids))
        self.on_pass: Callable[[], None] = lambda: None

    @property
    def raw_text(self) -> str:
        """So far, tags included."""
        return "".join(self._stream.raw)

    @property
    def depth(self) -> int:
        return len(self._history)

    def follows(self, others: Iterable["Generation"]) -> bool:
        """Whether it had better wait, and take most of its prompt from another that reads it."""
        start = max(_WORTH_A_SNAPSHOT, len(self._history) // 2)
        return not self._sequence and any(
            other.reading and shared_start(other._history, self._history) >= start
            for other in others
        )

    def _start(self) -> Sequence:
        self._started = time.perf_counter()
        sequence, shared = self._reader.cache.resume(self._history[:-1])
        held = self.statistics.reused_tokens = self.statistics.read_tokens = len(sequence.tokens)
        if sequence.state.size or sequence.plan.window:
            ends = self._prompt.message_ends(self._reader.tokenizer, held)
            likely = (*(ends if self._prompt.tails else [len(self._history) - 1]), shared)
            worthwhile = {at for at in likely if at >= held + _WORTH_A_SNAPSHOT}
            self._boundaries = sorted(worthwhile.union(ends[-1:]) - {len(self._history)})
        self._sequence = sequence
        self._enforce_budget()
        return sequence

    def next_feed(self, room: int, alone: bool) -> Feed:
        """At most `room` rows of the prompt, or else the reply's next rows."""
        sequence, history = self._sequence or self._start(), self._history
        held = len(sequence.tokens)
        if self.reading:
            end = min(held + room, len(history), *self._boundaries[:1])
            return Feed(sequence, history[held:end], int(end == len(history)))
        self._guesses, self._rows = [], 0
        if alone and self._speculator:
            most = min(
                (self._settings.max_tokens or np.inf) - self.statistics.tokens - 1,
                self._reader.engine.longest - len(history),
            )
            self._guesses = self._speculator.guess(history, len(history) - held, int(most))
            self._rows = len(history) - held + len(self._guesses)
            self._pass_started = time.perf_counter()
        if self._guesses:
            sequence.checkpoint()
        return Feed(sequence, history[held:] + array("i", self._guesses), 1 + len(self._guesses))

    def take(self, logits: NDArray[np.float32]) -> None:
        """Follows the pass of `next_feed`, with the rows that it wanted."""
        sequence, history, figures = self._sequence, self._history, self.statistics
        assert sequence
        seconds, before = time.perf_counter() - self._pass_started, len(history)
        if self.reading:
            figures.read_tokens = min(len(sequence.tokens), figures.prompt_tokens)
            figures.first_token_seconds = time.perf_counter() - self._started
            if self._boundaries[:1] == [len(sequence.tokens)]:
                del self._boundaries[0]
                sequence.pin()
                if sequence.plan.window:  # a long reply would forget the pages in sight from here
                    self.share()
            self.reading = not len(logits)

        accepted = 0
        for row in logits:
            if self.ending:
                break
            self._draw(row)
            guess = self._guesses[accepted : accepted + 1]
            if not guess or history[before + accepted :].tolist() != guess:
                break
            accepted += 1
        sequence.rollback(before + accepted)
        if self._speculator and self._rows:
            self._speculator.learn(history[before:], self._rows, seconds)
        figures.guessed_tokens += len(self._guesses)
        figures.accepted_tokens += accepted
        figures.seconds = time.perf_counter() - self._started - figures.first_token_seconds
        figures.state_bytes = sequence.size

    def _draw(self, logits: NDArray[np.float32]) -> None:
        constraint = None if self._stream.thinking else self._constraint
        unbiased = None if self._top_logprobs is None else log_probabilities(logits)
        if constraint:
            constraint.restrict(logits)
        elif self._constraint:  # the turn may not end before its constrained part
            logits[self._endings] = -np.inf
        token = self._sampler.choose(logits, self._history)
        if token in self._endings:
            self.statistics.tokens += 1
            self._end("turn")
            return
        if constraint:
            constraint.accept(token)
        if unbiased is not None:
            self.scores.append(
                scored(unbiased, token, self._top_logprobs or 0, self._stream.thinking)
            )
        self._append(token)
        self._enforce_budget()

    def _append(self, token: int) -> None:
        figures = self.statistics
        figures.tokens += 1
        figures.reasoning_tokens += self._stream.thinking
        self._history.append(token)
        self.pieces += self._stream.push(token)
        if self._stream.stopped:
            self._end("stop")
        elif figures.tokens == self._settings.max_tokens:
            self._end("max_tokens")
        elif len(self._history) > self._reader.engine.longest:
            del self._history[-1]  # it is never read
            self._end("context")

    def _enforce_budget(self) -> None:
        budget = 0 if self._settings.think is False else self._settings.think_budget
        if budget is None or not self._stream.thinking or self.statistics.reasoning_tokens < budget:
            return
        tokenizer = self._reader.tokenizer
        at_line_start = tokenizer.bytes_of(self._history[-1]).endswith(b"\n")
        for token in tokenizer.continuation("\n" * (not at_line_start) + END_OF_THOUGHT):
            if not self.ending and self._stream.thinking:
                self._append(token)

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        self.pieces += self._stream.finish(cut_short=ending != "turn")

    def share(self) -> None:
        """Lets other generations start from what this one has read."""
        if self._sequence:
            self._sequence.rollback(0)
            self._reader.cache.keep(self._sequence)

    def close(self) -> None:
        """Leaves what was read in the cache, also if the reply or the prompt is unfinished."""
        self.ending = self.ending or "cancelled"
        self.share()
        self._sequence = None
        if self._speculator:
            self._speculator.guesser.close()
            self._speculator = None

    def __iter__(self) -> Iterator[Reply]:
        engine = self._reader.engine
        try:
            while not self.ending:
                room = engine.batch_rows(self.depth) if self.reading else 0
                self.take(engine.run([self.next_feed(room, alone=True)]))
                self.on_pass()
                while self.pieces:
                    yield self.pieces.popleft()
        finally:
            self.close()

    def with_notice(self) -> Iterator[Reply]:
        """Also warns if a full context cut the reply short."""
        yield from self
        if self.ending == "context":
            warnings.warn(CONTEXT_FULL, Notice, stacklevel=2)

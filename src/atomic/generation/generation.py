"""One reply in the making: it names its rows for each pass, and turns their logits into events."""

import time
from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic.generation.declining import Gate, confidence
from atomic.generation.drafters import Drafter
from atomic.generation.events import Cause, End, Event, FinishReason, Logprob, Progress, Usage
from atomic.generation.params import SamplingParams
from atomic.generation.prefix_cache import PrefixCache, shared_start
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import Sampler, likeliest, log_probabilities
from atomic.generation.speculation import Offer, Speculator
from atomic.generation.stream import TextStream
from atomic.runtime import Engine, Feed, Sequence
from atomic.text import Tokenizer

if TYPE_CHECKING:
    from atomic.generation.grammar import Grammar

_WORTH_A_SNAPSHOT = 32  # tokens saved; taking one costs a pass
_PLAIN_QUESTION = 256  # tokens at the end of a prompt with no messages, where the next may differ


class Resources(NamedTuple):
    """What the generations of one model share."""

    engine: Engine
    tokenizer: Tokenizer
    cache: PrefixCache
    drafter: Callable[[str], Drafter | None] | None  # makes an owner's, if there is speculation


class Task(NamedTuple):
    """One reply of a checked request."""

    prompt: Prompt
    params: SamplingParams
    stream: Callable[[], TextStream]  # makes a fresh one
    grammar: "Grammar | None"
    logprobs: int | None
    owner: str
    speculate: bool = True


class Generation:
    def __init__(self, shared: Resources, task: Task) -> None:
        engine, vocabulary = shared.engine, shared.tokenizer.vocabulary
        self._shared, self._task = shared, task
        self._prompt, self._params = task.prompt, task.params
        self._stream = task.stream()
        self._constraint = task.grammar.constraint() if task.grammar else None
        self._history = array("i", task.prompt.ids)  # and the reply so far
        self._sampler = Sampler(
            task.params,
            engine.isa,
            engine.plan.vocabulary,
            vocabulary.unused,
            self._history.tobytes(),
        )
        self._endings = vocabulary.endings
        self._drafter = self._speculator = None
        if shared.drafter and task.speculate:
            self._drafter = shared.drafter(task.owner)
            if self._drafter:
                self._drafter.noise = self._sampler.noise
            self._speculator = Speculator(self._drafter, engine.plan)
        self._sequence: Sequence | None = None
        self._boundaries: list[int] = []  # ahead in the prompt, where the state is to be kept
        self._drafts: list[int] = []
        self._hidden: NDArray[np.float32] | None = None  # of the pass that is under way
        self._started = 0.0
        self._budget = 0 if task.params.think is False else task.params.think_budget
        if task.prompt.needs_scratchpad and not self._budget:
            self._budget = None  # its stream leaves the scratchpad out instead
        self._was_closed = False  # the scratchpad, by force
        threshold = task.params.decline_below
        self._gate = Gate(threshold) if threshold and task.params.max_tokens != 0 else None
        self._scored = bool(self._gate) or task.logprobs is not None
        self._logprobs: list[float] = []  # of the tokens that were drawn, if it is scored

        self.prefilling = True
        self.end: End | None = None
        self.events: list[Event] = []  # for the scheduler to take
        self.usage = Usage(len(task.prompt.ids))
        if task.params.max_tokens == 0:
            self._finish("max_tokens")

    @property
    def depth(self) -> int:
        return len(self._history)

    @property
    def prefill_left(self) -> int:
        return len(self._history) - len((self._sequence or self._start()).tokens)

    def follows(self, others: Iterable["Generation"]) -> bool:
        """Whether it had better wait for the prefill of a prompt that is mostly the same."""
        return not self._sequence and any(
            other._task.owner == self._task.owner
            and shared_start(other._history, self._history)
            >= max(_WORTH_A_SNAPSHOT, self.depth // 2, other.depth // 2)
            for other in others
        )

    def _start(self) -> Sequence:
        self._started = time.perf_counter()
        sequence, shared = self._shared.cache.resume(self._history[:-1], self._task.owner)
        held = self.usage.cached_tokens = len(sequence.tokens)
        if not sequence.plan.rewinds_freely:
            ends = self._prompt.message_ends(self._shared.tokenizer, held)
            last = len(self._history) - 1
            plain = [last - _PLAIN_QUESTION, last] if self._shared.cache.backing else [last]
            likely = (*(ends if self._prompt.tails else plain), shared)
            worthwhile = {at for at in likely if at >= held + _WORTH_A_SNAPSHOT}
            self._boundaries = sorted(worthwhile.union(ends[-1:]) - {len(self._history)})
        self._sequence = sequence
        self._enforce_budget()
        return sequence

    def prefill_feed(self, rows: int) -> Feed:
        """Returns at most so many rows of the prompt."""
        sequence, history = self._sequence or self._start(), self._history
        held = len(sequence.tokens)
        end = min(held + rows, len(history), *self._boundaries[:1])
        return self._feed(history[held:end], int(end == len(history)), len(history) - end)

    def offer(self) -> Offer | None:
        """Returns its bid for rows of draft tokens in the next pass."""
        assert self._sequence
        if not self._speculator:
            return None
        most = min(
            (self._params.max_tokens or np.inf) - self.usage.completion_tokens - 1,
            self._shared.engine.draft_room(self.depth),
        )
        pending = self.depth - len(self._sequence.tokens)
        return self._speculator.offer(self._history, pending, int(most))

    def decode_feed(self, drafts: list[int]) -> Feed:
        """Returns the rows of the reply that its sequence lacks, and then the draft tokens."""
        assert self._sequence
        pending, self._drafts = self._history[len(self._sequence.tokens) :], drafts
        if drafts:
            self._sequence.checkpoint()
            pending.extend(drafts)
        return self._feed(pending, 1 + len(drafts), 0)

    def _feed(self, tokens: "array[int]", wanted: int, later: int) -> Feed:
        """So many `later` tokens of the prompt are still to follow these."""
        assert self._sequence
        self._hidden = None
        if self._drafter and (reads := self._drafter.reads) > later:
            rows = min(len(tokens), reads - later + len(self._drafts))
            self._hidden = np.empty((rows, self._shared.engine.plan.hidden_width), np.float32)
        return Feed(self._sequence, tokens, wanted, self._hidden)

    def _after_prefill(self, sequence: Sequence) -> None:
        usage = self.usage
        usage.prefilled_tokens = min(len(sequence.tokens), usage.prompt_tokens)
        usage.prefilled_tokens -= usage.cached_tokens
        usage.first_token_seconds = time.perf_counter() - self._started
        if not self.end:
            total = usage.prompt_tokens - usage.cached_tokens
            self.events.append(Progress(usage.prefilled_tokens, total))
        if len(sequence.tokens) in (*self._boundaries[:1], len(self._history)):
            self._shared.cache.persist(sequence, self._task.owner)
        if self._boundaries[:1] == [len(sequence.tokens)]:
            del self._boundaries[0]
            sequence.pin()
            if sequence.plan.window:  # a long reply would forget the pages in sight from here
                self.share()

    def take(self, logits: NDArray[np.float32]) -> None:
        """Follows a pass, with the rows of logits that its feed wanted."""
        sequence, history, usage = self._sequence, self._history, self.usage
        assert sequence
        before, end = len(history), len(sequence.tokens) - len(self._drafts)
        if self.prefilling:
            self._after_prefill(sequence)
            self.prefilling = not len(logits)

        accepted = 0
        for row in logits:
            if self.end:
                break
            self._draw(row)
            if self._drafter and not self.end:
                self._drafter.observe_logits(row)
            draft = self._drafts[accepted : accepted + 1]
            if not draft or history[before + accepted :].tolist() != draft:
                break
            accepted += 1
        sequence.rollback(before + accepted)
        if self._drafter and (hidden := self._hidden) is not None:
            kept = len(hidden) - len(self._drafts) + accepted
            self._drafter.observe(sequence, end + accepted, hidden[:kept])
        if self._speculator:
            self._speculator.learn(history[before:])
        usage.draft_tokens += len(self._drafts)
        usage.accepted_tokens += accepted
        usage.decode_seconds = time.perf_counter() - self._started - usage.first_token_seconds
        usage.state_bytes = sequence.size

    def _logprob(self, logprobs: NDArray[np.float32], token: int) -> Logprob:
        spelling = self._shared.tokenizer.bytes_of
        best = likeliest(logprobs, self._task.logprobs or 0)
        top = tuple(Logprob(each, spelling(each), float(logprobs[each])) for each in best)
        in_answer = not self._stream.thinking and not self._stream.is_markup(token)
        return Logprob(token, spelling(token), float(logprobs[token]), top, in_answer)

    def _draw(self, logits: NDArray[np.float32]) -> None:
        thinking = self._stream.thinking
        constraint = None if thinking else self._constraint
        logprobs = log_probabilities(logits) if self._scored else None
        if constraint:
            constraint.restrict(logits)
        token = self._sampler.choose(logits, self._history, self.usage.prompt_tokens)
        if token not in self._endings:
            if constraint:
                constraint.accept(token)
            if logprobs is not None:
                self._logprobs.append(logprobs.item(token))
                if self._task.logprobs is not None:
                    self._emit([self._logprob(logprobs, token)])
            if thinking and self._constraint and (cut := self._up_to_closing(token)):
                self._write(cut)
            else:
                self._append(token)
            self._enforce_budget()
        elif thinking and not self._was_closed:
            self._close_scratchpad()
        else:
            self.usage.completion_tokens += 1
            self._finish("turn")

    def _emit(self, events: list[Event]) -> None:
        self.events += self._gate.push(events) if self._gate else events

    def _append(self, token: int) -> None:
        usage = self.usage
        usage.completion_tokens += 1
        usage.reasoning_tokens += self._stream.thinking
        self._history.append(token)
        self._emit(self._stream.push(token))
        if self._stream.stopped:
            self._finish("stop")
        elif usage.completion_tokens == self._params.max_tokens:
            self._finish("max_tokens")
        elif len(self._history) > self._shared.engine.longest:
            self._finish("context")
        if len(self._history) > self._shared.engine.longest:
            del self._history[-1]  # it is never fed

    @property
    def _budget_spent(self) -> bool:
        return self._budget is not None and self.usage.reasoning_tokens >= self._budget

    def _enforce_budget(self) -> None:
        if self._budget_spent and self._stream.thinking and not self.end:
            self._close_scratchpad()

    def _close_scratchpad(self) -> None:
        """Writes the closing tag for the model, so that it goes on to its answer."""
        if self._prompt.needs_scratchpad:  # that answer would be a guess
            self._finish("no_answer")
            return
        tokenizer, tags = self._shared.tokenizer, self._prompt.sections.reasoning
        assert tags
        if not self._was_closed and tags.opening in tokenizer.vocabulary.special:
            self._sampler.ban(tokenizer.vocabulary.special[tags.opening])
        self._was_closed = True
        at_line_start = tokenizer.bytes_of(self._history[-1]).endswith(b"\n")
        self._write("\n" * (not at_line_start) + tags.closing)

    def _write(self, text: str) -> None:
        """Appends the last text of the scratchpad."""
        for token in self._shared.tokenizer.continuation(text):
            if not self.end and self._stream.thinking:
                self._append(token)

    def _up_to_closing(self, token: int) -> str:
        """For a token such as `>{`, which ends the closing tag and starts the answer: its `>`.

        The rest was drawn without the grammar. For any other token, returns nothing.
        """
        tokenizer, tags = self._shared.tokenizer, self._prompt.sections.reasoning
        if not tags or tags.closing in tokenizer.vocabulary.special:
            return ""
        size = len(tag := tags.closing.encode())
        before = b"".join(map(tokenizer.bytes_of, self._history[-size:]))[1 - size :]
        inside, _, after = (before + tokenizer.bytes_of(token)).partition(tag)
        return (inside + tag)[len(before) :].decode(errors="ignore") if after.strip() else ""

    def _finish(self, cause: Cause) -> None:
        stream = self._stream
        self._emit(stream.finish(cut_short=cause != "turn"))
        if cause == "turn" and not stream.answered:
            cause = "no_answer"
        reason: FinishReason = "stop" if cause in ("turn", "stop") else "length"
        if reason == "stop" and stream.called:
            reason = "tool_calls"
        tokens = self._history[self.usage.prompt_tokens :].tolist()
        end = End(cause, reason, self.usage, tokens, stream.stop_string)
        if self._scored:
            end.confidence = confidence(self._logprobs)
            if self._gate:
                whole = reason != "length" and stream.well_formed
                answer, end.withheld = self._gate.finish(end.confidence, whole)
                self.events += answer
        if end.withheld:
            self._end_in_decline(end)
        self.end = end
        self.events.append(end)

    def _end_in_decline(self, end: End) -> None:
        """A decline is a whole turn, unless the caller's own limit has cut the reply short."""
        if end.cause == "stop" or (end.cause == "no_answer" and not self._budget_spent):
            end.cause, end.stop_string = "turn", ""
        # "stop" would promise a text that fits the schema.
        fits = self._params.json_schema is None and not self._params.grammar
        end.finish_reason = "stop" if end.cause == "turn" and fits else "length"

    def share(self) -> None:
        """Lets other generations start from this one's sequence."""
        if self._sequence:
            self._sequence.rollback(0)
            self._shared.cache.keep(self._sequence, self._task.owner)

    def close(self) -> None:
        """Leaves the sequence in the cache, also if the reply or the prefill is unfinished."""
        self.end = self.end or End("cancelled", "length", self.usage, [])
        self.share()
        if self._sequence and self.prefilling:
            self._shared.cache.persist(self._sequence, self._task.owner)
        self._sequence = None
        if self._drafter:
            self._drafter.close()
        self._drafter = self._speculator = None

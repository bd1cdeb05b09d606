"""What every front end reads. A reply's events close with one `End` or one `Failure`."""

from dataclasses import dataclass, field
from math import inf
from typing import Literal

Cause = Literal["turn", "stop", "max_tokens", "context", "no_answer", "cancelled"]
FinishReason = Literal["stop", "length", "tool_calls"]
Withheld = Literal["unsure", "unfinished"]


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0  # with the scratchpad's, and the one that ended the turn
    cached_tokens: int = 0  # of the prompt
    reasoning_tokens: int = 0
    prefilled_tokens: int = field(default=0, repr=False)  # of the prompt, and not cached
    first_token_seconds: float = field(default=0, repr=False, compare=False)
    decode_seconds: float = field(default=0, repr=False, compare=False)  # after the first token
    draft_tokens: int = field(default=0, repr=False, compare=False)
    accepted_tokens: int = field(default=0, repr=False, compare=False)
    state_bytes: int = field(default=0, repr=False, compare=False)

    @property
    def prefill_speed(self) -> float:
        return self.prefilled_tokens / (self.first_token_seconds or inf)

    @property
    def decode_speed(self) -> float:
        return max(0, self.completion_tokens - 1) / (self.decode_seconds or inf)


@dataclass(slots=True)
class Progress:
    """Of the prefill, in tokens that were not cached."""

    done: int
    total: int


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    id: str | None  # this and the name are in a call's first delta alone
    name: str | None
    arguments: str  # the next part of a JSON object


@dataclass(frozen=True)
class Logprob:
    """A token's probability under the model, before any penalty, bias, filter or grammar."""

    id: int
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens, likeliest first
    in_answer: bool = field(default=True, repr=False)  # not in the scratchpad, and not a tag

    @property
    def token(self) -> str:
        return self.bytes.decode("utf-8", "backslashreplace")


@dataclass(slots=True)
class End:
    cause: Cause  # "no_answer": there was a scratchpad, and nothing after it
    finish_reason: FinishReason
    usage: Usage
    tokens: list[int]  # of the reply, without the one that ended the turn
    stop_string: str = ""  # that ended it
    confidence: float | None = None  # measured for `decline_below` and for `logprobs`
    withheld: Withheld | None = None  # why a decline stands in for the answer that `tokens` spell


@dataclass(slots=True)
class Failure:
    error: Exception  # an `AtomicError`, unless it is a bug


Event = Progress | Reasoning | Text | ToolCallDelta | Logprob | End | Failure

"""A reply's events, put together."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from atomic.errors import AtomicError, Notice
from atomic.generation.events import (
    End,
    Event,
    Failure,
    FinishReason,
    Logprob,
    Reasoning,
    Text,
    ToolCallDelta,
    Usage,
)

# What a reply's caller is told about these causes of its end.
NOTES = {
    "context": "the reply ends here because the context is full; raise it with -c (`context=`)",
    "no_answer": "the model gave no answer after its scratchpad; ask again, or let it think longer",
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class Reply:
    """A whole reply, or one piece of a streamed one. Replies are equal if they say the same."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list, hash=False)
    logprobs: list[Logprob] = field(default_factory=list, compare=False)
    finish_reason: FinishReason | None = field(default=None, compare=False)
    usage: Usage | None = field(default=None, compare=False)
    _schema: Any = field(default=None, repr=False, compare=False)  # that a finished text fits
    _streamed: str = field(default="", repr=False, compare=False)  # in a last piece: all the text
    _thought: str = field(default="", repr=False, compare=False)  # and all the reasoning

    @property
    def parsed(self) -> Any:
        """The value that `json_schema` asked for; None without a finished answer."""
        text = self._streamed or self.text
        if not hasattr(self._schema, "model_validate_json"):
            return None if self._schema is None else json.loads(text)
        try:
            return self._schema.model_validate_json(text)
        except ValueError as error:  # from a validator, which no schema describes
            reason = " ".join(each.strip() for each in str(error).splitlines()[:3])
            raise AtomicError(f"the answer has {reason}; ask again, or read `text`") from error

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self._streamed or self.text}
        if calls and (thought := self._thought or self.reasoning):  # the turn goes on from it
            message["reasoning_content"] = thought
        return message | ({"tool_calls": calls} if calls else {})


def _whole_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    calls = []
    for parts in by_index.values():
        try:
            arguments = json.loads("".join(part.arguments for part in parts))
        except ValueError:  # cut off, which the finish reason says
            break
        calls.append(ToolCall(parts[0].name or "", arguments, parts[0].id or ""))
    return calls


def reply_of(events: Iterable[Event]) -> Reply:
    """Joins the events of one reply, or raises its failure."""
    events, end = list(events), None
    for event in events:
        if isinstance(event, Failure):
            raise event.error
        end = event if isinstance(event, End) else end
    return Reply(
        "".join(each.text for each in events if isinstance(each, Text)),
        "".join(each.text for each in events if isinstance(each, Reasoning)),
        _whole_calls(each for each in events if isinstance(each, ToolCallDelta)),
        [each for each in events if isinstance(each, Logprob) and each.in_answer],
        end.finish_reason if end else None,
        end.usage if end else None,
    )


class Assembler:
    """Turns one reply's events into the library's pieces, and at their end into the whole."""

    def __init__(self, schema: object) -> None:
        self._schema = schema
        self._events: list[Event] = []
        self._logprobs: list[Logprob] = []  # that no piece has carried yet
        self.whole = Reply()

    def _end(self, end: End) -> None:
        self.whole, self._events = reply_of(self._events), []
        if end.cause in NOTES:
            warnings.warn(NOTES[end.cause], Notice, stacklevel=4)
        if end.cause == "turn" and not (self.whole.tool_calls or end.withheld):
            self.whole = replace(self.whole, _schema=self._schema)

    def push(self, event: Event) -> Reply | None:
        """Returns a piece if the event makes one. The last has the calls and the usage."""
        self._events.append(event)
        if isinstance(event, Failure):
            raise event.error
        if isinstance(event, Logprob) and event.in_answer:
            self._logprobs.append(event)
        if not isinstance(event, Text | Reasoning | End):
            return None
        logprobs, self._logprobs = self._logprobs, []
        if isinstance(event, End):
            self._end(event)
            whole = self.whole
            last = replace(whole, text="", reasoning="", logprobs=logprobs)
            return replace(last, _streamed=whole.text, _thought=whole.reasoning)
        if isinstance(event, Text):
            return Reply(event.text, logprobs=logprobs)
        return Reply(reasoning=event.text, logprobs=logprobs)

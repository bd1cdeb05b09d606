"""Harmony, in which gpt-oss replies with several messages, each on a channel:

    <|start|>assistant<|channel|>analysis<|message|>SCRATCHPAD<|end|>
    <|start|>assistant<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The prompt holds the first `<|start|>assistant`. Headers are restricted to those that the request
allows, and a grammar sees only the text of a message.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic.chat.reasoning import Splitter
from atomic.errors import InputError
from atomic.generation import (
    Event,
    Prompt,
    Reasoning,
    SamplingParams,
    Sections,
    Tags,
    TextStream,
    ToolCallDelta,
)
from atomic.text import HARMONY, Tokenizer

if TYPE_CHECKING:
    from atomic.generation.grammar import Constraint, Grammar

START, CHANNEL, CONSTRAIN, MESSAGE, END, _ = HARMONY
RECIPIENT = " to=functions."
FINAL = f"{CHANNEL}final{MESSAGE}"

_ROLE = f"{START}assistant"
_CONTENT_TYPES = ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_SHORT_BUDGET = 512  # tokens of scratchpad, up to which the effort is low unless it is given
_UNSPELLED = Tags("\ud800", "\ud801")  # no text holds these


def effort(given: Any, params: SamplingParams) -> str:
    """Returns the template's `reasoning_effort`, which has three levels."""
    if given is None:
        budget = 0 if params.think is False else params.think_budget
        return "low" if budget is not None and budget <= _SHORT_BUDGET else "medium"
    if given not in (*_EFFORTS, "low", "medium", "high"):
        raise InputError(f"reasoning_effort must be low, medium or high, not {given!r:.40}")
    return _EFFORTS.get(given, str(given))


def _open_message(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    """The prompt's tokens after its last whole message."""
    end = tokenizer.vocabulary.control[END]
    return list(takewhile(end.__ne__, reversed(prompt.ids)))


class _Header(NamedTuple):
    ids: Sequence[int]
    kind: Literal["analysis", "commentary", "final", "call"]
    tool: str = ""


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may make. `grammar` takes RECIPIENT NAME "\\n" ARGUMENTS."""

    grammar: "Grammar"
    names: Sequence[str]
    required: bool


class Channels:
    """Stands in for a `Grammar`, and holds that of the answer, if any."""

    spoken: frozenset[int] = frozenset()

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        params: SamplingParams,
        answer: "Grammar | None",
        calls: Calls | None,
    ) -> None:
        self.tokenizer, self.answer, self.calls = tokenizer, answer, calls
        self.required = bool(calls and calls.required)
        self.thinks = params.think is not False and params.think_budget != 0
        self.thinks_again = self.thinks and params.think_budget is None
        self.headers = [
            _Header(list(tokenizer.continuation(text + MESSAGE)), kind, tool)
            for text, kind, tool in self._spelled()
        ]
        self.open_message = _open_message(prompt, tokenizer)

    def _spelled(self) -> Iterator[tuple[str, Any, str]]:
        if self.thinks:
            yield f"{CHANNEL}analysis", "analysis", ""
        if not self.required:
            for content in (*_CONTENT_TYPES, f" {CONSTRAIN}JSON"):
                yield f"{CHANNEL}final{content}", "final", ""
        if not self.required and not self.answer:
            yield f"{CHANNEL}commentary", "commentary", ""
        names = self.calls.names if self.calls else ()
        channels = [f"{CHANNEL}commentary", *[f"{CHANNEL}analysis"] * self.thinks]
        for name, channel, content in product(names, channels, _CONTENT_TYPES):
            yield f"{channel}{RECIPIENT}{name}{content}", "call", name
            yield f"{RECIPIENT}{name}{channel}{content}", "call", name

    def constraint(self) -> "_Constraint":
        return _Constraint(self)


class _Constraint:
    """It is not asked within the scratchpad, nor told of the token that closes it."""

    def __init__(self, channels: Channels) -> None:
        self._channels, vocabulary = channels, channels.tokenizer.vocabulary
        self._end = vocabulary.control[END]
        self._endings = sorted(token for token in vocabulary.endings if token < vocabulary.rows)
        self._structure = [
            vocabulary.control[text] for text in (START, CHANNEL, CONSTRAIN, MESSAGE)
        ]
        self._role = list(channels.tokenizer.continuation(_ROLE))
        self._headers = channels.headers  # that may follow the present message
        self._due: list[int] = []  # before the header
        self._fitting: list[_Header] | None = None  # the rest of each; None within a message
        self._body: Constraint | None = None
        if vocabulary.control[MESSAGE] not in channels.open_message:
            self._fitting, self._due = self._headers, [] if channels.open_message else self._role

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._fitting is not None:
            allowed = self._due[:1] or [each.ids[0] for each in self._fitting] or self._endings
            kept = logits[allowed]
            logits.fill(-np.inf)
            logits[allowed] = kept
        elif self._body:
            self._body.restrict(logits)
        else:
            logits[self._structure + self._endings * self._channels.required] = -np.inf

    def _between_messages(self) -> None:
        self._fitting, self._due = self._headers, self._role if self._headers else []

    def accept(self, token: int) -> None:
        if self._due:
            self._due = self._due[1:]
        elif self._fitting is not None:
            fitting = [h._replace(ids=h.ids[1:]) for h in self._fitting if h.ids[0] == token]
            self._fitting = fitting
            if fitting and not fitting[0].ids:
                self._open(fitting[0])
        elif self._body:
            self._body.accept(token)
        elif token == self._end:
            self._between_messages()

    def _open(self, header: _Header) -> None:
        channels, self._fitting = self._channels, None
        if header.kind == "analysis":
            if not channels.thinks_again:
                self._headers = [each for each in self._headers if each.kind != "analysis"]
            self._between_messages()
        elif header.kind == "final":
            self._headers = []
            self._body = channels.answer.constraint() if channels.answer else None
        elif header.kind == "call" and channels.calls:
            self._body = channels.calls.grammar.constraint()
            for token in channels.tokenizer.continuation(f"{RECIPIENT}{header.tool}\n", False):
                self._body.accept(token)


class HarmonyStream(TextStream):
    """Stop strings apply to the answer alone, of which a commentary is the start."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], prompt: Prompt) -> None:
        super().__init__(tokenizer, stops, ())
        control = tokenizer.vocabulary.control
        self._message, self._end = control[MESSAGE], control[END]
        begun = self._message in _open_message(prompt, tokenizer)
        self._header: bytes | None = None if begun else b""  # None within a message
        self._scratchpad = Splitter(Sections(_UNSPELLED), thinking=True, spaced=False)
        self._gap = ""  # before the next text, if it is not the first of its kind
        self._thought, self._said = False, begun
        self._analysed = False

    @property
    def answered(self) -> bool:
        return self._said or self.called or not self._analysed

    def is_markup(self, token: int) -> bool:
        return self._header is not None or token == self._end

    def push(self, token: int) -> list[Event]:
        if self._header is None and token == self._end:
            events = self._text(self.decoder.decode(b"", final=True))
            self._header, self.thinking = b"", False
            return events
        if self._header is None:
            return super().push(token)
        if token != self._message:
            self._header += self.tokenizer.bytes_of(token)
            return []
        header, self._header = self._header.decode(errors="replace"), None
        if tool := re.search(f"{re.escape(RECIPIENT)}([^ <]+)", header):
            events, self.called = self.answer_events("", last=True), True
            return [*events, ToolCallDelta(0, f"call_{os.urandom(12).hex()}", tool[1], "")]
        self.thinking = f"{CHANNEL}analysis" in header
        self._analysed |= self.thinking
        self._scratchpad = Splitter(Sections(_UNSPELLED), thinking=True, spaced=False)
        self._gap = "\n\n" * (self._thought if self.thinking else self._said)
        return []

    def _text(self, text: str) -> list[Event]:
        if self.thinking:  # the splitter drops the white space around it
            text = "".join(piece.text for piece in self._scratchpad.push(text))
        if not text:
            return []
        if self.called:
            return [ToolCallDelta(0, None, None, text)]
        text, self._gap = self._gap + text, ""
        if self.thinking:
            self._thought = True
            return [Reasoning(text)]
        self._said = True
        return self.answer_events(text)

    def events_of(self, text: str, last: bool) -> list[Event]:
        return self._text(text) + (self.answer_events("", last=True) if last else [])

"""Tells a reply's calls from its text, as it arrives."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from atomic.chat.tools.formats import Format
from atomic.chat.tools.parameters import PYTHON_CONSTANTS, Parameter, parameters_of
from atomic.chat.tools.request import Tool
from atomic.generation.stops import undecided_from

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more text

_ENDS_OF_TEXT = ("\n</parameter>", "</parameter>")


class CallDelta(NamedTuple):
    index: int  # type: ignore[assignment]  # OpenAI's word, though tuples have a method of that name
    name: str | None  # in the first of a call only
    arguments: str


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str) -> str:
    """Text of no declared type: the value that it spells, or else a string."""
    try:
        value = json.loads(PYTHON_CONSTANTS.get(text, text))
        return json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _quoted(text)


class Parser:
    """For text that follows `reply_grammar`. A reply that is cut short leaves its last call so."""

    def __init__(self, form: Format, tools: Sequence[Tool], answers_json: bool) -> None:
        self._format, self._tools = form, {tool.name: tool for tool in tools}
        self._held = ""
        self._parts: list[str | CallDelta] = []
        self._index = -1
        self._calling = False
        self._reading = self._reply(first_only=answers_json or bool(form.bare))

    def push(self, text: str) -> list[str | CallDelta]:
        self._held += text
        next(self._reading)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[str | CallDelta]:
        held, self._held = self._held, ""
        return [held] if held and not self._calling else []

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _say(self, count: int) -> None:
        if count:
            self._parts.append(self._take(count))

    def _argue(self, text: str) -> None:
        if self._parts and isinstance(last := self._parts[-1], CallDelta):
            self._parts[-1] = last._replace(arguments=last.arguments + text)
        elif text:
            self._parts.append(CallDelta(self._index, None, text))

    def _in_string(self, text: str) -> None:
        self._argue(_quoted(text)[1:-1])

    def _until(self, *ends: str, passing: Callable[[str], None] | None = None) -> Reading[str]:
        """Takes the first of `ends`, and returns what came before it and was not passed on."""
        while not (found := [(at, end) for end in ends if (at := self._held.find(end)) >= 0]):
            if passing:
                passing(self._take(undecided_from(self._held, ends)))
            yield
        at, end = min(found)
        return self._take(at + len(end))[:at]

    def _comes(self, *options: str) -> Reading[bool]:
        """Whether one of them is next."""
        while not self._held.startswith(options):
            if not any(option.startswith(self._held) for option in options):
                return False
            yield
        return True

    def _reply(self, first_only: bool) -> Reading[None]:
        form = self._format
        if first_only or not self._tools:
            heads = [s + name + form.after_name for s in form.starts() for name in self._tools]
            if not (yield from self._comes(*heads)):
                while True:
                    self._say(len(self._held))
                    yield
        else:
            while (at := self._held.find(form.marker)) < 0:
                self._say(len(self._held[: undecided_from(self._held, [form.marker])].rstrip()))
                yield
            self._say(len(self._held[:at].rstrip()))
        self._calling = True
        yield from self._until(*form.starts())
        while (yield from self._call()) and form.separator:
            yield from self._until(form.separator + form.before_name)
        while True:
            yield

    def _call(self) -> Reading[bool]:
        form = self._format
        if not (tool := self._tools.get((yield from self._until(form.after_name)))):
            return False
        self._index += 1
        self._parts.append(CallDelta(self._index, tool.name, ""))
        if form.arguments == "json":
            yield from self._json()
        else:
            yield from self._pairs({each.name: each for each in parameters_of(tool)})
        yield from self._until(form.tail)
        return True

    def _pairs(self, parameters: dict[str, Parameter]) -> Reading[None]:
        xml, comma = self._format.arguments == "xml", ""
        self._argue("{")
        while not (yield from self._comes(self._format.tail)):
            yield from self._until("<parameter=" if xml else comma)
            name = yield from self._until(">\n" if xml else "=")
            self._argue(f"{comma}{_quoted(name)}: ")
            yield from self._xml_value(parameters[name]) if xml else self._python_value()
            comma = ", "
        self._argue("}")

    def _xml_value(self, parameter: Parameter) -> Reading[None]:
        nulls = [word + end for word in ("null", "None") for end in _ENDS_OF_TEXT]
        if parameter.untyped:
            self._argue(_as_json((yield from self._until(*_ENDS_OF_TEXT))))
        elif not parameter.texts or (parameter.constants and (yield from self._comes(*nulls))):
            yield from self._json()
            yield from self._until(*_ENDS_OF_TEXT)
        else:
            self._argue('"')
            self._in_string((yield from self._until(*_ENDS_OF_TEXT, passing=self._in_string)))
            self._argue('"')
        yield from self._until("\n")

    def _python_value(self) -> Reading[None]:
        if not (yield from self._comes("'")):
            yield from self._json()
            return
        self._take(1)
        self._argue('"')
        while not (yield from self._comes("'")):
            if self._held[0] != "\\":
                self._in_string(self._take(1))
                continue
            while len(self._held) < 2:
                yield
            escape = self._take(2)
            self._argue("'" if escape == "\\'" else escape)  # JSON has the others
        self._take(1)
        self._argue('"')

    def _json(self) -> Reading[None]:
        """Passes on one value."""
        if not (yield from self._comes("{", "[", '"')):
            while not (end := re.search(r"[,)<\n]", self._held)):
                yield
            word = self._take(end.start())
            self._argue(PYTHON_CONSTANTS.get(word, word))
            return
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self._held):
                if escaped:
                    escaped = False
                elif character == '"':
                    quoted = not quoted
                elif quoted:
                    escaped = character == "\\"
                else:
                    depth += (character in "{[") - (character in "}]")
                if not depth and not quoted:
                    self._argue(self._take(at + 1))
                    return
            self._argue(self._take(len(self._held)))
            yield

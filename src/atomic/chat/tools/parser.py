"""Tells a reply's calls from its text, as it arrives."""

import json
import os
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from atomic.chat.tools.formats import END_OF_PARAMETER, GEMMA_QUOTE, Format
from atomic.chat.tools.replies import xml_parameter
from atomic.chat.tools.request import NAME, Tool
from atomic.generation import ToolCallDelta, undecided_from
from atomic.generation.grammar_lark import accepts
from atomic.generation.grammar_terminals import SHORT_ESCAPES

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more text

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_LITERAL_STARTS = (*"[{-0123456789", *_CONSTANTS, *_CONSTANTS.values())
_ENDS_OF_TEXT = ("\n" + END_OF_PARAMETER, END_OF_PARAMETER)
_ESCAPES = SHORT_ESCAPES | {"'": "'"}
_NUMBERED = re.compile(
    r"\\(u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u(?i:(?!d[89a-f])[0-9a-f]{4})"
    r"|x(?i:[0-9a-f]{2})|U(?i:(?!0000d[89a-f])00(0[0-9a-f]|10)[0-9a-f]{4}))"
)
_UNFINISHED = re.compile(r"\\([uxU][0-9a-fA-F\\u]{0,9})?")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Parser:
    """For text that follows `reply_grammar`. A reply that is cut short leaves its last call so."""

    def __init__(self, form: Format, tools: Sequence[Tool], answers_json: bool) -> None:
        self._format, self._tools = form, {tool.name: tool for tool in tools}
        self._held = ""
        self._parts: list[str | ToolCallDelta] = []
        self._index = -1
        self._calling = False
        self._reading = self._reply(first_only=answers_json or bool(form.bare))

    def push(self, text: str) -> list[str | ToolCallDelta]:
        self._held += text
        next(self._reading)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[str | ToolCallDelta]:
        held, self._held = self._held, ""
        return [held] if held and not self._calling else []

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _say(self, count: int) -> None:
        if count:
            self._parts.append(self._take(count))

    def _argue(self, text: str) -> None:
        if self._parts and isinstance(last := self._parts[-1], ToolCallDelta):
            last.arguments += text
        elif text:
            self._parts.append(ToolCallDelta(self._index, None, None, text))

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

    def _run(self, pattern: str) -> Reading[str]:
        """Takes what the pattern matches, if anything, once a character after it has come."""
        while (count := len(found[0]) if (found := re.match(pattern, self._held)) else 0) == len(
            self._held
        ):
            yield
        return self._take(count)

    def _comes(self, *options: str) -> Reading[bool]:
        """Returns whether one of them is next."""
        while not self._held.startswith(options):
            if not any(option.startswith(self._held) for option in options):
                return False
            yield
        return True

    def _reply(self, first_only: bool) -> Reading[None]:
        form = self._format
        if first_only or not self._tools:
            after = form.after_name if form.bare else ""
            heads = [start + name + after for start in form.starts() for name in self._tools]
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
        if not (tool := self._tools.get((yield from self._run(NAME)))):
            return False
        yield from self._until(form.after_name)
        self._index += 1
        self._parts.append(
            ToolCallDelta(self._index, f"call_{os.urandom(12).hex()}", tool.name, "")
        )
        if form.arguments == "json":
            yield from self._literal()
        elif form.arguments == "gemma":
            yield from self._gemma_members()
        else:
            self._argue("{")
            yield from self._xml_pairs(tool) if form.arguments == "xml" else self._python_pairs()
            self._argue("}")
        yield from self._until(form.tail)
        return True

    def _gemma_members(self) -> Reading[None]:
        """Passes on an object whose brace has been taken, as JSON."""
        self._argue("{")
        closings, comma = ["}"], ""
        while closings:
            yield from self._run(r"[\s,]*")
            if self._held[0] == closings[-1]:
                self._take(1)
                self._argue(closings.pop())
                comma = ", "
                continue
            self._argue(comma)
            if closings[-1] == "}":
                quote = self._take(len(GEMMA_QUOTE) * (yield from self._comes(GEMMA_QUOTE)))
                self._argue(f"{_quoted((yield from self._until(quote + ':')))}: ")
                yield from self._run(r"\s*")
            comma = ", "
            if (yield from self._comes(GEMMA_QUOTE)):
                self._take(len(GEMMA_QUOTE))
                self._argue('"')
                self._in_string((yield from self._until(GEMMA_QUOTE, passing=self._in_string)))
                self._argue('"')
            elif (bracket := self._held[0]) in "[{":
                self._argue(self._take(1))
                closings.append("]" if bracket == "[" else "}")
                comma = ""
            else:
                yield from self._literal()

    def _python_pairs(self) -> Reading[None]:
        comma = ""
        while True:
            yield from self._run(r"[\s,]*")
            if self._held[0] == ")":
                return
            self._argue(f"{comma}{_quoted((yield from self._until('=')).strip())}: ")
            yield from self._run(" *")
            yield from self._literal(loose=True)
            comma = ", "

    def _xml_pairs(self, tool: Tool) -> Reading[None]:
        comma = ""
        while (yield from self._comes("<parameter=")):
            name = (yield from self._until(">\n")).removeprefix("<parameter=")
            self._argue(f"{comma}{_quoted(name)}: ")
            yield from self._xml_value(tool, name)
            yield from self._run("\n*")
            comma = ", "

    def _xml_value(self, tool: Tool, name: str) -> Reading[None]:
        """Passes on the other value that bare text spells, if the schema takes it, or a string."""
        takes_text, reserved, others = xml_parameter(tool, name)
        is_literal = not takes_text or (yield from self._comes(*reserved))
        if not is_literal and others and (yield from self._comes(*_LITERAL_STARTS)):
            text = yield from self._until(*_ENDS_OF_TEXT)
            self._held = text + _ENDS_OF_TEXT[0] + self._held
            is_literal = accepts(others, text)
        if is_literal:
            yield from self._literal()
            yield from self._until(*_ENDS_OF_TEXT)
        else:
            self._argue('"')
            self._in_string((yield from self._until(*_ENDS_OF_TEXT, passing=self._in_string)))
            self._argue('"')

    def _literal(self, loose: bool = False) -> Reading[None]:
        """Passes on one value of JSON's or Python's, as JSON."""
        depth = 0
        while True:
            if (yield from self._comes('"', "'")):
                yield from self._string(loose and not depth)
            elif self._held[0] in "[]{}":
                depth += 1 if self._held[0] in "[{" else -1
                self._argue(self._take(1))
            elif gap := (yield from self._run(r"[\s,:]*")):
                self._argue(gap * (self._held[0] not in "]}"))  # Python may end a list with a comma
            else:
                word = yield from self._run(r"(?s:.)[\w.+-]*")
                self._argue(_CONSTANTS.get(word, word))
            if depth <= 0:
                return

    def _string(self, loose: bool) -> Reading[None]:
        """Passes on a quoted string. A `loose` one ends only before `,` or `)`."""
        triple = loose and (yield from self._comes('"""', "'''"))
        quote = self._take(3 if triple else 1)
        ends = (quote + ",", quote + ")") if loose and not triple else (quote,)
        self._argue('"')
        while not (yield from self._comes(*ends)):
            if self._held[0] != "\\":
                self._in_string(
                    self._take(len(re.split(r"(?<=.)[\\'\"]", self._held, maxsplit=1)[0]))
                )
            elif found := _NUMBERED.match(self._held):
                code = self._take(found.end())
                self._in_string(
                    json.loads(f'"{code}"') if code[1] == "u" else chr(int(code[2:], 16))
                )
            elif _UNFINISHED.fullmatch(self._held):
                yield
            else:
                escape = self._take(2)
                self._in_string(_ESCAPES.get(escape[1], escape))
        self._take(len(quote))
        self._argue('"')

"""The grammar of a reply that may call tools, in llguidance's Lark."""

import json
from collections.abc import Iterable, Sequence

from atomic.chat.tools.formats import Format
from atomic.chat.tools.parameters import Parameter, choices_of, closed, parameters_of
from atomic.chat.tools.request import Tool
from atomic.errors import InputError
from atomic.generation.grammar import json_rule
from atomic.generation.schema import Schema

MAX_CALLS = 32  # in one reply

_MAX_GRAMMAR = 4_000_000  # characters
_ANY = "/(?s:.*)/"
_END = "</parameter>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _lacking(text: str) -> str:
    return f"~({_ANY} {_literal(text)} {_ANY})"


def _lengths(text: Schema) -> str:
    return f"{{{text.get('minLength', 0)},{text.get('maxLength', '')}}}"


def _bare_text(text: Schema) -> str:
    """A string without quotes, up to the end of its XML parameter."""
    if choices := choices_of(text):
        return _either(_literal(f"{choice}\n{_END}") for choice in choices)
    line_end = '"\\n"' if text.get("minLength") else '"\\n"?'
    return f"(/(?s:.{_lengths(text)})/ & {_lacking(_END)}) {line_end} {_literal(_END)}"


def _single_quoted(text: Schema) -> list[str]:
    """A string as Python prefers it, and some of LFM2's templates too."""
    if choices := choices_of(text):
        return [_literal(f"'{each}'") for each in choices if repr(each) == f"'{each}'"]
    return [rf"""/'([^'\\\x00-\x1f]|\\['"\\nrt]){_lengths(text)}'/"""]


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._size = 0

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Returns its name. A `kind` in capitals is matched as one regular expression."""
        self._size += len(body)
        if self._size > _MAX_GRAMMAR:
            raise InputError("the tools' schemas are too large together; offer fewer or smaller")
        name = f"{kind}_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def json(self, schema: Schema, tool: Tool) -> str:
        spacing = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        what = f"the schema of {tool.name}"
        return self.add(json_rule(schema, what, lenient=not tool.strict, **spacing))

    def _value(self, parameter: Parameter, tool: Tool) -> str:
        return _either([self.json(parameter.schema, tool), *map(_literal, parameter.constants)])

    def _xml_value(self, parameter: Parameter, tool: Tool) -> str:
        if not (texts := [{}] if parameter.untyped else parameter.texts):
            return self._value(parameter, tool) + " " + _literal(f"\n{_END}")
        nulls = [{"enum": ["null", "None"]}] * ("None" in parameter.constants)
        return self.add(_either(map(_bare_text, [*texts, *nulls])), "TEXT")

    def xml(self, tool: Tool) -> str:
        parts = []
        for each in parameters_of(tool):
            key = _literal(f"<parameter={each.name}>\n")
            parts.append(f'({key} {self._xml_value(each, tool)} "\\n"){"?" * (not each.required)}')
        return " ".join(parts)

    def python(self, tool: Tool) -> str:
        # From the last parameter back: `first` has no comma before it, and `later` has.
        first = later = ""
        for each in reversed(parameters_of(tool)):
            quoted = [option for text in each.texts for option in _single_quoted(text)]
            value = _either([self._value(each, tool), *quoted])
            pair = self.add(f"{_literal(each.name + '=')} {value}")
            if each.required:
                first, later = self.add(f"{pair} {later}"), self.add(f'", " {pair} {later}')
            else:
                first = self.add(f"{pair} {later} | {first}" if first else f"{pair}?")
                later = self.add(f'(", " {pair})? {later}')
        return first

    def call(self, form: Format, tool: Tool) -> str:
        """From its name on."""
        if form.arguments == "json":
            arguments = self.json(closed(tool), tool)
        else:
            arguments = self.xml(tool) if form.arguments == "xml" else self.python(tool)
        name = self.add(_literal(tool.name + form.after_name), options="[capture]")
        return f"{name} {arguments} {_literal(form.tail)}"


def reply_grammar(form: Format, tools: Sequence[Tool], free_text: bool, several: bool) -> str:
    """With `free_text` the calls are optional, and any text without a call may stand first."""
    rules, options = _Rules(), []
    starts = _either(map(_literal, form.starts()))
    if free_text:
        no_call = f"~({starts} {_ANY})" if form.bare else _lacking(form.marker)
        options.append(rules.add(f"{_ANY} & {no_call}", "TEXT"))
    if tools:
        call = rules.add(" | ".join(rules.call(form, tool) for tool in tools))
        if free_text and not form.bare:
            starts = rules.add(f"{_ANY} {_literal(form.marker)}", options="[lazy]")
            starts += " " + _literal(form.opening + form.before_name)
        more = ""
        if several and form.separator:
            more = f"({_literal(form.separator + form.before_name)} {call}){{0,{MAX_CALLS - 1}}}"
        options.append(f"{starts} {call} {more} {_literal(form.closing)}")
    return "\n".join([f"start: {' | '.join(options)}", *rules.lines])

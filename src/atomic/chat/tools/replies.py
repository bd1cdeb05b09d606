"""The grammar of a reply that may call tools, in llguidance's Lark."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from atomic.chat.tools.formats import END_OF_PARAMETER, GEMMA_QUOTE, Format
from atomic.chat.tools.request import Tool
from atomic.generation.grammar import CACHED_GRAMMARS
from atomic.generation.grammar_lark import ANY, Rules, either, lacking, literal
from atomic.generation.grammar_rules import PYTHON, SPACE, Options, Pairs, Values, blaming
from atomic.generation.grammar_terminals import BARE, Quoting, Text
from atomic.generation.schema import Shape

MAX_CALLS = 32  # in one reply

_NAME = r"[^=<>(),\s]([^=<>(),\n]*[^=<>(),\s])?"  # of a parameter that is written without quotes
_GEMMA_KEY = r"[^\s:,}<]([^:\n]*[^\s:])?"
_PLAIN = {"type", "properties", "required", "title", "description", "$schema"}
_AFTER_BRACKET = {"{": " \n\"',}", "[": " \n\"',][{-0123456789tfnTFN"}
_LINE_ENDS = r"/\n{0,2}/"
_ARGUMENT_QUOTINGS = [
    *(quoting._replace(loose=True) for quoting in PYTHON),
    *(Quoting(quoting.quote * 3, python=True) for quoting in PYTHON),
]


def _shapes(values: Values) -> list[Shape]:
    """Returns the ways to fill in a tool's arguments. Empty `properties` allow none."""
    root = values.root
    none = root.get("properties") == {} and not root.get("required") and root.keys() <= _PLAIN
    return list(values.shapes([root, {"additionalProperties": False}] if none else [root]))


def _bare_key(before: str, after: str, text: Text) -> str:
    for name in text.choices or ():
        if not re.fullmatch(_NAME, name):
            raise ValueError(f"this model cannot write the name {name!r}; leave out = < > ( ) ,")
    return f"{before} ({text.spelled(BARE)}{f' & /{_NAME}/' * (not text.choices)}) {after}"


def _reserved(options: Options) -> set[str]:
    """Returns the starts that no bare string may have, since the lexer cannot back up."""
    free = any(
        text._replace(least=0) == Text(patterns=[]) and text.least <= 2 for text in options.texts
    )
    return set() if free else {each + c for each in options.brackets for c in _AFTER_BRACKET[each]}


def _bare_text(text: Text) -> str:
    """Returns a lazy terminal for a string without quotes or escapes, up to its closing tag."""
    end = literal(END_OF_PARAMETER)
    if text.patterns or text.choices is not None:
        body = f"({text.spelled(BARE)} & {lacking(END_OF_PARAMETER)})"
        return f'({body} "\\n" | {body} & ~({ANY} "\\n")) {end}'
    # The lexer stalls on a long maxLength in a lasting intersection, and this one soon dissolves.
    short = (
        f' & ~({Text(most=text.least - 1).spelled(BARE)} "\\n"? {end} {ANY})' if text.least else ""
    )
    return f'{Text(most=text.most).spelled(BARE)} "\\n"? {end}{short}'


def _xml_value(values: Values, schemas: list[Any]) -> str | None:
    """Returns the rule for a value and its closing tag."""
    options, end = values.options(schemas), f'"\\n"? {literal(END_OF_PARAMETER)}'
    limits = "".join(f" & ~({literal(start)} {ANY})" for start in sorted(_reserved(options)))
    terminals = [f"{scalar} {end}" for scalar in options.scalars]
    terminals += [f"({_bare_text(text)}){limits}" for text in options.texts]
    choices = [values.rules.add(either(terminals), options="[lazy]")] if terminals else []
    choices += [f"{rule} {end}" for rule in options.rules]
    return values.rules.add(f'{either(choices)} "\\n"') if choices else None


def _python_value(values: Values, schemas: list[Any]) -> str | None:
    body = values.written(values.options(schemas), _ARGUMENT_QUOTINGS)
    return body and values.rules.add(body)


class _GemmaValues(Values):
    """Strings stand between two `GEMMA_QUOTE` with no escapes, and keys may be bare."""

    @staticmethod
    def _string(text: Text) -> str:
        """Returns a lazy terminal, as `_bare_text` does."""
        quote = literal(GEMMA_QUOTE)
        if text.patterns or text.choices is not None:
            return f"{quote} ({text.spelled(BARE)} & {lacking(GEMMA_QUOTE)}) {quote}"
        whole = f"({quote} {Text(most=text.most).spelled(BARE)} {quote})"
        short = Text(most=max(text.least - 1, 0)).spelled(BARE)
        return whole + f" & ~({quote} {short} {quote} {ANY})" * bool(text.least)

    def written(self, options: Options, quotings: Sequence[Quoting] = ()) -> str | None:
        strings = [self.rules.add(self._string(text), options="[lazy]") for text in options.texts]
        return super().written(options._replace(texts=[], rules=options.rules + strings))

    def pairs(self) -> Pairs:
        def key(text: Text) -> str:
            bare, quote = text.spelled(BARE), literal(GEMMA_QUOTE)
            quoted = f"{quote} ({bare} & {lacking(GEMMA_QUOTE)}) {quote}"
            return f'(({bare} & /{_GEMMA_KEY}/) | {quoted}) ":" {SPACE}'

        return super().pairs()._replace(key=key)


class XmlParameter(NamedTuple):
    """What the parser must know to give a bare value its type."""

    takes_text: bool
    reserved: set[str]  # starts that always mean an array or an object
    others: str | None  # the grammar of its values that are not strings


def xml_parameter(tool: Tool, name: str) -> XmlParameter:
    values = Values(Rules(), tool.schema, tool.strict, python=True)
    shapes = _shapes(values)
    listing = [s for s in shapes if any(name in each for each in s.all("properties", dict))]
    options = values.options(
        [{"anyOf": [{"allOf": values.member(s, name)} for s in listing or shapes]}]
    )
    others = values.written(options._replace(texts=[]))
    return XmlParameter(
        bool(options.texts), _reserved(options), others and values.rules.lark(others)
    )


def _arguments(rules: Rules, form: Format, tool: Tool) -> str:
    kind = _GemmaValues if form.arguments == "gemma" else Values
    values = kind(rules, tool.schema, tool.strict, python=form.arguments != "json")
    opening, pairs = rules.terminal(f'"{{" {SPACE}'), values.pairs()
    if form.arguments == "xml":
        key = partial(_bare_key, '"<parameter="', r'">\n"')
        opening, pairs = "", Pairs(key, partial(_xml_value, values), r'"\n"?', '"</function>"')
    elif form.arguments == "gemma":
        opening = ""
    elif form.arguments == "python":
        key, value = partial(_bare_key, "", "/ ?= ?/"), partial(_python_value, values)
        comma = rules.terminal(f'"," {SPACE}')  # with no space before it, to end a loose string
        opening, pairs = "", Pairs(key, value, comma, rules.terminal(f'{comma}? ")"'))
    if not (ways := [rule for shape in _shapes(values) if (rule := values.members(shape, pairs))]):
        raise ValueError("no arguments fit it")
    return f"{opening} {either(ways)}"


def _call(rules: Rules, form: Format, tool: Tool) -> str:
    """Returns the rule for a call from its name on."""
    with blaming(tool.place):
        arguments = _arguments(rules, form, tool)
    head = f"{literal(tool.name)} {form.id_after_name} {literal(form.after_name)}"
    head += f" {SPACE}" * (form.arguments in ("python", "gemma"))
    name = rules.add(rules.terminal(head), options="[capture]")
    return f"{name} {arguments} {form.id_after_arguments} {literal(form.tail)}"


@lru_cache(CACHED_GRAMMARS)
def reply_grammar(form: Format, tools: Sequence[Tool], free_text: bool, several: bool) -> str:
    """With `free_text` the calls are optional, and any text without a call may stand first."""
    rules, options = Rules(), []
    starts = either(map(literal, form.starts()))
    if free_text:
        no_call = f"~({starts} {ANY})" if form.bare else lacking(form.marker)
        options.append(rules.terminal(f"{ANY} & {no_call}"))
    if tools:
        call = rules.add(" | ".join(_call(rules, form, tool) for tool in tools))
        if free_text and not form.bare:
            starts = rules.add(f"{ANY} {literal(form.marker)}", options="[lazy]")
            starts += " " + literal(form.opening + form.before_name)
        more, gap = "", _LINE_ENDS if form.on_own_lines else ""
        if several and form.separator:
            separator = rules.terminal(f"{gap} {literal(form.separator + form.before_name)}")
            more = f"({separator} {call}){{0,{MAX_CALLS - 1}}}"
        closing = literal(form.closing) + r" /\n{1,2}/?" * form.on_own_lines
        options.append(f"{starts} {call} {more} {closing}")
    return rules.lark(" | ".join(options))

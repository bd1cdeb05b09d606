"""Reads llama.cpp's GBNF, and writes the same language in llguidance's Lark.

GBNF has no lexer. llguidance has one, which takes the longest match and never backs up, so its own
converter loses texts. Here a regular grammar is a single lexeme, and in any other each character
is one. Neither leaves the lexer a choice.
"""

import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from atomic.generation.grammar_lark import Rules, either
from atomic.generation.schema import MAX_LENGTH

_MOST_REPEATS = 100_000
_MOST_DEPTH = 250  # of parts within parts, through rules too; llguidance recurses over them
# llguidance would write out the text that a rule leaves no choice about, which may have no end.
_OPTIONS = '%llguidance {"no_forcing": true}\n'

_BLANK, _GAP = re.compile(r"([ \t]|#[^\r\n]*)*+"), re.compile(r"([ \t\r\n]|#[^\r\n]*)*+")
_CHARACTER = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])|[^\\]'
_NAME = "[A-Za-z0-9-]+"
_IDS = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = range(0xD800, 0xE000)

Ranges = tuple[tuple[int, int], ...]  # inclusive


class Part(NamedTuple):
    kind: str  # "characters", "tokens", "rule", "sequence", "choice" or "repeat"
    inner: tuple["Part", ...] = ()
    ranges: Ranges = ()
    name: str = ""
    least: int = 0
    most: int | None = None


def _sequence(parts: list[Part]) -> Part:
    return parts[0] if len(parts) == 1 else Part("sequence", tuple(parts))


def _outside(ranges: Ranges, last: int) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps += [(start, min(low - 1, last))] * (start < min(low, last + 1))
        start = max(start, high + 1)
    return (*gaps, *[(start, last)] * (start <= last))


class _Reader:
    def __init__(self, text: str, token_of: Callable[[str], int | None], rows: int) -> None:
        self._text, self._at = text.removeprefix("\ufeff"), 0
        self._token_of, self._rows = token_of, rows
        self.named: list[tuple[int, int]] = []  # the ids in its token rules

    def _fault(self, problem: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        return ValueError(f"line {line}: {problem}, before {self._text[self._at :][:20]!r}")

    def _take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._at):
            self._at = found.end()
        return found

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if not (found := self._take(pattern)):
            raise self._fault(f"expected {what}")
        return found

    def _character(self, closing: str) -> int:
        text = self._expect(_CHARACTER, f"a character, a known escape or {closing}")[0]
        return int(text[2:], 16) if len(text) > 2 else ord(_ESCAPES.get(text[1:], text[-1]))

    def _characters(self, ranges: Ranges, negated: bool = False) -> Part:
        if any(low > high for low, high in ranges):
            raise self._fault("a range runs backwards")
        excluded = ranges if negated else _outside(ranges, sys.maxunicode)
        excluded += ((_SURROGATES[0], _SURROGATES[-1]),)
        if not (ranges := _outside(excluded, sys.maxunicode)):
            raise self._fault("no character fits")
        return Part("characters", ranges=ranges)

    def _class(self) -> Part:
        negated, ranges = self._take(r"\^"), []
        while not self._take("]"):
            low = self._character("]")
            ranges.append((low, self._character("]") if self._take(r"-(?!])") else low))
        return self._characters(tuple(ranges), bool(negated))

    def _string(self) -> Part:
        codes = []
        while not self._take('"'):
            codes.append(self._character('"'))
        return _sequence([self._characters(((code, code),)) for code in codes])

    def _tokens(self, negated: bool) -> Part:
        if self._take(r"\["):
            listed = self._expect(rf"({_IDS}(?:,{_IDS})*)]>", "token ids and ]>")[1].split(",")
            ranges = tuple((int(ids.split("-")[0]), int(ids.split("-")[-1])) for ids in listed)
        elif (token := self._token_of("<" + self._expect("[^>]*>", ">")[0])) is not None:
            ranges = ((token, token),)
        else:
            raise self._fault("that is not one token of this model")
        if not all(low <= high < self._rows for low, high in ranges):
            raise self._fault(f"token ids go up to {self._rows - 1}")
        self.named += ranges
        return Part("tokens", ranges=_outside(ranges, self._rows - 1) if negated else ranges)

    def _atom(self, depth: int) -> Part | None:
        if not (found := self._take(rf'["\[.(]|!?<|{_NAME}')):
            return None
        match found[0]:
            case '"':
                return self._string()
            case "[":
                return self._class()
            case ".":
                return self._characters((), negated=True)
            case "<" | "!<":
                return self._tokens(negated=found[0] == "!<")
            case "(":
                group = self._choice(depth + 1)
                self._expect(r"\)", ")")
                return group
        return Part("rule", name=found[0])

    def _repeated(self, part: Part, space: re.Pattern[str]) -> Part:
        self._take(space)
        while found := self._take(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{0,9})\s*)?\}"):
            if found[0] in _REPEATS:
                least, most = _REPEATS[found[0]]
            else:
                least = int(found[1])
                most = int(found[3]) if found[3] else None if found[2] else least
            if not least <= (least if most is None else most) <= _MOST_REPEATS:
                raise self._fault(f"counts must rise, up to {_MOST_REPEATS:,}")
            part = _sequence([]) if most == 0 else Part("repeat", (part,), least=least, most=most)
            self._take(space)
        return part

    def _choice(self, depth: int) -> Part:
        if depth > _MOST_DEPTH // 2:
            raise self._fault("it is nested too deeply")
        options: list[Part] = []
        while not options or self._take(r"\|"):
            self._take(_GAP)
            parts = []
            while part := self._atom(depth):
                parts.append(self._repeated(part, _GAP if depth else _BLANK))
            options.append(_sequence(parts))
        return options[0] if len(options) == 1 else Part("choice", tuple(options))

    def rules(self) -> dict[str, Part]:
        rules = {}
        while self._take(_GAP) and self._at < len(self._text):
            name = self._expect(_NAME, "a rule's name")[0]
            self._expect(r"[ \t]*::=", "::= after a name of letters, digits and -")
            rules[name] = self._choice(0)
            self._expect(r"[\r\n]|\Z", "the end of the rule")
        return rules


def _spans(ranges: Ranges, form: str) -> Iterator[str]:
    return (form % low + ("-" + form % high) * (low < high) for low, high in ranges)


def _body(part: Part, inner: list[str]) -> str:
    match part.kind:
        case "characters":
            return "/[" + "".join(_spans(part.ranges, r"\x{%x}")) + "]/"
        case "tokens":
            return f"<[{','.join(_spans(part.ranges, '%d'))}]>"
        case "repeat":
            return f"{inner[0]}{{{part.least},{'' if part.most is None else part.most}}}"
        case "choice":
            return either(inner)
    return " ".join(inner) or '""'


class _Writer:
    """Parts are known by their identity, since comparing them would walk their whole trees."""

    def __init__(self, rules: dict[str, Part], start: Part) -> None:
        self._rules, self._start, self._lark = rules, start, Rules()
        self._order: list[Part] = []  # those in use, as far as possible after the ones within them
        self._regular: dict[int, bool] = {}
        self._visit(start, 0)

    def _within(self, part: Part) -> tuple[Part, ...]:
        if part.kind == "rule" and part.name not in self._rules:
            raise ValueError(f"it has no rule {part.name!r}")
        return (self._rules[part.name],) if part.kind == "rule" else part.inner

    def _visit(self, part: Part, depth: int) -> bool:
        """Returns whether a part is regular: it leads to no token rule, and to no cycle."""
        if depth > _MOST_DEPTH:
            raise ValueError("its rules are nested too deeply")
        if id(part) not in self._regular:
            self._regular[id(part)] = False
            inner = [self._visit(each, depth + 1) for each in self._within(part)]
            self._regular[id(part)] = all(inner) and part.kind != "tokens"
            self._order.append(part)
        return self._regular[id(part)]

    def _refuse_dead_ends(self) -> None:
        """A rule that can only begin with itself would strand a reply midway."""
        empty: set[int] = set()  # the parts that may match nothing
        begun = {id(part) for part in self._order if part.ranges}  # and those that may match more
        count = -1
        while count < (count := len(empty) + len(begun)):
            self._lark.charge(10 * len(self._order))
            for part in self._order:
                inner, in_turn = [id(each) for each in self._within(part)], part.kind == "sequence"
                gaps = [each in empty for each in inner]
                if all(gaps) if in_turn else any(gaps) or (part.kind, part.least) == ("repeat", 0):
                    empty.add(id(part))
                reach = [*gaps, False].index(False) + 1 if in_turn else len(inner)
                if begun.intersection(inner[:reach]):
                    begun.add(id(part))
        for name, part in self._rules.items():
            if id(part) in self._regular and id(part) not in empty and id(part) not in begun:
                raise ValueError(f"no text can start the rule {name!r}")

    def text(self) -> str:
        self._refuse_dead_ends()
        lark, kind = self._lark, "TERMINAL" if self._regular[id(self._start)] else "rule"
        names = {
            id(part): lark.terminal(_body(part, []))
            if part.kind == "characters"
            else lark.reserve(kind)
            for part in self._order
        }
        for part in self._order:
            if part.kind != "characters":
                inner = [names[id(each)] for each in self._within(part)]
                lark.define(names[id(part)], _body(part, inner))
        return _OPTIONS + lark.lark(names[id(self._start)])


def lark_of(
    text: str, token_of: Callable[[str], int | None], rows: int, spaced: bool
) -> tuple[str, Ranges]:
    """Returns the grammar in Lark, and the token ids that it names. A fault raises `ValueError`.

    `token_of` gives a text's id if it is one token of `rows`. With `spaced`, a space may lead.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it has over {MAX_LENGTH:,} characters")
    reader = _Reader(text, token_of, rows)
    space = Part("repeat", (Part("characters", ranges=((32, 32),)),), most=1)
    start = _sequence([*[space] * spaced, Part("rule", name="root")])
    return _Writer(reader.rules(), start).text(), tuple(reader.named)

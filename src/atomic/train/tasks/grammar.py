r"""Expands the rules in `wordings/*.txt`, which share one namespace.

    [rule]          each line below is one alternative
    [rule] split    of every 12 lines the 6th is for validation and the 12th for the test
    [rule] train    more lines for a rule of another file, used in training alone
    3* text         three times as likely
    <rule>          another rule
    (x|y|)          one of these
    [x; y; z]       all of these, in random order
    {slot}          left for the caller to fill
    \(              a literal

Add lines to a split rule at its end only: one put earlier would move test lines into training.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib import resources
from itertools import accumulate
from random import Random
from typing import Literal, NamedTuple, get_args

Split = Literal["train", "validation", "test"]

_HELD_OUT: dict[int, Split] = {5: "validation", 11: "test"}  # by a line's index, modulo 12
_HEADER = re.compile(r"\[(\w+)\](?: (split|train))?")
_LEXEME = re.compile(r"\\.|<\w+>|[()|\[\];]|[^\\<()|\[\];]+|.")


class _Reference(NamedTuple):
    rule: str


class _Group(NamedTuple):
    shuffled: bool  # all the parts, as opposed to one
    parts: list["_Phrase"]


_Phrase = list[str | _Reference | _Group]


def _parse(lexemes: Iterator[str], closing: str = "") -> list[_Phrase]:
    separator = {")": "|", "]": ";"}.get(closing)
    parts: list[_Phrase] = [[]]
    for lexeme in lexemes:
        if lexeme == closing:
            return parts
        if lexeme == separator:
            parts.append([])
        elif lexeme in "([":
            parts[-1].append(_Group(lexeme == "[", _parse(lexemes, ")" if lexeme == "(" else "]")))
        elif lexeme in ")]|":
            raise ValueError(f"a stray {lexeme}")
        elif lexeme[0] == "<" and len(lexeme) > 1:
            parts[-1].append(_Reference(lexeme[1:-1]))
        else:
            parts[-1].append(lexeme.removeprefix("\\"))
    if closing:
        raise ValueError(f"a missing {closing}")
    return parts


def _lines(split: Split) -> Iterator[tuple[str, float, str]]:
    """Each line that `split` may use, with its rule and its weight."""
    files = (resources.files("atomic.train") / "wordings").iterdir()
    for file in sorted(files, key=lambda file: file.name):
        rule, use, index = "", None, 0
        for line in map(str.strip, file.read_text("utf-8").splitlines()):
            if header := _HEADER.fullmatch(line):
                rule, use, index = header[1], header[2], 0
            elif line and not line.startswith("#"):
                owner = _HELD_OUT.get(index % 12, "train") if use == "split" else use
                if owner in (None, split):
                    weight = re.match(r"(?:([\d.]+)\* )?", line)
                    assert weight
                    yield rule, float(weight[1] or 1), line[weight.end() :]
                index += 1


def lines_of(rule: str) -> list[str]:
    """Those of every split."""
    return [line for split in get_args(Split) for its, _, line in _lines(split) if its == rule]


@cache
def _phrase(line: str) -> _Phrase:
    try:
        (phrase,) = _parse(iter(_LEXEME.findall(line)))
    except ValueError as error:
        raise ValueError(f"{error} in: {line}") from None
    return phrase


class Grammar:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.rules: dict[str, list[_Phrase]] = {}
        weights: dict[str, list[float]] = {}
        for rule, weight, line in _lines(split):
            self.rules.setdefault(rule, []).append(_phrase(line))
            weights.setdefault(rule, []).append(weight)
        self._bounds = {rule: list(accumulate(each)) for rule, each in weights.items()}

    def _text(self, phrase: _Phrase, random: Random) -> str:
        text = ""
        for part in phrase:
            if isinstance(part, str):
                text += part
            elif isinstance(part, _Reference):
                text += self.expand(part.rule, random)
            elif part.shuffled:
                order = random.sample(part.parts, len(part.parts))
                text += " ".join(self._text(each, random).strip() for each in order)
            else:
                text += self._text(random.choice(part.parts), random)
        return text

    def expand(self, rule: str, random: Random) -> str:
        (phrase,) = random.choices(self.rules[rule], cum_weights=self._bounds[rule])
        return self._text(phrase, random)

    def expand_line(self, line: str, random: Random) -> str:
        return self._text(_phrase(line), random)


grammar_for = cache(Grammar)

"""Writes grammars in llguidance's Lark, and compiles them."""

import json
from collections.abc import Iterable
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

ANY = "/(?s:.*)/"

_BUDGET = 8_000_000  # characters of one grammar, with other work counted in the same unit


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def lacking(text: str) -> str:
    return f"~({ANY} {literal(text)} {ANY})"


def matcher_of(lark: str, tokenizer: LLTokenizer | None = None) -> LLMatcher:
    """Compiles a grammar, by default over single bytes."""
    limits = LLParserLimits(  # the defaults end a reply midway through a wide object
        max_items_in_row=100_000,
        step_max_items=5_000_000,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=20_000_000,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer or _bytes(), lark, log_level=0, limits=limits)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def accepts(lark: str, text: str) -> bool:
    matcher, data = matcher_of(lark), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@lru_cache(256)
def is_possible(body: str) -> bool:
    """Returns whether any text fits a terminal. One that none fits would strand a reply."""
    matcher = matcher_of(f"start: {body}" if body.startswith("%json") else f"start: T\nT: {body}")
    possible = any(matcher.compute_bitmask())
    if matcher.is_error() and not any(w in matcher.get_error() for w in ("Unsatisf", "NoExten")):
        raise ValueError("a pattern or a multipleOf is beyond what a grammar can follow")
    return possible and not matcher.is_error()


class Rules:
    """A grammar in the making."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._spent = 0

    def charge(self, cost: int) -> None:
        self._spent += cost
        if self._spent > _BUDGET:
            raise ValueError("the grammar would be too large")

    def reserve(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self.charge(len(body))
        self._lines.append(f"{head}: {body}")

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Returns the name of a rule, which is defined only once."""
        if (key := (kind + options, body)) not in self._names:
            self._names[key] = self.reserve(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        """Returns the name of a lexeme. The lexer takes the longest, and never backs up."""
        return self.add(body, "TERMINAL")

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

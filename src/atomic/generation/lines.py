"""Ends a code completion with its block, or when the editor has waited long enough."""

import math
import time
from collections.abc import Container, Sequence
from typing import NamedTuple

from atomic.generation.events import Event
from atomic.generation.stream import TextStream
from atomic.text import Tokenizer


class LineLimits(NamedTuple):
    indent: int = 0  # the reply ends before a later line with fewer leading spaces and tabs
    seconds: float = math.inf  # from the first text; the next line end after them is the last


class LineStream(TextStream):
    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], spoken: Container[int], limits: LineLimits
    ) -> None:
        super().__init__(tokenizer, stops, spoken)
        self._limits, self._deadline = limits, 0.0
        self._blanks: int | None = None  # so far, on a later line that has nothing else yet
        self._cut = False

    @property
    def stopped(self) -> bool:
        return self._cut or super().stopped

    def _kept(self, text: str) -> str:
        self._deadline = self._deadline or time.monotonic() + self._limits.seconds
        for index, character in enumerate(text):
            if character == "\n":
                self._blanks, self._cut = 0, time.monotonic() > self._deadline
                if self._cut:
                    return text[: index + 1]
            elif self._blanks is not None and character in " \t":
                self._blanks += 1
            elif self._blanks is not None and character != "\r":
                self._cut, self._blanks = self._blanks < self._limits.indent, None
                if self._cut:
                    return text[:index]
        return text

    def events_of(self, text: str, last: bool) -> list[Event]:
        return super().events_of("" if self._cut else self._kept(text), last)

"""Cuts text into words, and remembers the ids of each."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

_CACHED_WORDS, _CACHED_LENGTH = 1 << 15, 32
_BLOCK = 1 << 12  # characters that are split at once

# Cutting a word into tokens takes 300 bytes a character, so a longer one goes through a sliding
# window. A cut sways only the tokens near it (in BPE, along a chain of overlapping pairs whose
# ranks keep falling), and those that end in the overlap are found again in the next window.
_WINDOW, _OVERLAP = 1 << 14, 1 << 11


class WordCache:
    """Threads may share one: a race can only make it forget."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, ...]] = {}

    def encode(self, words: Iterable[str], encode: Callable[[str], Iterable[int]]) -> Iterator[int]:
        """Yields the ids of each word, and encodes a short word only once."""
        return chain.from_iterable(self._each(words, encode))

    def _each(
        self, words: Iterable[str], encode: Callable[[str], Iterable[int]]
    ) -> Iterator[Iterable[int]]:
        known = self._known
        for word in words:
            if (ids := known.get(word)) is None:
                if len(word) > _CACHED_LENGTH:
                    yield encode(word)
                    continue
                if len(known) >= _CACHED_WORDS:
                    known.clear()
                ids = known[word] = tuple(encode(word))
            yield ids


class Translation(dict[int, str]):
    """A table for `str.translate` that is filled as characters are met."""

    def __init__(self, replace: Callable[[str], str]) -> None:
        self._replace = replace

    def __missing__(self, code: int) -> str:
        if len(self) >= _CACHED_WORDS:
            self.clear()
        self[code] = text = self._replace(chr(code))
        return text


def _blocks(text: str) -> Iterator[list[str]]:
    start = 0
    while (end := text.find(" ", start + _BLOCK)) >= 0:
        yield text[start:end].split(" ")
        start = end + 1
    yield text[start:].split(" ")


def between_spaces(text: str) -> Iterable[str]:
    """`text.split(" ")`, which a long text gives lazily."""
    return text.split(" ") if len(text) <= _BLOCK else chain.from_iterable(_blocks(text))


def windowed(word: str, cut: Callable[[str], list[str]]) -> Iterator[str]:
    """Yields the parts that `cut` makes of a word, in bounded memory."""
    start, window, parts = 0, "", []
    while len(word) - start > _WINDOW:
        if not (window and word.startswith(window, start)):  # in a run of spaces, it repeats
            parts = cut(window := word[start : start + _WINDOW])
        settled = start + _WINDOW - _OVERLAP
        for part in parts:
            yield part
            if (start := start + len(part)) >= settled:
                break
    yield from cut(word[start:])

"""Byte-level BPE, as in GPT-2.

Written out here because building the `tokenizers` library's model from a vocabulary would take
a quarter of the time to the first token.
"""

from collections.abc import Iterator
from functools import lru_cache
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple

import regex

from atomic._gguf import GGUF
from atomic._text.vocabulary import Vocabulary

# Each matches any text from end to end.
_GPT_2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGITS_PATTERN = r"\p{N}|\P{N}+"
_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Splitting(NamedTuple):
    """How text is cut up before merging."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False  # cut out first
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says


# By the value of `tokenizer.ggml.pre`.
SPLITTINGS = {
    "gpt-2": Splitting(),
    "smollm": Splitting(single_digits=True),
    "llama-bpe": Splitting(_LLAMA_3_PATTERN, whole_words=True, adds_bos=True),
}

# A token spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}
_AS_SPELLED = {byte: spelled for spelled, byte in _AS_LATIN_1.items()}

_REMEMBERED_WORDS = 1 << 15  # within one text


class BytePairs:
    def __init__(self, file: GGUF, rows: int) -> None:
        name = file.get("tokenizer.ggml.pre", str, "default")
        if name not in SPLITTINGS:
            raise file.error(
                f"pre-tokenizer {name!r} is not supported; "
                f"use a model with one of these: {', '.join(SPLITTINGS)}"
            )
        self._file = file
        self._splitting = SPLITTINGS[name]
        self.vocabulary = Vocabulary(file, rows, self._splitting.adds_bos)
        tokens, merges = self.vocabulary.tokens, file.get("tokenizer.ggml.merges", list, [])
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))  # by "left right"
        self._patterns = [_DIGITS_PATTERN] if self._splitting.single_digits else []
        self._patterns.append(self._splitting.pattern or _GPT_2_PATTERN)

    def _merged(self, word: str) -> list[int]:
        """Joins the best-ranked pair, the leftmost among equals, until no pair has a rank."""
        ids, ranks = self._ids, self._ranks
        word = word.encode().decode("latin-1").translate(_AS_SPELLED)
        if self._splitting.whole_words and word in ids:
            return [ids[word]]
        # A joined pair lives at its left index, and leaves "" at its right one.
        # As in `tokenizers`, a byte that has no token is dropped.
        parts = [character for character in word if character in ids] + [""]
        before = list(range(-1, len(parts)))
        queue: list[tuple[int, int, int, str]] = []

        def offer(left: int, right: int) -> None:
            pair = f"{parts[left]} {parts[right]}"
            if pair in ranks and parts[left] and parts[right]:
                heappush(queue, (ranks[pair], left, right, pair))

        for left in range(len(parts) - 2):
            offer(left, left + 1)
        while queue:
            _, left, right, pair = heappop(queue)
            if pair == f"{parts[left]} {parts[right]}":
                parts[left], parts[right] = parts[left] + parts[right], ""
                after = left + len(parts[left])
                before[after] = left
                offer(before[left], left)
                offer(left, after)
        try:
            return [ids[part] for part in parts if part]
        except KeyError:
            raise self._file.damaged("its BPE merges do not fit its vocabulary") from None

    def encode(self, text: str) -> Iterator[int]:
        words: Iterator[str] = iter([text])
        for pattern in self._patterns:
            matches = chain.from_iterable(map(regex.compile(pattern).finditer, words))
            words = (match[0] for match in matches)
        return chain.from_iterable(map(lru_cache(_REMEMBERED_WORDS)(self._merged), words))

    def bytes_of(self, token: str) -> bytes:
        try:
            return token.translate(_AS_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()

"""Byte-level BPE, as in GPT-2.

Written out here because building the `tokenizers` library's model from a vocabulary would take
a quarter of the time to the first token.
"""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import regex

from atomic.store.gguf import GGUF
from atomic.text.merging import REMEMBERED_WORDS, merged
from atomic.text.vocabulary import Vocabulary

# Each matches any text from end to end.
_GPT_2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGITS_PATTERN = r"\p{N}|\P{N}+"
_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_2_PATTERN = _LLAMA_3_PATTERN.replace("{1,3}", "")
_QWEN_3_5_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT_4O_PATTERN = (
    _TEKKEN_PATTERN.replace(f"{_LOWER}+|", f"{_LOWER}+{_CONTRACTION}|")
    .replace(f"{_LOWER}*|", f"{_LOWER}*{_CONTRACTION}|")
    .replace(r"|\p{N}|", r"|\p{N}{1,3}|")
)


class Splitting(NamedTuple):
    """How text is cut up before merging."""

    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False  # cut out first
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # accents are composed first, unless the file says


# By the value of `tokenizer.ggml.pre`.
SPLITTINGS = {
    "gpt-2": Splitting(),
    "smollm": Splitting(single_digits=True),
    "llama-bpe": Splitting(_LLAMA_3_PATTERN, whole_words=True, adds_bos=True),
    "dbrx": Splitting(_LLAMA_3_PATTERN),
    "gpt-4o": Splitting(_GPT_4O_PATTERN),
    "olmo": Splitting(nfc=True),
    "qwen2": Splitting(_QWEN_2_PATTERN, nfc=True),
    "qwen35": Splitting(_QWEN_3_5_PATTERN, nfc=True),
    "tekken": Splitting(_TEKKEN_PATTERN, whole_words=True, adds_bos=True),
}
_ALIASES = {
    "gpt-2": "phi-2 jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert "
    "exaone4 jais trillion granite-docling",
    "smollm": "refact starcoder command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "lfm2 llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano",
    "dbrx": "smaug-bpe",
    "olmo": "mpt",
    "qwen2": "deepseek-r1-qwen",
    "tekken": "pixtral",
}
_KNOWN = SPLITTINGS | {
    alias: SPLITTINGS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()
}

NFC_KEY = "tokenizer.ggml.normalizer.nfc"

# A token spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}
_AS_SPELLED = {byte: spelled for spelled, byte in _AS_LATIN_1.items()}


class BytePairs:
    def __init__(self, file: GGUF, rows: int) -> None:
        name = file.get("tokenizer.ggml.pre", str, "default")
        if name not in _KNOWN:
            raise file.error(
                f"pre-tokenizer {name!r} is not supported; "
                f"use a model with one of these: {', '.join(SPLITTINGS)}"
            )
        self._file = file
        self._splitting = _KNOWN[name]
        self._nfc = file.get(NFC_KEY, bool, self._splitting.nfc)
        self.vocabulary = Vocabulary(file, rows, self._splitting.adds_bos)
        tokens, merges = self.vocabulary.tokens, file.get("tokenizer.ggml.merges", list, [])
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))  # by "left right"
        self._patterns = [_DIGITS_PATTERN] if self._splitting.single_digits else []
        self._patterns.append(self._splitting.pattern or _GPT_2_PATTERN)

    def _merged(self, word: str) -> list[int]:
        ids = self._ids
        word = word.encode().decode("latin-1").translate(_AS_SPELLED)
        if self._splitting.whole_words and word in ids:
            return [ids[word]]
        # As in `tokenizers`, a byte that has no token is dropped.
        parts = merged([character for character in word if character in ids], self._ranks, " ")
        try:
            return [ids[part] for part in parts]
        except KeyError:
            raise self._file.damaged("its BPE merges do not fit its vocabulary") from None

    def encode(self, text: str) -> Iterator[int]:
        words: Iterator[str] = iter([unicodedata.normalize("NFC", text) if self._nfc else text])
        for pattern in self._patterns:
            matches = chain.from_iterable(map(regex.compile(pattern).finditer, words))
            words = (match[0] for match in matches)
        return chain.from_iterable(map(lru_cache(REMEMBERED_WORDS)(self._merged), words))

    def bytes_of(self, token: str) -> bytes:
        try:
            return token.translate(_AS_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()

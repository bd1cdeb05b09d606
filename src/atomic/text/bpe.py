"""Byte-level BPE, as in GPT-2.

The `tokenizers` library encodes no faster, and takes over twice as long to load a vocabulary.
"""

import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import regex

from atomic.store.gguf import GGUF
from atomic.text.merging import merged
from atomic.text.vocabulary import Vocabulary
from atomic.text.words import WordCache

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

    @property
    def patterns(self) -> list[str]:
        """Each cuts up the pieces of the one before."""
        return [_DIGITS_PATTERN] * self.single_digits + [self.pattern or _GPT_2_PATTERN]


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
    "roberta-bpe exaone4 jais trillion granite-docling",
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


def _composed(text: str) -> str:
    """Returns the NFC form. Python takes quadratic time over a run of marks, so runs are cut."""
    runs = [text] if text.isascii() else regex.split(r"(\p{M}{256})", text)
    return "".join(unicodedata.normalize("NFC", run) for run in runs)


def splitting_of(file: GGUF) -> Splitting:
    if (name := file.get("tokenizer.ggml.pre", str, "default")) not in _KNOWN:
        raise file.error(
            f"pre-tokenizer {name!r} is not supported; "
            f"use a model with one of these: {', '.join(SPLITTINGS)}"
        )
    return _KNOWN[name]


class BytePairs:
    def __init__(self, file: GGUF, rows: int) -> None:
        self._file, self._cache = file, WordCache()
        self._splitting = splitting_of(file)
        self._nfc = file.get(NFC_KEY, bool, self._splitting.nfc)
        self.vocabulary = Vocabulary(file, rows, self._splitting.adds_bos)
        tokens, merges = self.vocabulary.tokens, file.get("tokenizer.ggml.merges", list, [])
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))  # by "left right"
        # As in `tokenizers`, a byte that has no token is dropped.
        spellings = (_AS_SPELLED.get(byte, byte) for byte in range(256))
        self._spelling = [code if chr(code) in self._ids else None for code in spellings]

    def _encode_word(self, word: str) -> Iterator[int]:
        data = word.encode().decode("latin-1")
        if self._splitting.whole_words and (whole := data.translate(_AS_SPELLED)) in self._ids:
            yield self._ids[whole]
            return
        for part in merged(data.translate(self._spelling), self._ranks, " "):
            if part not in self._ids:
                raise self._file.damaged("its BPE merges do not fit its vocabulary")
            yield self._ids[part]

    def encode(self, text: str) -> Iterator[int]:
        words: Iterator[str] = iter([_composed(text) if self._nfc else text])
        for pattern in self._splitting.patterns:
            # By default, `regex` gives up the GIL for every word.
            find = partial(regex.compile(pattern).finditer, concurrent=False)
            words = map(itemgetter(0), chain.from_iterable(map(find, words)))
        return self._cache.encode(words, self._encode_word)

    @staticmethod
    def bytes_of(token: str) -> bytes:
        try:
            return token.translate(_AS_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()

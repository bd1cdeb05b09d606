"""Byte-level BPE, as in GPT-2.

The `tokenizers` library encodes no faster, and takes over twice as long to load a vocabulary.
"""

import unicodedata
from collections.abc import Iterator

import regex

from atomic.platform.locks import cached
from atomic.store.gguf import GGUF
from atomic.text.merging import merged
from atomic.text.splitting import compiled, splitting_of, words_of
from atomic.text.vocabulary import Vocabulary
from atomic.text.words import WordCache

NFC_KEY = "tokenizer.ggml.normalizer.nfc"
WHOLE_WORDS_KEY = "tokenizer.ggml.ignore_merges"  # llama.cpp has no key for this

# A token spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}
_AS_SPELLED = {byte: spelled for spelled, byte in _AS_LATIN_1.items()}


def _composed(text: str) -> str:
    """Returns the NFC form. Python takes quadratic time over a run of marks, so runs are cut."""
    runs = [text] if text.isascii() else regex.split(r"(\p{M}{256})", text)
    return "".join(unicodedata.normalize("NFC", run) for run in runs)


class BytePairs:
    def __init__(self, file: GGUF, rows: int) -> None:
        self._file, self._cache = file, WordCache()
        tokens = file.get("tokenizer.ggml.tokens", list)
        merges = file.get("tokenizer.ggml.merges", list, [])
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._splitting = splitting = splitting_of(file, self._ids)
        self._nfc = file.get(NFC_KEY, bool, splitting.nfc)
        self._whole_words = file.get(WHOLE_WORDS_KEY, bool, splitting.whole_words)
        self.vocabulary = Vocabulary(file, rows, splitting.adds_bos)
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))  # by "left right"
        # As in `tokenizers`, a byte that has no token is dropped.
        spellings = (_AS_SPELLED.get(byte, byte) for byte in range(256))
        self._dropped = dict.fromkeys(code for code in spellings if chr(code) not in self._ids)

    @cached
    def _patterns(self) -> "list[regex.Pattern[str]]":
        return compiled(self._splitting.patterns)

    @cached
    def _late_patterns(self) -> "list[regex.Pattern[str]]":
        return compiled(self._splitting.late_patterns)

    def _encode_word(self, word: str) -> Iterator[int]:
        spelled = word.encode().decode("latin-1").translate(_AS_SPELLED)
        for piece in words_of(spelled, self._late_patterns):
            if self._whole_words and piece in self._ids:
                yield self._ids[piece]
                continue
            for part in merged(piece.translate(self._dropped), self._ranks, " "):
                if part not in self._ids:
                    raise self._file.damaged("its BPE merges do not fit its vocabulary")
                yield self._ids[part]

    def encode(self, text: str) -> Iterator[int]:
        words = words_of(_composed(text) if self._nfc else text, self._patterns)
        return self._cache.encode(words, self._encode_word)

    @staticmethod
    def bytes_of(token: str) -> bytes:
        try:
            return token.translate(_AS_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()

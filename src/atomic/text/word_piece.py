"""BERT's WordPiece: each word is cut into the longest tokens, from its start."""

import string
import unicodedata
from collections.abc import Iterator
from functools import partial

from atomic.store.gguf import GGUF
from atomic.text.sentence_piece import SPACE
from atomic.text.vocabulary import Kind, Vocabulary
from atomic.text.words import Translation, WordCache, between_spaces

LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
LONGEST_WORD = 100  # characters; a longer one is unknown

_IDEOGRAPHS = (  # the blocks that `tokenizers` takes for Chinese
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF)),
    *((0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)


def _normalized(character: str, lowercase: bool, strip_accents: bool) -> str:
    """What stands for a character, with spaces around it if it is a word by itself."""
    category = unicodedata.category(character)
    if character in "\t\n\r" or category[0] == "Z":
        return " "
    if character == "\ufffd" or category in ("Cc", "Cf", "Co"):
        return ""
    text = character
    if strip_accents:
        parts = unicodedata.normalize("NFD", text)
        text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
    if any(first <= ord(character) <= last for first, last in _IDEOGRAPHS):
        return f" {text} "
    return "".join(
        f" {part} " if part in string.punctuation or unicodedata.category(part)[0] == "P" else part
        for part in (text.lower() if lowercase else text)
    )


class WordPiece:
    """A file marks the tokens that start a word with `SPACE`, and has no ## on the others."""

    def __init__(self, file: GGUF, rows: int) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=True)
        opening, _, closing, _ = vocabulary.frame
        if vocabulary.unknown is None or not opening or not closing:
            raise file.damaged("its WordPiece tokenizer lacks [UNK], [CLS] or [SEP]")
        self._unknown = vocabulary.unknown
        self._ids = vocabulary.spelled(Kind.NORMAL)
        # Older files do not say, but only a cased vocabulary has capitals.
        lowercase = file.get(LOWERCASE_KEY, bool, f"{SPACE}A" not in self._ids)
        strip_accents = file.get(STRIP_ACCENTS_KEY, bool, lowercase)
        self._normal = Translation(
            partial(_normalized, lowercase=lowercase, strip_accents=strip_accents)
        )
        self._cache = WordCache()

    def _encode_word(self, word: str) -> list[int]:
        if len(word) > LONGEST_WORD:
            return [self._unknown]
        ids, known, rest = [], self._ids, SPACE + word
        while rest:
            end = len(rest)
            while rest[:end] not in known:
                if not (end := end - 1):
                    return [self._unknown]
            ids.append(known[rest[:end]])
            rest = rest[end:]
        return ids

    def _encode_run(self, run: str) -> Iterator[int]:
        for word in filter(None, between_spaces(run.translate(self._normal))):
            yield from self._encode_word(word)

    def encode(self, text: str) -> Iterator[int]:
        return self._cache.encode(between_spaces(text.replace("\n", " ")), self._encode_run)

    @staticmethod
    def bytes_of(token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

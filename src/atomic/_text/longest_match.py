"""ATOMIC's tokenizer: the longest entry that fits.

Upstream's matches characters, and has none past U+00FF. The byte-level one matches UTF-8 bytes,
each spelt as the character of that number, and so takes any text. On ASCII the two are the same.
"""

from collections.abc import Iterator

from atomic._gguf import GGUF
from atomic._text.vocabulary import Kind, Vocabulary

LONGEST = 16  # characters


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1")


class Matcher:
    def __init__(self, ids: dict[str, int], unknown: int, byte_level: bool) -> None:
        self._ids, self._unknown, self._byte_level = ids, unknown, byte_level
        self._starts = {
            text[:end] for text in ids if len(text) <= LONGEST for end in range(len(text) + 1)
        }

    def encode(self, text: str) -> Iterator[int]:
        text = as_bytes(text) if self._byte_level else text
        ids, starts, start = self._ids, self._starts, 0
        while start < len(text):
            end = start + 1
            while end < len(text) and text[start : end + 1] in starts:
                end += 1
            while end > start + 1 and text[start:end] not in ids:
                end -= 1
            yield ids.get(text[start:end], self._unknown)
            start = end


class LongestMatch(Matcher):
    def __init__(self, file: GGUF, rows: int, byte_level: bool = False) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=False)
        if vocabulary.unknown is None:
            raise file.damaged("its tokenizer has no <unk> token")
        ids = {
            text: token
            for token, text in enumerate(vocabulary.tokens)
            if vocabulary.kinds[token] == Kind.NORMAL
        }
        if byte_level and max("".join(ids), default="") > "\xff":
            raise file.damaged("its byte-level tokenizer has a token that is not bytes")
        super().__init__(ids, vocabulary.unknown, byte_level)

    def bytes_of(self, token: str) -> bytes:
        return token.encode("latin-1" if self._byte_level else "utf-8")

"""ATOMIC's tokenizer: the longest entry that fits, character by character."""

from collections.abc import Iterator

from atomic._gguf import GGUF
from atomic._text.vocabulary import Kind, Vocabulary

_LONGEST = 16  # characters


class LongestMatch:
    def __init__(self, file: GGUF, rows: int) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=False)
        if vocabulary.unknown is None:
            raise file.damaged("its tokenizer has no <unk> token")
        self._unknown = vocabulary.unknown
        self._ids = {
            text: token
            for token, text in enumerate(vocabulary.tokens)
            if vocabulary.kinds[token] == Kind.NORMAL
        }

    def encode(self, text: str) -> Iterator[int]:
        start = 0
        while start < len(text):
            end = min(start + _LONGEST, len(text))
            while end > start + 1 and text[start:end] not in self._ids:
                end -= 1
            yield self._ids.get(text[start:end], self._unknown)
            start = end

    def bytes_of(self, token: str) -> bytes:
        return token.encode()

"""The tokenizer that a file describes."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

from atomic import _checks
from atomic._errors import InputError
from atomic._gguf import GGUF
from atomic._text.bpe import BytePairs
from atomic._text.longest_match import LongestMatch
from atomic._text.vocabulary import Kind, Vocabulary


class Method(Protocol):
    """Handles the text between special tokens."""

    vocabulary: Vocabulary

    def encode(self, text: str) -> Iterator[int]: ...
    def bytes_of(self, token: str) -> bytes: ...


# By the value of `tokenizer.ggml.model`.
_METHODS: dict[str, Callable[[GGUF, int], Method]] = {
    "gpt2": BytePairs,
    "atomic": LongestMatch,
    "atomic-bytes": partial(LongestMatch, byte_level=True),
}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as group 1."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise InputError(
            f"{what} is not valid Unicode at character {surrogate.start() + 1}; pass it as UTF-8"
        )
    return text


class Tokenizer:
    """`Model.tokenizer`."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._vocabulary = method.vocabulary
        self._whole = self._vocabulary.user_defined | self._vocabulary.control
        self._plain_pattern = any_of(self._vocabulary.user_defined)
        self._special_pattern = any_of(self._whole)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of `text`, with no BOS. With `special`, `<|im_end|>` reads as one token."""
        return list(self._stream(text, special))

    def _stream(self, text: str, special: bool = False) -> Iterator[int]:
        pattern = self._special_pattern if special else self._plain_pattern
        for index, part in enumerate(pattern.split(checked_text(text, "the text"))):
            yield from [self._whole[part]] if index % 2 else self._method.encode(part)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        tokens = _checks.token_ids(ids, self._vocabulary.rows)
        return b"".join(map(self._bytes_of, tokens)).decode("utf-8", "replace")

    def _bytes_of(self, token: int) -> bytes:
        kind = self._vocabulary.kinds[token]
        if kind == Kind.UNUSED:
            return b""
        text = self._vocabulary.tokens[token]
        return self._method.bytes_of(text) if kind == Kind.NORMAL else text.encode()


def tokenizer_of(file: GGUF, rows: int) -> Tokenizer | None:
    name = file.get("tokenizer.ggml.model", str, "none")
    if name in ("none", "no_vocab"):
        return None
    if name not in _METHODS:
        spelled = "'llama' (SentencePiece)" if name == "llama" else repr(name)
        raise file.error(
            f"tokenizer {spelled} is not supported; use a model with byte-level BPE or ATOMIC's"
        )
    return Tokenizer(_METHODS[name](file, rows))

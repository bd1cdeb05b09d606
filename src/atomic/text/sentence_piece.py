"""SentencePiece's BPE: characters merge by score, and one that has no token falls back to bytes."""

import re
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from atomic.store.gguf import GGUF
from atomic.text.merging import merged
from atomic.text.vocabulary import Kind, Vocabulary
from atomic.text.words import WordCache

SPACE = "▁"
BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}
_LIKE_GEMMA_4 = ("gemma4", "granite-embed-multi-311m", "sarvam-moe")  # though the model is gpt2


class Prefix(NamedTuple):
    """Where a space goes before text, so that a first word is spelled like any other."""

    at_start: bool = False
    after_token: bool = False  # a special one
    doubles: bool = False  # even if the text starts with a space
    marked: bool = False  # by the method, so that it only has to be removed

    def added(self, text: str, first: bool) -> str:
        applies = self.at_start if first else self.after_token
        wanted = applies and not self.marked and (self.doubles or not text.startswith((" ", SPACE)))
        return " " + text if wanted else text


# By the value of `SCHEME_KEY`. Without it, the space is added as SentencePiece itself does.
SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
SCHEMES = {
    "": Prefix(at_start=True, after_token=True, doubles=True),
    "always": Prefix(at_start=True, after_token=True),
    "first": Prefix(at_start=True),
    "never": Prefix(),
}


def prefix_of(file: GGUF) -> Prefix:
    if (scheme := file.get(SCHEME_KEY, str, "")) not in SCHEMES:
        raise file.damaged(f"key {SCHEME_KEY!r} is {scheme!r}")
    adds = file.get("tokenizer.ggml.add_space_prefix", bool, not ranks_by_merges(file))
    return SCHEMES[scheme if adds else "never"]


def scored_tokens(
    file: GGUF, vocabulary: Vocabulary, sign: int
) -> tuple[dict[str, int], dict[str, float]]:
    """The id of each normal token, and its score times `sign`."""
    tokens = vocabulary.tokens
    scores = file.get("tokenizer.ggml.scores", np.ndarray, np.empty(0))
    if len(scores) != len(tokens):
        raise file.damaged(
            f"its SentencePiece tokenizer has {len(scores):,} scores for {len(tokens):,} tokens"
        )
    normal = vocabulary.kinds[: len(tokens)] == Kind.NORMAL.value
    texts = list(compress(tokens, normal.tolist()))
    return (
        dict(zip(texts, np.flatnonzero(normal).tolist(), strict=True)),
        dict(zip(texts, (sign * scores[normal].astype(float)).tolist(), strict=True)),
    )


def ranks_by_merges(file: GGUF) -> bool:
    """Whether the file lists merges, as Gemma 4's does, in place of scores."""
    model, name = (file.single(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    return model == "gemma4" or (model == "gpt2" and name in _LIKE_GEMMA_4)


class SentencePiece:
    def __init__(self, file: GGUF, rows: int) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=True)
        self._gap = " " * ranks_by_merges(file)
        if self._gap:
            merges = file.get("tokenizer.ggml.merges", list)
            self._ids = vocabulary.spelled(Kind.NORMAL)
            self._ranks: dict[str, float] = dict(zip(merges, range(len(merges)), strict=True))
            vocabulary.adds_bos |= file.single("tokenizer.ggml.model") == "gemma4"  # early ones err
        else:
            self._ids, self._ranks = scored_tokens(file, vocabulary, sign=-1)
        self._cache = WordCache()
        fallback = vocabulary.spelled(Kind.BYTE)
        if not fallback.keys() <= BYTES.keys():
            raise file.damaged("one of its byte tokens is not spelled like <0x0A>")
        self._bytes = {BYTES[text]: token for text, token in fallback.items()}

        # Text can be cut before a space, unless some token has one after the same character.
        inner = " ".join(text for text in self._ids if SPACE in text[1:])
        joining = re.escape("".join({SPACE, *re.findall(f"(?s).(?={SPACE})", inner)}))
        self._words = re.compile(f"(?s).(?:[^{SPACE}]++|(?<=[{joining}]){SPACE})*+")

    def _encode_word(self, word: str) -> Iterator[int]:
        for part in merged(word, self._ranks, self._gap):
            if part in self._ids:
                yield self._ids[part]
            elif all(byte in self._bytes for byte in part.encode()):
                yield from (self._bytes[byte] for byte in part.encode())
            elif self.vocabulary.unknown is not None:
                yield self.vocabulary.unknown

    def encode(self, text: str) -> Iterator[int]:
        words = (match[0] for match in self._words.finditer(text.replace(" ", SPACE)))
        return self._cache.encode(words, self._encode_word)

    def bytes_of(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

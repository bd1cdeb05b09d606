"""SentencePiece's Unigram, as in XLM-R: each word is cut into the tokens of highest total score."""

import math
import re
from collections.abc import Iterator

import numpy as np
import regex

from atomic.errors import ModelError
from atomic.store.gguf import GGUF
from atomic.text.sentence_piece import SPACE, scored_tokens
from atomic.text.vocabulary import WHITE_SPACE, Vocabulary
from atomic.text.words import Translation, WordCache, between_spaces, windowed

CHARACTER_MAP_KEY = "tokenizer.ggml.precompiled_charsmap"
SQUEEZE_KEY = "tokenizer.ggml.remove_extra_whitespaces"

_UNKNOWN_PENALTY = 10  # below the lowest score
_LONGEST = 256  # characters of a token, and bytes of a replacement
_CLUSTER = r"([^\p{GCB=Control}\r\n][\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]++)"
_CLUSTER_BYTES = 5  # `tokenizers` looks a longer one up character by character


class _CharacterMap:
    """SentencePiece's compiled normalization rules.

    | u32: bytes of trie | trie: a double array of u32 (Darts) | replacements, each ending in NUL |
    """

    def __init__(self, file: GGUF) -> None:
        data = file.get(CHARACTER_MAP_KEY, np.ndarray, np.empty(0, np.uint8)).tobytes()
        size = int.from_bytes(data[:4], "little")
        self._damage = str(file.damaged("its tokenizer's character map is unreadable"))
        self._replacements = data[4 + size :]
        longest = max(map(len, self._replacements.split(b"\0")))
        if data and (size % 4 or not self._replacements.endswith(b"\0") or longest > _LONGEST):
            raise ModelError(self._damage)
        self._units = np.frombuffer(data[4 : 4 + size], "<u4")

    def _children(self, node: int) -> int:
        unit: int = self._units.item(node)
        return node ^ (unit >> 10 << ((unit & 0x200) >> 6))

    def replacement(self, text: str) -> str | None:
        """That of the shortest start of `text` that has one."""
        node = 0
        try:
            for byte in text.encode() if len(self._units) else b"":
                node = self._children(node) ^ byte
                if not byte or (unit := self._units.item(node)) & 0x800000FF != byte:
                    break
                if unit & 0x100:
                    start = self._units.item(self._children(node)) & 0x7FFFFFFF
                    end = self._replacements.index(0, start)
                    return self._replacements[start:end].decode()
        except (IndexError, ValueError):
            raise ModelError(self._damage) from None
        return None

    def of_character(self, character: str) -> str:
        text = self.replacement(character)
        return re.sub(f"[{WHITE_SPACE}{SPACE}]", " ", character if text is None else text)


class Unigram:
    def __init__(self, file: GGUF, rows: int) -> None:
        self.vocabulary = vocabulary = Vocabulary(file, rows, adds_bos=False)
        self._ids, self._scores = scored_tokens(file, vocabulary, sign=1)
        self._longest = max(map(len, self._ids), default=0)
        if vocabulary.unknown is None or not 0 < self._longest <= _LONGEST:
            raise file.damaged("its Unigram tokenizer has no <unk>, or no tokens of a usual length")
        self._unknown = vocabulary.unknown
        self._unknown_score = min(self._scores.values()) - _UNKNOWN_PENALTY
        self._squeezes = file.get(SQUEEZE_KEY, bool, False)
        if not (self._squeezes or file.get("tokenizer.ggml.add_space_prefix", bool, False)):
            raise file.error(
                "Unigram with no space before the text is not supported; "
                "use a model with a tokenizer like XLM-R's"
            )
        self._map = _CharacterMap(file)
        self._normal = Translation(self._map.of_character)
        self._clusters = regex.compile(_CLUSTER)
        self._cache = WordCache()

    def _normalized(self, text: str) -> Iterator[str]:
        for index, part in enumerate([text] if text.isascii() else self._clusters.splititer(text)):
            short = index % 2 and len(part.encode()) <= _CLUSTER_BYTES
            whole = self._map.replacement(part) if short else None
            yield part.translate(self._normal) if whole is None else whole

    def _cut(self, word: str) -> list[str]:
        """Viterbi's algorithm. Among equal cuts, the one whose last token is longest wins."""
        scores, best, starts = self._scores, [0.0], [0]
        for end in range(1, len(word) + 1):
            top, chosen = -math.inf, end - 1
            for start in range(max(0, end - self._longest), end):
                if (part := word[start:end]) in scores and (
                    total := best[start] + scores[part]
                ) > top:
                    top, chosen = total, start
            if part not in scores and (total := best[-1] + self._unknown_score) > top:
                top, chosen = total, end - 1
            best.append(top)
            starts.append(chosen)
        parts, end = [], len(word)
        while end:
            parts.append(word[starts[end] : end])
            end = starts[end]
        return parts[::-1]

    def _encode_run(self, run: str) -> Iterator[int]:
        for word in between_spaces("".join(self._normalized(" " + run)).removeprefix(" ")):
            last = None
            for part in windowed(SPACE + word, self._cut) if word or not self._squeezes else ():
                token = self._ids.get(part, self._unknown)
                if not token == last == self._unknown:
                    yield token
                last = token

    def encode(self, text: str) -> Iterator[int]:
        return self._cache.encode(between_spaces(text), self._encode_run)

    @staticmethod
    def bytes_of(token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

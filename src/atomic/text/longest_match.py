"""ATOMIC's tokenizer: the longest entry that fits.

UnikAI Lab's original matches characters, and has none past U+00FF. The byte-level one takes any
text. It first spells each UTF-8 byte as the character of that number, and each digit that has more
of its number to its right as U+0100 + 10 * (place - 1) + digit. Arithmetic is learnt much sooner
from digits that carry their place.
"""

import re
from collections.abc import Iterator

from atomic.store.gguf import GGUF
from atomic.text.vocabulary import Kind, Vocabulary

LONGEST = 16  # characters


_PLACES = 8  # digits further left than this share a spelling
PLACED_DIGITS = "".join(map(chr, range(0x100, 0x100 + 10 * (_PLACES - 1))))
_AS_DIGITS = {ord(placed): str(index % 10) for index, placed in enumerate(PLACED_DIGITS)}
_NUMBER = re.compile(r"[0-9]+\.[0-9]+|[0-9]{2,}")
_AS_FURTHEST = str.maketrans("0123456789", PLACED_DIGITS[-10:])
_CHUNK = re.compile(r"(?s).{1,65536}[0-9.]*")  # cuts no number, and bounds what `sub` holds


def _with_places(number: re.Match[str]) -> str:
    place, out = 0, []
    for digit in reversed(number[0][-_PLACES:]):
        if digit != ".":
            digit = PLACED_DIGITS[10 * (place - 1) + int(digit)] if place else digit
            place = min(place + 1, _PLACES - 1)
        out.append(digit)
    return number[0][:-_PLACES].translate(_AS_FURTHEST) + "".join(reversed(out))


def spelled(text: str) -> str:
    chunks = _CHUNK.finditer(text.encode().decode("latin-1"))
    return "".join(_NUMBER.sub(_with_places, chunk[0]) for chunk in chunks)


class Matcher:
    def __init__(self, ids: dict[str, int], unknown: int, byte_level: bool) -> None:
        self._ids, self._unknown, self._byte_level = ids, unknown, byte_level
        self._starts = {
            text[:end] for text in ids if len(text) <= LONGEST for end in range(len(text) + 1)
        }

    def encode(self, text: str) -> Iterator[int]:
        text = spelled(text) if self._byte_level else text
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
        ids = vocabulary.spelled(Kind.NORMAL)
        if byte_level and max("".join(ids), default="") > PLACED_DIGITS[-1]:
            raise file.damaged("its byte-level tokenizer has a token that is not bytes")
        super().__init__(ids, vocabulary.unknown, byte_level)

    def bytes_of(self, token: str) -> bytes:
        return token.translate(_AS_DIGITS).encode("latin-1") if self._byte_level else token.encode()

"""The BPE merge loop, which byte-level BPE and SentencePiece share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from heapq import heappop, heappush

_CACHED_WORDS, _CACHED_LENGTH = 1 << 15, 32  # within one text

# Merging takes 300 bytes a character, so a longer word goes through a sliding window. A cut sways
# the tokens before it only along a chain of overlapping pairs whose ranks keep falling, and those
# that end in the overlap are merged again in the next window.
_WINDOW, _OVERLAP = 1 << 14, 1 << 11


def encode_words(words: Iterable[str], encode: Callable[[str], Iterable[int]]) -> Iterator[int]:
    """Yields the ids of each word, and encodes a short word only once."""
    cached = lru_cache(_CACHED_WORDS)(lambda word: tuple(encode(word)))
    for word in words:
        yield from cached(word) if len(word) <= _CACHED_LENGTH else encode(word)


def merged(word: str, ranks: Mapping[str, float], gap: str) -> Iterator[str]:
    """Joins the pair of lowest rank, the leftmost among equals, until no pair has a rank.

    `ranks` spells a pair as left + `gap` + right.
    """
    start, window, parts = 0, "", []
    while len(word) - start > _WINDOW:
        if not (window and word.startswith(window, start)):  # in a run of spaces, it repeats
            parts = _merged(window := word[start : start + _WINDOW], ranks, gap)
        settled = start + _WINDOW - _OVERLAP
        for part in parts:
            yield part
            if (start := start + len(part)) >= settled:
                break
    yield from _merged(word[start:], ranks, gap)


def _merged(word: str, ranks: Mapping[str, float], gap: str) -> list[str]:
    # A joined pair lives at its left index, and leaves "" at its right one.
    parts = [*word, ""]
    before = list(range(-1, len(parts)))
    queue: list[tuple[float, int, int, str]] = []

    def offer(left: int, right: int) -> None:
        pair = f"{parts[left]}{gap}{parts[right]}"
        if pair in ranks and parts[left] and parts[right]:
            heappush(queue, (ranks[pair], left, right, pair))

    for left in range(len(parts) - 2):
        offer(left, left + 1)
    while queue:
        _, left, right, pair = heappop(queue)
        if parts[left] and parts[right] and pair == f"{parts[left]}{gap}{parts[right]}":
            parts[left], parts[right] = parts[left] + parts[right], ""
            after = left + len(parts[left])
            before[after] = left
            offer(before[left], left)
            offer(left, after)
    return [part for part in parts if part]

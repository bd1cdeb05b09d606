"""The BPE merge loop, which byte-level BPE and SentencePiece share."""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush

from atomic.text.words import windowed


def merged(word: str, ranks: Mapping[str, float], gap: str) -> Iterator[str]:
    """Joins the pair of lowest rank, the leftmost among equals, until no pair has a rank.

    `ranks` spells a pair as left + `gap` + right.
    """
    return windowed(word, lambda window: _merged(window, ranks, gap))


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

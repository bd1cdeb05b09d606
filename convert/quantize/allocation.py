"""Spends a file's bytes where they save most."""

import heapq
from collections.abc import Mapping

from atomic.convert.quantize.formats import BY_NAME
from atomic.store.gguf import TensorType

# The smallest first. Types with units of 256 do all that the others do, in fewer bits.
_WIDE = ("TQ2_0", "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_NARROW = ("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def choices_for(columns: int) -> list[TensorType]:
    return [BY_NAME[name] for name in (_NARROW if columns % 256 else _WIDE)]


def allocate(
    sizes: Mapping[str, list[int]], losses: Mapping[str, list[float]], spare: int
) -> dict[str, int]:
    """An index for each tensor, given `spare` bytes over the first choices.

    The change that saves most for each byte goes first, for as long as any fits.
    """
    chosen = dict.fromkeys(sizes, 0)
    changes: list[tuple[float, str, int, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        for index, (size, loss) in enumerate(zip(sizes[name], losses[name], strict=True)):
            if loss < losses[name][now]:
                worth = (losses[name][now] - loss) / max(size - sizes[name][now], 1e-3)
                heapq.heappush(changes, (-worth, name, now, index))

    for name in sizes:
        offer(name)
    while changes:
        _, name, old, new = heapq.heappop(changes)
        if chosen[name] == old and (more := sizes[name][new] - sizes[name][old]) <= spare:
            chosen[name], spare = new, spare - more
            offer(name)
    return chosen

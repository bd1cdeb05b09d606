"""The tokens that the model weighs at a position. What it passes over often comes soon after."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

CANDIDATES = 160
LOWEST = -24  # logit that counts, below the largest

_LANES = 512
_DECAY, _SHARE = 0.97, 0.36


def candidates(logits: Floats) -> tuple[NDArray[np.int32], Floats]:
    """Returns the likeliest tokens in order, and their logits less the largest, down to LOWEST."""
    floor = (top := logits.max()) + LOWEST
    if whole := len(logits) // _LANES * _LANES:  # a quick bound, which leaves few to sort
        largest = logits[:whole].reshape(-1, _LANES).max(0)
        floor = max(floor, np.partition(largest, -CANDIDATES)[-CANDIDATES])
    found = np.flatnonzero(logits >= floor)
    found = found[np.argsort(-logits[found], kind="stable")[:CANDIDATES]]
    tokens, values = np.zeros(CANDIDATES, np.int32), np.full(CANDIDATES, LOWEST, np.float32)
    tokens[: len(found)], values[: len(found)] = found, logits[found] - top
    return tokens, values


def heights(logits: Floats) -> Floats:
    """Returns how far each of some `candidates` stands above the last, on a gentle scale."""
    above: Floats = np.maximum(logits - logits[..., -1:], 0)
    return np.sqrt(above / np.float32(4))


def remember(lately: Floats, now: Floats) -> None:
    """Adds one position's heights, by token, to a fading sum of them."""
    lately *= _DECAY
    lately += now * _SHARE + 1e-9  # which keeps it from fading into slow, subnormal numbers

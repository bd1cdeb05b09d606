"""How keys and values are kept: in pages of positions, each with a part for many layers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic._kernels.native import BLOCK, PAGE_KINDS, PAGE_TOKENS
from atomic.plan.arena import round_up

KV_TYPES = ("f16", "q8_0")
SINKS = PAGE_TOKENS  # the first tokens, which a window keeps
# The kinds of page. Sliding layers have their own, which are let go as they leave the window.
FAR, SLIDING = range(PAGE_KINDS)


class KVOptions(NamedTuple):
    type: str = "f16"
    window: int | None = None  # how many of the latest tokens are seen, besides the sinks


class KVHeads(NamedTuple):
    """Where one layer's keys and values lie in a page; see `kv_head_t` in kernels.h."""

    page_kind: int
    offset: int
    heads: int
    head_dim: int
    in_bytes: bool
    window: int  # how many of the latest positions are seen; 0 for all
    sinks: int  # and how many of the first

    @property
    def _sizes(self) -> list[int]:
        """Of a head's keys, values and scales."""
        element, padded = 1 if self.in_bytes else 2, round_up(self.head_dim)
        scales = 2 * 4 * padded // BLOCK * self.in_bytes
        return [PAGE_TOKENS * size for size in (element * self.head_dim, element * padded, scales)]

    @property
    def head_bytes(self) -> int:
        return sum(self._sizes)

    def clear_from(self, page: NDArray[np.uint8], slot: int) -> None:
        for head in page[self.offset :][: self.heads * self.head_bytes].reshape(self.heads, -1):
            keys, values, scales = np.split(head, np.cumsum(self._sizes[:2]))
            keys.reshape(self.head_dim, PAGE_TOKENS, -1)[:, slot:] = 0
            values.reshape(PAGE_TOKENS, -1)[slot:] = 0
            scales.reshape(-1, PAGE_TOKENS, 4)[:, slot:] = 0


class KVLayout:
    """The KV heads of all the layers that store any."""

    def __init__(self) -> None:
        self.layers: list[KVHeads] = []
        self.page_bytes = [0] * PAGE_KINDS
        self.sliding_window = 0  # the widest of the layers in sliding pages

    def add(self, kv: KVHeads) -> None:
        self.layers.append(kv)
        self.page_bytes[kv.page_kind] += kv.heads * kv.head_bytes
        if kv.page_kind == SLIDING:
            self.sliding_window = max(self.sliding_window, kv.window)

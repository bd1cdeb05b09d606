"""What one sequence holds: its tokens, its recurrent state and its KV pages."""

from array import array
from typing import Self

import numpy as np
from numpy.typing import NDArray

from atomic import _os
from atomic._kernels.native import PAGE_TOKENS
from atomic.models._plan import Plan

# Rewinding replays from a snapshot of the recurrent state. Few are kept, so memory stays flat.
_SNAPSHOT_INTERVAL = 128
_MOST_SNAPSHOTS = 8
_SNAPSHOT_BYTES = 32 << 20

# Pages are kept for so long after they leave a window; a rewind past them reads all again.
_REWIND_TOKENS = 1024
_FORGOTTEN = np.empty(0, np.uint8)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Sequence:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tokens = array("i")
        self.state = _os.allocate(4 * plan.state_floats).view(np.float32)
        self.pages: list[NDArray[np.uint8]] = []
        self._addresses = np.empty(0, np.uintp)
        self._shared_pages = 0  # so many at the start may belong to a fork too
        self._forgotten = 0  # pages, after the first
        self._snapshots: dict[int, NDArray[np.float32]] = {}  # by position, oldest first

    @property
    def size(self) -> int:
        """In bytes."""
        return self.state.nbytes + (len(self.pages) - self._forgotten) * self.plan.page_bytes

    def _set_pages(self, pages: list[NDArray[np.uint8]]) -> None:
        self.pages, self._addresses = pages, np.array([p.ctypes.data for p in pages], np.uintp)

    def _out_of_sight(self, length: int) -> int:
        """How many pages after the first no token from position `length` on attends to."""
        return max(0, (length - self.plan.window + 1) // PAGE_TOKENS - 1) if self.plan.window else 0

    def needed_pages(self, length: int) -> list[int]:
        every = list(range(pages_for(length))) if self.plan.page_bytes else []
        return every[:1] + every[1 + self._out_of_sight(length) :]

    def _forget(self, count: int) -> None:
        for index in range(self._forgotten, count):
            self.pages[1 + index] = _FORGOTTEN
        self._forgotten = max(self._forgotten, count)

    def hold(self, tokens: "array[int]") -> None:
        """Gives an empty sequence these tokens and blank pages, for a caller to fill."""
        needed, self.tokens = set(self.needed_pages(len(tokens))), tokens
        count = pages_for(len(tokens)) * bool(needed)
        self._set_pages(
            [
                _os.allocate(self.plan.page_bytes) if i in needed else _FORGOTTEN
                for i in range(count)
            ]
        )
        self._forgotten = count - len(needed)

    def make_room(self, count: int) -> NDArray[np.uintp]:
        """Readies the sequence for `count` more tokens; returns the addresses of its pages."""
        length = len(self.tokens)
        if self.state.size and length - max(self._snapshots, default=0) >= _SNAPSHOT_INTERVAL:
            self._take_snapshot()
        self._forget(self._out_of_sight(length - _REWIND_TOKENS))
        first, end = length // PAGE_TOKENS, pages_for(length + count)
        if self.plan.page_bytes and (end > len(self.pages) or first < self._shared_pages):
            fresh = [_os.allocate(self.plan.page_bytes) for _ in range(first, end)]
            if length % PAGE_TOKENS and first < self._shared_pages:
                fresh[0][:] = self.pages[first]
            elif length % PAGE_TOKENS:
                fresh[0] = self.pages[first]
            self._set_pages(self.pages[:first] + fresh)
            self._shared_pages = min(self._shared_pages, first)
        return self._addresses

    def _take_snapshot(self) -> None:
        now = len(self.tokens)
        self._snapshots[now] = self.state.copy()
        if len(self._snapshots) > min(
            _MOST_SNAPSHOTS, max(2, _SNAPSHOT_BYTES // self.state.nbytes)
        ):
            # Drop the one that leaves the smallest gap for its age: gaps widen into the past.
            at = [0, *self._snapshots]
            least = min(
                range(1, len(at) - 1), key=lambda i: (at[i + 1] - at[i - 1]) / (now - at[i])
            )
            del self._snapshots[at[least]]

    def fork(self) -> Self:
        """A copy that shares pages, until one of the two writes, and snapshots."""
        twin = type(self)(self.plan)
        twin.tokens.extend(self.tokens)
        twin.state[:] = self.state
        twin._set_pages(list(self.pages))
        twin._forgotten = self._forgotten
        twin._snapshots = dict(self._snapshots)
        twin._shared_pages = self._shared_pages = len(self.pages)
        return twin

    def rewound(self, count: int) -> Self:
        """A successor that holds at most the first `count` tokens; the rest must be fed again.

        It takes over this sequence's pages, so only one of the two may go on.
        """
        earlier = type(self)(self.plan)
        if self.state.size:
            earlier._snapshots = {at: s for at, s in self._snapshots.items() if at <= count}
            count = max(earlier._snapshots, default=0)
            earlier.state[:] = earlier._snapshots.get(count, 0)
        if count > PAGE_TOKENS and self._forgotten > self._out_of_sight(count):
            return type(self)(self.plan)
        earlier._forgotten = self._forgotten * (count > PAGE_TOKENS)
        earlier.tokens = self.tokens[:count]
        earlier._set_pages(self.pages[: pages_for(count)])
        earlier._shared_pages = min(self._shared_pages, len(earlier.pages))
        return earlier

    def clean_page(self, index: int) -> NDArray[np.uint8]:
        """A page without what rewound tokens left behind the last one."""
        filled = len(self.tokens) - index * PAGE_TOKENS
        if filled >= PAGE_TOKENS:
            return self.pages[index]
        page = self.pages[index].copy()
        for kv in self.plan.kv_heads:
            kv.clear_from(page, filled)
        return page

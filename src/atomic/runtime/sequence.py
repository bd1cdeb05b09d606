"""What one sequence holds: its tokens, its recurrent state and its KV pages."""

from array import array
from typing import Self

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic._kernels.native import PAGE_TOKENS
from atomic.plan import Plan
from atomic.platform.locks import cached

# Rewinding replays from a snapshot of the recurrent state. Few are kept, so memory stays flat.
_SNAPSHOT_INTERVAL = 128
_MOST_SNAPSHOTS = 8
_SNAPSHOT_BYTES = 32 << 20
_MOST_PINS = 3

# Pages are kept for so long after they leave a window; a rewind past them prefills all again.
_REWIND_TOKENS = 1024
_FORGOTTEN = np.empty(0, np.uint8)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Sequence:
    def __init__(self, plan: Plan, long: bool = False) -> None:
        self.plan = plan
        # Whether the KV cache is computed with LongRoPE's long factors. A short text may have them
        # ahead of time; `Engine.run` computes it again where they would show in the logits.
        self.long = long
        self.tokens = array("i")
        size = 4 * plan.state_floats
        self.state = platform.allocate(size, huge=size >= platform.HUGE_PAGE).view(np.float32)
        self.pages: list[NDArray[np.uint8]] = []
        self._addresses = np.empty(0, np.uintp)
        self._shared_pages = 0  # so many at the start may belong to a fork too
        self._forgotten = 0  # pages, after the first
        self._snapshots: dict[int, NDArray[np.float32]] = {}  # by position, oldest first
        self._pins: tuple[int, ...] = ()  # the snapshots that are dropped last
        self._checkpoint: int | None = None  # the tokens from here on are drafts
        self._checkpoint_state = self.state[:0]
        self.most_snapshots = min(
            _MOST_SNAPSHOTS, max(2, _SNAPSHOT_BYTES // (self.state.nbytes or 1))
        )

    @property
    def size(self) -> int:
        """In bytes."""
        return self.state.nbytes + (len(self.pages) - self._forgotten) * self.plan.page_bytes

    @property
    def variant(self) -> str:
        """Names what decides the bits of the KV cache besides the plan and the tokens."""
        return (
            " long ahead of time" if self.long and not self.plan.is_long(len(self.tokens)) else ""
        )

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

    def hold(self, tokens: "array[int]", pins: list[int]) -> None:
        """Gives an empty sequence these tokens, and blank pages and pinned snapshots to fill."""
        self._snapshots = {at: np.empty_like(self.state) for at in pins}
        self._pins = tuple(pins)
        self.most_snapshots = max(self.most_snapshots, len(pins) + 2)
        needed, self.tokens = set(self.needed_pages(len(tokens))), tokens
        self.long = self.plan.is_long(len(tokens))
        count = pages_for(len(tokens)) * bool(needed)
        self._set_pages(
            [
                platform.allocate(self.plan.page_bytes) if i in needed else _FORGOTTEN
                for i in range(count)
            ]
        )
        self._forgotten = count - len(needed)

    def take_cache_of(self, other: Self) -> None:
        """Takes over the KV cache of a sequence with the same tokens, at one stroke for Ctrl-C."""
        names = ("long", "pages", "_addresses", "_shared_pages", "_forgotten")
        vars(self).update({name: getattr(other, name) for name in names})

    def make_room(self, count: int) -> NDArray[np.uintp]:
        """Readies the sequence for `count` more tokens; returns the addresses of its pages."""
        length = len(self.tokens)
        if self.state.size and length - max(self._snapshots, default=0) >= _SNAPSHOT_INTERVAL:
            self._take_snapshot()
        self._forget(self._out_of_sight(length - _REWIND_TOKENS))
        first, end = length // PAGE_TOKENS, pages_for(length + count)
        if self.plan.page_bytes and (end > len(self.pages) or first < self._shared_pages):
            fresh = [platform.allocate(self.plan.page_bytes) for _ in range(first, end)]
            if length % PAGE_TOKENS and first < self._shared_pages:
                fresh[0][:] = self.pages[first]
            elif length % PAGE_TOKENS:
                fresh[0] = self.pages[first]
            self._set_pages(self.pages[:first] + fresh)
            self._shared_pages = min(self._shared_pages, first)
        return self._addresses

    def _take_snapshot(self) -> None:
        now = len(self.tokens)
        if now not in self._snapshots:
            self._snapshots[now] = self.state.copy()
        while len(self._snapshots) > self.most_snapshots:
            # Drop the one that leaves the smallest gap for its age: gaps widen into the past.
            at = [0, *self._snapshots]
            pinned = self._pins[1 - self.most_snapshots :]
            least = min(
                range(1, len(at) - 1),
                key=lambda i: (at[i] in pinned, (at[i + 1] - at[i - 1]) / (now - at[i])),
            )
            del self._snapshots[at[least]]

    def pin(self) -> None:
        """Keeps the state at this token, from which a later prompt is likely to differ."""
        if self.state.size:
            self._pins = tuple(dict.fromkeys([*self._pins, len(self.tokens)]))[-_MOST_PINS:]
            self._take_snapshot()

    def pinned(self) -> dict[int, NDArray[np.float32]]:
        return {at: s for at, s in self._snapshots.items() if at in self._pins}

    def checkpoint(self) -> None:
        """The tokens that follow are draft tokens, until `rollback`."""
        if self._checkpoint_state.size != self.state.size:
            self._checkpoint_state = np.empty_like(self.state)
        self._checkpoint_state[:] = self.state
        self._checkpoint = len(self.tokens)

    def rollback(self, count: int) -> None:
        """Drops the draft tokens past the first `count` tokens. Recurrent state drops them all.

        If Ctrl-C comes in the middle, a second call finishes the work.
        """
        if self._checkpoint is None or count >= len(self.tokens) > self._checkpoint:
            self._checkpoint = None
            return
        count = self._checkpoint if self.state.size else max(count, self._checkpoint)
        self._snapshots = {at: s for at, s in self._snapshots.items() if at <= count}
        del self.tokens[count:]
        self.state, self._checkpoint_state, self._checkpoint = (
            self._checkpoint_state,
            self.state,
            None,
        )

    def reach(self, count: int) -> int:
        """How many of the first `count` tokens a successor can hold with no prefill."""
        if self.state.size and count < len(self.tokens):
            count = max((at for at in self._snapshots if at <= count), default=0)
        return 0 if count > PAGE_TOKENS and self._forgotten > self._out_of_sight(count) else count

    def _successor(self, count: int) -> Self:
        """With all but the state."""
        earlier = type(self)(self.plan, self.long)
        earlier._snapshots = {at: s for at, s in self._snapshots.items() if at <= count}
        earlier.most_snapshots = self.most_snapshots
        earlier._pins = tuple(at for at in self._pins if at <= count)
        earlier._forgotten = self._forgotten * (count > PAGE_TOKENS)
        earlier.tokens = self.tokens[:count]
        earlier._set_pages(self.pages[: pages_for(count)])
        earlier._shared_pages = min(self._shared_pages, len(earlier.pages))
        return earlier

    def rewound(self, count: int) -> Self:
        """A successor that holds `reach(count)` tokens; the rest must be fed again.

        It takes over this sequence's pages, so only one of the two may go on.
        """
        earlier = self._successor(count := self.reach(count))
        if count:
            earlier.state[:] = self._snapshots.get(count, self.state)
        return earlier

    def branch(self, count: int) -> Self:
        """As `rewound`, but both may go on: they share pages until one of them writes."""
        self._shared_pages = len(self.pages)
        return self.rewound(count)

    def fork(self) -> Self:
        return self.branch(len(self.tokens))

    def frozen(self) -> Self:
        """A fork that is only ever branched from, so its state can be its last snapshot."""
        self.pin()
        self._shared_pages = len(self.pages)
        twin = self._successor(len(self.tokens))
        twin.state = self._snapshots.get(len(self.tokens), twin.state)
        return twin

    def supersedes(self, other: "Sequence") -> bool:
        count = len(other.tokens)
        same = self.long == other.long and self.tokens[:count] == other.tokens
        return same and self.reach(count) == count

    def parts(self) -> dict[int, int]:
        """The size of each part, by an identity that the sequences which share it agree on."""
        parts: list[NDArray[np.generic]] = [*self.pages, *self._snapshots.values()]
        return {id(part): part.nbytes for part in parts} | {id(self.tokens): 4 * len(self.tokens)}

    memory = cached(parts)  # for a frozen sequence

    def clean_page(self, index: int) -> NDArray[np.uint8]:
        """A page without what rewound tokens left behind the last one."""
        filled = len(self.tokens) - index * PAGE_TOKENS
        if filled >= PAGE_TOKENS:
            return self.pages[index]
        page = self.pages[index].copy()
        for kv in self.plan.kv_heads:
            kv.clear_from(page, filled)
        return page

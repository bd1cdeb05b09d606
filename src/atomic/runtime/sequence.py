"""What one sequence holds: its tokens, its recurrent state and its KV pages."""

from array import array
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic._kernels.native import PAGE_KINDS, PAGE_TOKENS
from atomic.plan import FAR, SLIDING, Plan
from atomic.platform.locks import cached

# Rewinding replays from a snapshot of the recurrent state. Few are kept, so memory stays flat.
_SNAPSHOT_INTERVAL = 128
_MOST_SNAPSHOTS = 8
_SNAPSHOT_BYTES = 32 << 20
_MOST_PINS = 3

# Pages are kept for so long after they leave a window; a rewind past them prefills all again.
_REWIND_TOKENS = 1024
# Likewise for a layer's own sliding window, which is also kept as it was at each pin and snapshot.
_SLIDING_REWIND_TOKENS = 256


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
        # By their place in `_addresses`, which is [pages][PAGE_KINDS], and 0 for a missing one.
        self.pages: dict[int, NDArray[np.uint8]] = {}
        self._addresses = np.empty(0, np.uintp)
        self._pages_bytes = 0
        self._shared_pages = 0  # so many at the start may belong to a fork too
        self._snapshots: dict[int, NDArray[np.float32]] = {}  # by position, oldest first
        self._pins: tuple[int, ...] = ()  # their snapshots are dropped last, their windows never
        self._checkpoint: int | None = None  # the tokens from here on are drafts
        self._checkpoint_state = self.state[:0]
        self.most_snapshots = min(
            _MOST_SNAPSHOTS, max(2, _SNAPSHOT_BYTES // (self.state.nbytes or 1))
        )

    @property
    def size(self) -> int:
        """In bytes."""
        return self.state.nbytes + self._pages_bytes

    @property
    def variant(self) -> str:
        """Names what decides the bits of the KV cache besides the plan and the tokens."""
        return (
            " long ahead of time" if self.long and not self.plan.is_long(len(self.tokens)) else ""
        )

    def _set_pages(self, pages: dict[int, NDArray[np.uint8]], count: int) -> None:
        """Takes those of these pages that lie within the first `count`."""
        addresses = np.zeros(PAGE_KINDS * count, np.uintp)
        pages = {place: page for place, page in pages.items() if place < len(addresses)}
        addresses[list(pages)] = [page.ctypes.data for page in pages.values()]
        size = sum(page.nbytes for page in pages.values())
        self.pages, self._addresses, self._pages_bytes = pages, addresses, size

    def page_bytes(self, place: int) -> int:
        return self.plan.kv_layout.page_bytes[place % PAGE_KINDS]

    def _in_sight(self, kind: int, length: int, slack: int = 0) -> list[int]:
        """The pages that a text of `length` tokens, or up to `slack` fewer, needs to go on."""
        if not (length and self.plan.kv_layout.page_bytes[kind]):
            return []
        window = self.plan.kv_layout.sliding_window if kind == SLIDING else self.plan.window
        first = max(0, length - slack - window + 1) // PAGE_TOKENS if window else 0
        sinks = [FAR] if first and kind == FAR else []
        return [
            *sinks,
            *range(PAGE_KINDS * first + kind, PAGE_KINDS * pages_for(length), PAGE_KINDS),
        ]

    def needed_pages(self, length: int, pins: Iterable[int] = ()) -> list[int]:
        """The places of the pages that it takes to go on from `length`, or from one of `pins`."""
        sliding = (self._in_sight(SLIDING, at) for at in (length, *pins))
        return sorted(set(self._in_sight(FAR, length)).union(*sliding))

    def _kept_pages(self) -> dict[int, NDArray[np.uint8]]:
        """Leaves out those that no token attends to any more, even after a likely rewind."""
        length = len(self.tokens)
        drafts = 0 if self._checkpoint is None else length - self._checkpoint
        kept = set(self._in_sight(FAR, length, max(drafts, _REWIND_TOKENS)))
        kept.update(self._in_sight(SLIDING, length, max(drafts, _SLIDING_REWIND_TOKENS)))
        for at in {*self._pins, *self._snapshots}:
            kept.update(self._in_sight(SLIDING, at, _SLIDING_REWIND_TOKENS))
        return {place: page for place, page in self.pages.items() if place in kept}

    def hold(self, tokens: "array[int]", pins: list[int]) -> None:
        """Gives an empty sequence these tokens, and blank pages and pinned snapshots to fill."""
        self._snapshots = {at: np.empty_like(self.state) for at in pins}
        self._pins, self.tokens = tuple(pins), tokens
        self.most_snapshots = max(self.most_snapshots, len(pins) + 2)
        self.long = self.plan.is_long(len(tokens))
        needed = self.needed_pages(len(tokens), pins)
        pages = {place: platform.allocate(self.page_bytes(place)) for place in needed}
        self._set_pages(pages, pages_for(len(tokens)) * bool(pages))

    def take_cache_of(self, other: Self) -> None:
        """Takes over the KV cache of a sequence with the same tokens, at one stroke for Ctrl-C."""
        names = (
            "long",
            "pages",
            "_addresses",
            "_pages_bytes",
            "_shared_pages",
            "_pins",
        )
        vars(self).update({name: getattr(other, name) for name in names})

    def make_room(self, count: int) -> NDArray[np.uintp]:
        """Readies the sequence for `count` more tokens; returns the addresses of its pages."""
        length = len(self.tokens)
        if self.state.size and length - max(self._snapshots, default=0) >= _SNAPSHOT_INTERVAL:
            self._take_snapshot()
        first, end = length // PAGE_TOKENS, pages_for(length + count)
        is_short = PAGE_KINDS * end > len(self._addresses)
        if self.plan.page_bytes and (is_short or first < self._shared_pages):
            pages = self._kept_pages()  # of `first` too, if it is partly filled
            for place in range(PAGE_KINDS * first, PAGE_KINDS * end):
                if self.page_bytes(place) and (place not in pages or first < self._shared_pages):
                    fresh = platform.allocate(self.page_bytes(place))
                    if place in pages:
                        fresh[:] = pages[place]
                    pages[place] = fresh
            self._set_pages(pages, end)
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
        """Keeps what it takes to go on from here, where a later prompt is likely to differ."""
        if not self.tokens:
            return
        if self.state.size or self.plan.kv_layout.sliding_window:
            pins = tuple(dict.fromkeys([*self._pins, len(self.tokens)]))
            # The first is the end of the system prompt, and no other snapshots stand in for it.
            lasting = 0 if self.state.size else 1
            self._pins = pins[:lasting] + pins[lasting:][-_MOST_PINS:]
        if self.state.size:
            self._take_snapshot()

    def pinned(self) -> dict[int, NDArray[np.float32]]:
        """The recurrent state at each pin, which is empty for a model without any."""
        states = self._snapshots if self.state.size else dict.fromkeys(self._pins, self.state)
        return {at: state for at, state in states.items() if at in self._pins}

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
        starts = [*self._snapshots, len(self.tokens)] if self.state.size else [*self._pins, count]
        starts = [at for at in starts if at <= count]
        if self.plan.window or self.plan.kv_layout.sliding_window:
            starts = [at for at in starts if self._has_pages_for(at)]
        return max(starts, default=0)

    def _has_pages_for(self, length: int) -> bool:
        kinds = (FAR, SLIDING) if self.plan.window else (SLIDING,)
        return all(place in self.pages for kind in kinds for place in self._in_sight(kind, length))

    def _successor(self, count: int) -> Self:
        """With all but the state."""
        earlier = type(self)(self.plan, self.long)
        earlier._snapshots = {at: s for at, s in self._snapshots.items() if at <= count}
        earlier.most_snapshots = self.most_snapshots
        earlier._pins = tuple(at for at in self._pins if at <= count)
        earlier.tokens = self.tokens[:count]
        earlier._set_pages(self.pages, pages_for(count) * bool(self.pages))
        earlier._shared_pages = min(self._shared_pages, pages_for(count))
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
        self._shared_pages = pages_for(len(self.tokens))
        return self.rewound(count)

    def fork(self) -> Self:
        return self.branch(len(self.tokens))

    def frozen(self) -> Self:
        """A fork that is only ever branched from, so its state can be its last snapshot."""
        self.pin()
        self._shared_pages = pages_for(len(self.tokens))
        twin = self._successor(len(self.tokens))
        twin.state = self._snapshots.get(len(self.tokens), twin.state)
        return twin

    def supersedes(self, other: "Sequence") -> bool:
        count = len(other.tokens)
        same = self.long == other.long and self.tokens[:count] == other.tokens
        return same and self.reach(count) == count

    def parts(self) -> dict[int, int]:
        """The size of each part, by an identity that the sequences which share it agree on."""
        parts: list[NDArray[np.generic]] = [*self.pages.values(), *self._snapshots.values()]
        return {id(part): part.nbytes for part in parts} | {id(self.tokens): 4 * len(self.tokens)}

    memory = cached(parts)  # for a frozen sequence

    def clean_page(self, place: int) -> NDArray[np.uint8]:
        """A page without what rewound tokens left behind the last one."""
        index, kind = divmod(place, PAGE_KINDS)
        filled = len(self.tokens) - index * PAGE_TOKENS
        if filled >= PAGE_TOKENS:
            return self.pages[place]
        page = self.pages[place].copy()
        for kv in self.plan.kv_layout.layers:
            if kv.page_kind == kind:
                kv.clear_from(page, filled)
        return page

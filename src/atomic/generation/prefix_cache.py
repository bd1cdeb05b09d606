"""Keeps generations' sequences, so that a later prompt with the same start skips its prefill.

An entry is a frozen sequence. Keys and values can be cut back to any token, but recurrent state
only to one of the entry's snapshots. An entry serves its owner alone, since a hit would tell what
another has sent.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from atomic.plan import Plan
from atomic.runtime import Sequence

DEFAULT_CACHE_BYTES = 512 << 20

_MOST_ENTRIES = 64  # a look-up compares with each
# An entry's snapshots take a quarter of the budget, but it needs one at the end of its reply
# and one at each end of its question.
_LEAST_SNAPSHOTS, _MOST_SNAPSHOTS = 4, 16


def shared_start(a: "array[int]", b: "array[int]") -> int:
    count = min(len(a), len(b))
    differs = np.frombuffer(a[:count], np.int32) != np.frombuffer(b[:count], np.int32)
    return int(differs.argmax()) if differs.any() else count


class _Entry(NamedTuple):
    sequence: Sequence
    owner: str


class Found(NamedTuple):
    sequence: Sequence  # the caller's own
    shared: int  # the most tokens that an entry has in common, which recurrent state may not reach


class Backing(Protocol):
    """Slower storage for long prompts, which outlives the cache."""

    def find(self, prompt: "array[int]", owner: str, held: int) -> tuple[Sequence | None, int]:
        """Returns a sequence that serves over `held` tokens, and the most that any shares."""

    def offer(self, sequence: Sequence, owner: str) -> None:
        """Returns at once, and the sequence may go on."""

    def flush(self) -> None:
        """Waits until what was offered is stored."""


class PrefixCache:
    """The budget leaves out the latest sequence's memory, which is the conversation's own state.

    It takes no lock: entries never change, and the tuple of them is replaced whole. So a race
    between threads can lose an entry, and nothing worse.
    """

    def __init__(self, plan: Plan, budget: int) -> None:
        self._plan, self._budget = plan, budget
        self._entries: tuple[_Entry, ...] = ()  # the latest first
        self.backing: Backing | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        parts = {id: n for entry in self._entries for id, n in entry.sequence.memory.items()}
        return sum(parts.values())

    def closest(self, prompt: "array[int]", owner: str = "") -> tuple[Sequence | None, int, int]:
        """The entry that serves best, the tokens that it shares, and the most that any shares."""
        long = self._plan.is_long(len(prompt) + 1)
        fitting = [each for each, of in self._entries if of == owner and each.long == long]
        shared = [(each, shared_start(each.tokens, prompt)) for each in fitting]
        best, count = max(shared, key=lambda pair: pair[0].reach(pair[1]), default=(None, 0))
        return best, count, max((count for _, count in shared), default=0)

    def resume(self, prompt: "array[int]", owner: str = "") -> Found:
        """A sequence that holds as much as it can of `prompt`, which one more token follows."""
        best, count, most = self.closest(prompt, owner)
        if self.backing:
            stored, shared = self.backing.find(prompt, owner, best.reach(count) if best else 0)
            most = max(most, shared)
            if stored:
                self.keep(stored, owner)
                best, count = stored, shared_start(stored.tokens, prompt)
        long = self._plan.is_long(len(prompt) + 1)
        sequence = best.branch(count) if best else Sequence(self._plan, long)
        fitting = self._budget // 4 // max(1, sequence.state.nbytes)
        sequence.most_snapshots = max(_LEAST_SNAPSHOTS, min(_MOST_SNAPSHOTS, fitting))
        self._entries = self._within_budget(self._entries, sequence.parts())
        return Found(sequence, most)

    def keep(self, sequence: Sequence, owner: str = "") -> None:
        """The sequence may go on afterwards."""
        if not self._budget or not sequence.tokens:
            return
        latest = sequence.frozen()
        others = [e for e in self._entries if e.owner != owner or not latest.supersedes(e.sequence)]
        self._entries = self._within_budget([_Entry(latest, owner), *others], latest.memory)

    def persist(self, sequence: Sequence, owner: str) -> None:
        """Offers the backing a sequence that ends where a later prompt is likely to differ."""
        if self.backing:
            self.backing.offer(sequence, owner)

    def close(self) -> None:
        self._budget, self._entries, self.backing = 0, (), None

    def _within_budget(self, entries: Iterable[_Entry], free: Iterable[int]) -> tuple[_Entry, ...]:
        """Those that fit, in order. Shared parts count once, and the `free` ones not at all."""
        kept, counted, room = [], set(free), self._budget
        for entry in entries:
            own = entry.sequence.memory.keys() - counted
            if (size := sum(map(entry.sequence.memory.__getitem__, own))) <= room:
                kept.append(entry)
                counted |= own
                room -= size
        return tuple(kept[:_MOST_ENTRIES])

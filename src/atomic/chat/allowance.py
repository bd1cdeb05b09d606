"""The time and memory that one run of a chat template may take, in proportion to what it is given.

A value's size is about the length of its text: a part that it holds twice counts twice.
"""

import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from jinja2 import Undefined
from jinja2.utils import Cycler, Namespace

T = TypeVar("T")

ITEM = 32  # what any value counts for, besides its content
INTEGER_BITS = 1 << 12

_LARGEST, _TIMES_GIVEN = 1 << 20, 8  # of one value
_LARGEST_AT_ONCE = 8
_SECONDS, _GIVEN_PER_SECOND = 2, 20_000
# A namespace, a loop or a method leads to values that are not counted, so few may lie in one list.
_OPAQUE = _LARGEST // 64


class Overdrawn(Exception):
    pass


def too_large() -> Overdrawn:
    return Overdrawn("it takes too much memory")


class Allowance:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given  # keeps the identities below in use
        self._known: dict[int, int] = {}  # sizes of what was given, which no template can change
        self.largest = sys.maxsize
        size = self.size(given, remember=True)
        self.largest = _LARGEST + _TIMES_GIVEN * size
        self._seconds = _SECONDS + size / _GIVEN_PER_SECOND
        self._started, self._next_look = time.thread_time(), time.monotonic() + self._seconds
        self._made: dict[int, tuple[object, int]] = {}
        self._held = self._written = 0

    def tick(self) -> None:
        if time.monotonic() > self._next_look:  # the thread's own clock is slow to read
            if (left := self._started + self._seconds - time.thread_time()) < 0:
                raise Overdrawn(f"it runs for more than {self._seconds:.0f} s")
            self._next_look = time.monotonic() + left

    def require(self, size: int) -> None:
        if size > self.largest:
            raise too_large()

    def size(self, value: object, remember: bool = False) -> int:
        if isinstance(value, str | bytes | range):
            return ITEM + len(value)
        if known := self._known.get(id(value)):
            return known
        if isinstance(value, int):
            if value.bit_length() > INTEGER_BITS and not remember:
                raise too_large()
            return ITEM + value.bit_length() // 3
        if isinstance(value, Undefined):
            return ITEM
        if callable(value) or isinstance(value, Namespace | Cycler | Iterator):
            return _OPAQUE + self.size(getattr(value, "__self__", None) if callable(value) else 0)
        if not isinstance(value, Collection):
            return ITEM
        total = ITEM
        for item in chain(value, value.values()) if isinstance(value, Mapping) else value:
            if (total := total + self.size(item, remember)) > self.largest:
                raise too_large()
        if remember and type(value) in (dict, list):
            self._known[id(value)] = total
        return total

    def made(self, value: T, size: int = 0) -> T:
        """Counts a new value for as long as it lives."""
        self.tick()
        size = size or self.size(value)
        if size > self.largest + _OPAQUE:
            raise too_large()
        if size > 2 * ITEM and id(value) not in self._made and id(value) not in self._known:
            self._made[id(value)] = value, size
            self._held += size
            if self._held > 2 * _LARGEST_AT_ONCE * self.largest:
                self._forget_the_dead()
        return value

    def _forget_the_dead(self) -> None:
        """The latest go first, since they may be all that holds earlier ones."""
        living, unused = [], (object(), 0)
        while self._made:
            key, entry = self._made.popitem()
            if sys.getrefcount(entry[0]) > sys.getrefcount(unused[0]):
                living.append((key, entry))
        self._made = dict(reversed(living))
        self._held = sum(size for _, size in self._made.values())
        self.require(self._held // _LARGEST_AT_ONCE)

    def each(self, items: Iterable[T]) -> Iterator[T]:
        """Counts a lazy sequence as one value."""
        total = 0
        for item in items:
            total += (size := self.size(item))
            self.require(total)
            yield self.made(item, size)

    def written(self, text: str) -> str:
        """To the prompt, or by a macro or a block."""
        self.tick()
        self._written += ITEM + len(text)
        self.require(self._written // _LARGEST_AT_ONCE)
        return text

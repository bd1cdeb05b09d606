"""The ids of recent texts, so that each turn of a chat tokenizes only what is new."""

from array import array
from collections.abc import Callable, Iterable

_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 200


class Remembered:
    """Threads may share one: a race can only make it forget, or miscount an entry."""

    def __init__(self, encode: Callable[[str], Iterable[int]]) -> None:
        self._encode = encode
        self._known: dict[str, array[int]] = {}
        self._bytes = 0

    def encode(self, text: str) -> Iterable[int]:
        if (ids := self._known.get(text)) is None:
            ids = array("i", self._encode(text))
            size = _ENTRY_BYTES + len(text) + 4 * len(ids)
            if self._bytes + size > _MOST_BYTES:
                self._known, self._bytes = {}, 0
            if size <= _MOST_BYTES:
                self._known[text] = ids
                self._bytes += size
        return ids

"""Caches the ids of recent texts, so that each turn of a chat tokenizes only what is new."""

from array import array
from collections.abc import Callable, Iterable, Iterator

_ENTRY_BYTES = 200


class TokenCache:
    """Threads may share one: a race can only make it forget, or miscount an entry."""

    def __init__(self, encode: Callable[[str], Iterable[int]], most_bytes: int = 16 << 20) -> None:
        self._encode, self._most_bytes = encode, most_bytes
        self._known: dict[str, array[int]] = {}
        self._bytes = 0

    def encode(self, text: str) -> Iterator[int]:
        """Yields the ids of `text`, and keeps them once all have been read."""
        if (ids := self._known.get(text)) is not None:
            yield from ids
            return
        ids = array("i")
        for token in self._encode(text):
            ids.append(token)
            yield token
        if (size := _ENTRY_BYTES + len(text) + 4 * len(ids)) <= self._most_bytes:
            if self._bytes + size > self._most_bytes:
                self._known, self._bytes = {}, 0
            self._known[text] = ids
            self._bytes += size

"""Finding strings in text that arrives in pieces."""

from collections.abc import Iterable, Sequence


def undecided_from(text: str, markers: Iterable[str]) -> int:
    """Where the end of `text` begins to look like the start of a marker; else `len(text)`."""
    first = len(text)
    for marker in markers:
        starts = range(max(0, len(text) - len(marker) + 1), first)
        first = next((start for start in starts if marker.startswith(text[start:])), first)
    return first


class Stops:
    """Passes on the text before the stop string that is completed first."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = ""  # the stop string

    def push(self, piece: str) -> str:
        if self.found or not self._stops:
            return "" if self.found else piece
        held = self._held + piece
        if ends := [(at + len(stop), at) for stop in self._stops if (at := held.find(stop)) >= 0]:
            end, start = min(ends)
            self.found, self._held = held[start:end], ""
            return held[:start]
        certain = undecided_from(held, self._stops)
        self._held = held[certain:]
        return held[:certain]

    def finish(self) -> str:
        """Gives what was held back, which then can start no stop string."""
        held, self._held = self._held, ""
        return held

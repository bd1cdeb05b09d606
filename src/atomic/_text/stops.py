"""Finding strings in text that arrives in pieces."""

from collections.abc import Iterable, Iterator, Sequence


def undecided_from(text: str, markers: Iterable[str]) -> int:
    """Where the end of `text` begins to look like the start of a marker; else `len(text)`."""
    first = len(text)
    for marker in markers:
        starts = range(max(0, len(text) - len(marker) + 1), first)
        first = next((start for start in starts if marker.startswith(text[start:])), first)
    return first


def cut_at_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the stop string that is completed first. No piece is empty."""
    held = ""
    for piece in pieces:
        held += piece
        found = [(at + len(stop), at) for stop in stops if (at := held.find(stop)) >= 0]
        if found:
            held = held[: min(found)[1]]
            break
        if certain := undecided_from(held, stops):
            yield held[:certain]
            held = held[certain:]
    if held:
        yield held

"""Output. Results go to stdout; progress, notes and statistics go to stderr."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

REASONING, DIM = "36", "2"
PATIENCE = 0.25  # seconds, for a progress bar that most runs do not need

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With control characters spelled out, so that a terminal cannot act on them."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def abandon(stream: TextIO) -> None:
    """Drops all further output, or Python would fail or wait again as it flushes on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(stream: TextIO, text: str, style: str = "") -> None:
    """A terminal gets harmless text, in colour; anything else gets the text as it is."""
    if stream.isatty():
        text = harmless(text.replace("\r", ""))
        if style and has_colour(stream):
            text = f"\x1b[{style}m{text}\x1b[0m"
    try:
        stream.write(text)
        stream.flush()
    except (KeyboardInterrupt, SystemExit):
        if not (stream.isatty() or stream.seekable()):  # a pipe, which nobody may be reading
            abandon(stream)
        raise


def say(message: str, style: str = "") -> None:
    """One line on stderr."""
    write(sys.stderr, harmless(message).replace("\n", "\\n"), style)
    write(sys.stderr, "\n")


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


def print_table(rows: Sequence[Sequence[str]], right_from: int | None = None) -> None:
    """Columns from `right_from` on are set to the right."""
    cells = [[harmless(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = len(widths) if right_from is None else right_from
    for row in cells:
        padded = [(c.ljust if i < left else c.rjust)(widths[i]) for i, c in enumerate(row)]
        print("  ".join(padded).rstrip())


def _bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # a drawing thread would disturb timings
        transient=True,
    )


@contextmanager
def progress_bar(patience: float = 0) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of (label, done, total). On a terminal, a bar appears at its first call.

    With `patience`, the bar is drawn only once in so many seconds, so quick work shows none.
    """
    bar: Progress | None = None
    due: float | None = None
    with ExitStack() as shown:

        def update(label: str, done: int, total: int) -> None:
            nonlocal bar, due
            due = due or time.monotonic() + patience
            if time.monotonic() < due or not sys.stderr.isatty():
                return
            if bar is None:
                bar = shown.enter_context(_bar())
                bar.add_task(label, completed=done, total=total)
            bar.update(
                bar.task_ids[0], description=label, completed=done, total=total, refresh=True
            )
            due = time.monotonic() + patience

        yield update

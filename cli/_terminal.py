"""Output. Results go to stdout; progress, notes and statistics go to stderr."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TextIO

REASONING, ANSWER, DIM = "36", "1;32", "2"

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With control characters spelled out, so that a terminal cannot act on them."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def write(stream: TextIO, text: str, style: str = "") -> None:
    """A terminal gets harmless text, in colour; anything else gets the text as it is."""
    if stream.isatty():
        text = harmless(text.replace("\r", ""))
        if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[{style}m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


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


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of (label, done, total). On a terminal, a bar appears at its first call."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    bar = Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # a drawing thread would disturb timings
        transient=True,
    )
    task = bar.add_task("")
    with ExitStack() as shown:

        def update(label: str, done: int, total: int) -> None:
            if sys.stderr.isatty():
                if not bar.live.is_started:
                    shown.enter_context(bar)
                bar.update(task, description=label, completed=done, total=total, refresh=True)

        yield update

"""Draws a reply on a terminal with colour.

Finished rows are written once, and scroll away like any output. Only the rows of the unfinished
line are drawn again, and never more than the window holds: the cursor cannot reach the others.
"""

import os
import sys
import time

from atomic.cli import terminal
from atomic.cli.chat.layout import Layout, Markdown, Scratchpad
from atomic.generation import Reasoning, Text

_FRAME_SECONDS = 0.05
_SLOWEST_FRAME_SECONDS = 0.5
_SHARE = 0.02  # of the time, that frames may take
_NARROWEST = 8

_ERASE_ROW, _UP = "\r\x1b[2K", "\x1b[A"
_AT_ONCE = "\x1b[?2026h{}\x1b[?2026l"  # the terminal shows no half-drawn frame
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"  # a row stays one row even if the terminal's emoji are wider


class Screen:
    def __init__(self, tagged: bool) -> None:
        """A `tagged` answer is a short one, and no Markdown."""
        self._thought = Scratchpad("cyan")
        self._answer = Layout("bold green") if tagged else Markdown()
        self._layout: Layout | None = None
        self._pending = ""  # text that no finished row holds yet
        self._tail: list[str] = []  # the unfinished rows on the screen; the cursor is in the last
        self._due = 0.0

    def add(self, piece: Reasoning | Text) -> None:
        layout = self._thought if isinstance(piece, Reasoning) else self._answer
        if self._layout and self._layout is not layout:
            self.close()
            terminal.write(sys.stdout, "\n")
        self._layout = layout
        self._pending += terminal.harmless(piece.text.replace("\r", ""))
        if (started := time.perf_counter()) >= self._due:
            self._draw(layout, last=False)
            pause = (time.perf_counter() - started) / _SHARE
            self._due = started + min(max(pause, _FRAME_SECONDS), _SLOWEST_FRAME_SECONDS)

    def close(self) -> None:
        if self._layout:
            self._draw(self._layout, last=True)

    def _draw(self, layout: Layout, last: bool) -> None:
        columns, height = os.get_terminal_size(sys.stdout.fileno())
        width = max((columns or 80) - 1, _NARROWEST)
        *lines, self._pending = self._pending.split("\n")
        if last and self._pending:
            lines, self._pending = [*lines, self._pending], ""
        finished = [row for line in lines for row in layout.take(line.expandtabs(4), width)]
        finished += layout.finish(width) if last else []
        tail = layout.preview(self._pending.expandtabs(4), width)[-max((height or 24) - 1, 1) :]

        kept, most = 0, 0 if finished else min(len(tail), len(self._tail)) - 1
        while kept < most and tail[kept] == self._tail[kept]:
            kept += 1
        frame = _UP.join([_ERASE_ROW] * (len(self._tail) - kept))
        frame += "".join(f"{row}\n" for row in finished) + _UNWRAPPED.format("\n".join(tail[kept:]))
        self._tail = tail
        sys.stdout.write(_AT_ONCE.format(frame))
        sys.stdout.flush()

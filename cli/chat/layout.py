"""From a reply's text to rows of the terminal, a line at a time.

A finished line never changes, so it is laid out once however long the reply grows. The model's own
line breaks and list numbers are kept, and whatever is not understood is shown as it was written.
"""

import re
from functools import cache

from markdown_it import MarkdownIt
from rich import box
from rich.color import ColorSystem
from rich.console import Console
from rich.table import Table
from rich.text import Text

from atomic.cli.chat.code import CodeBlock

# HTML, entities, links and backslashes stay text.
_INLINE = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough"])
_STYLES = {"em": "italic", "strong": "bold", "s": "strike"}
_OPERAND = re.compile(r"[A-Za-z0-9)\]]")

_PREVIEWED_ROWS = 8  # of an unfinished table, below its head; a frame lays them all out
_FENCE = re.compile(r" *(`{3,}(?=[^`]*$)|~{3,}) *([\w+#-]*)")
_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_RULE = re.compile(r" *([-*_])( *\1){2,} *")
_MARKER = re.compile(r"( *)(?:([-*]) +|(\d{1,9}[.)] +)|(>) ?)?")
_STEP = re.compile(r" *(?:(?:Step )?\d+[.):] +)?")
_TABLE_RULE = re.compile(r"[ |:]*-[ |:-]*")
_NARROWEST_COLUMN = 8


@cache
def _console(width: int) -> Console:
    return Console(width=width, height=1, force_terminal=True, markup=False, emoji=False)


def _painted(text: Text) -> str:
    return "".join(
        style.render(part, color_system=ColorSystem.STANDARD) if style else part
        for part, style, _ in Text.assemble(text).render(_console(80))
    )


def _wrapped(
    body: Text, width: int, lead: Text | None = None, hang: Text | None = None
) -> list[str]:
    """`lead` goes before the first row, and `hang` or as much space before the others."""
    lead = lead or Text()
    if lead.cell_len > width // 2:
        return _wrapped(lead + body, width)
    first, rest = _painted(lead), _painted(hang) if hang else " " * lead.cell_len
    rows = body.wrap(_console(width), width - lead.cell_len, overflow="fold")
    return [(rest if index else first) + _painted(row) for index, row in enumerate(rows)]


def _inline(source: str, style: str = "") -> Text:
    text = Text(style=style)
    opened: list[int | None] = []  # where each span starts; None if its marks are shown
    for token in _INLINE.parseInline(source)[0].children or ():
        if token.nesting > 0:
            # In 2*3*4 and __init__ the marks are part of the text.
            literal = token.markup == "__" or _OPERAND.match(text.plain[-1:])
            opened.append(None if literal else len(text))
            text.append(token.markup if literal else "")
        elif token.nesting == 0:
            text.append(token.content, "yellow" if token.type == "code_inline" else None)
        elif (start := opened.pop()) is None:
            text.append(token.markup)
        else:
            text.stylize(_STYLES[token.tag], start)
    return text


def _prose(line: str, width: int) -> list[str]:
    if heading := _HEADING.fullmatch(line):
        style = "bold underline" if len(heading[1]) < 3 else "bold"
        return _wrapped(_inline(heading[2], style), width)
    if _RULE.fullmatch(line):
        return [_painted(Text("─" * width, "dim"))]
    marker = _MARKER.match(line)
    assert marker
    indent, bullet, number, quote = marker.groups()
    sign = Text("▌ ", "dim") if quote else Text("• " if bullet else number or "", "bold")
    lead = Text.assemble(indent, sign)
    return _wrapped(_inline(line[marker.end() :]), width, lead, lead if quote else None)


def _table(lines: list[str], width: int) -> list[str]:
    cells = [re.split(r"(?<!\\)\|", line.strip()[1:].removesuffix("|")) for line in lines]
    columns = max(map(len, cells), default=0)
    if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]) or columns * _NARROWEST_COLUMN > width:
        return [row for line in lines for row in _prose(line, width)]
    head, _, *body = ([_inline(cell.strip()) for cell in row] for row in cells)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for title in head + [Text()] * (columns - len(head)):
        table.add_column(title, overflow="fold")
    for row in body:
        table.add_row(*row)
    console = _console(width)
    return [
        _painted(Text.assemble(*((part, style or "") for part, style, _ in row)))
        for row in console.render_lines(table, console.options.update(height=None), pad=False)
    ]


class Layout:
    """Plain text in one style."""

    def __init__(self, style: str = "") -> None:
        self._style = style

    def preview(self, line: str, width: int) -> list[str]:
        """The rows that may still change, given the start of the next line."""
        return _wrapped(Text(line, self._style), width) if line else []

    def take(self, line: str, width: int) -> list[str]:
        """The rows that a whole line settles."""
        return self.preview(line, width) or [""]

    def finish(self, width: int) -> list[str]:
        return []


class Scratchpad(Layout):
    def preview(self, line: str, width: int) -> list[str]:
        return self.take(line, width) if line else []

    def take(self, line: str, width: int) -> list[str]:
        step, bar = _STEP.match(line), ("│ ", f"dim {self._style}")
        assert step
        lead = Text.assemble(bar, (step[0], f"bold {self._style}"))
        hang = Text.assemble(bar, " " * step.end())
        return _wrapped(Text(line[step.end() :], self._style), width, lead, hang)


class Markdown(Layout):
    def __init__(self) -> None:
        super().__init__()
        self._code: CodeBlock | None = None
        self._table: list[str] = []  # held back, since any row can change the columns' widths

    def preview(self, line: str, width: int) -> list[str]:
        if self._code:
            return _wrapped(self._code.highlight(line), width) if line else []
        shown = self._table[:2] + self._table[2:][-_PREVIEWED_ROWS:]
        if line.lstrip().startswith("|"):
            return _table([*shown, line], width)
        return _table(shown, width) + (_prose(line, width) if line else [])

    def take(self, line: str, width: int) -> list[str]:
        if self._code and not self._code.is_closed_by(line):
            return [_painted(self._code.take(line))]  # the terminal wraps it, so it copies whole
        if self._code:
            self._code = None
            return [_painted(Text(line, "dim"))]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return []
        if fence := _FENCE.match(line):
            self._code = CodeBlock(fence[1], fence[2])
            return [*self.finish(width), _painted(Text(line, "dim"))]
        return self.finish(width) + _prose(line, width)

    def finish(self, width: int) -> list[str]:
        lines, self._table = self._table, []
        return _table(lines, width)

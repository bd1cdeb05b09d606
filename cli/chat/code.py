"""Highlights a fenced block of code as its lines arrive."""

from pygments.token import Comment, Error, String, Whitespace
from rich.syntax import Syntax
from rich.text import Text

_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, whatever its background
_MOST_CONTEXT = 4000  # characters


class CodeBlock:
    def __init__(self, fence: str, language: str) -> None:
        self._fence = fence
        syntax = Syntax("", language or "text", theme=_THEME)
        self._lexer = syntax.lexer or syntax.default_lexer
        self._context = ""  # the earlier lines of a string or comment that is still open

    def is_closed_by(self, line: str) -> bool:
        return line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])

    def _lexed(self, line: str) -> tuple[Text, bool]:
        """Also whether the line ends inside a string or a comment."""
        text, inside = Text(), False
        for _, kind, part in self._lexer.get_tokens_unprocessed(f"{self._context}{line}\n"):
            families = set(kind.split())
            plain = families & {Error, Whitespace}  # a lone line is often no whole program
            text.append(part, None if plain else _THEME.get_style_for_token(kind))
            inside = bool(families & {String, Comment.Multiline})
        text = text[len(self._context) : len(text) - 1]
        return text if text.plain == line else Text(line), inside

    def highlight(self, line: str) -> Text:
        return self._lexed(line)[0]

    def take(self, line: str) -> Text:
        text, inside = self._lexed(line)
        keep = inside and len(self._context) < _MOST_CONTEXT
        self._context = f"{self._context}{line}\n" if keep else ""
        return text

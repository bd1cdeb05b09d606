"""From a chat reply's tokens to its scratchpad, answer and tool calls."""

from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from atomic.chat.reasoning import Splitter, label_of
from atomic.generation import Event, Prompt, Reasoning, Sections, Tags, TextStream, ToolCallDelta
from atomic.text import Tokenizer

if TYPE_CHECKING:
    from atomic.chat.tools import Parser

_MARKS = 0xD800  # surrogates, which decoded text cannot hold


class ChatStream(TextStream):
    """Stop strings apply to the answer alone.

    A tag that is a token reaches the splitter as a mark, so that its letters stay mere text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        spoken: Container[int],
        prompt: Prompt,
        parser: "Parser | None",
        shows_reasoning: bool,
    ) -> None:
        super().__init__(tokenizer, stops, spoken)
        special = tokenizer.vocabulary.special
        tokens = [tag for tags in prompt.sections if tags for tag in tags if tag in special]
        marks = {tag: chr(_MARKS + index) for index, tag in enumerate(tokens)}
        self._marks = {special[tag]: mark for tag, mark in marks.items()}
        self._spellings = {ord(mark): tag for tag, mark in marks.items()}
        marked = (tags and Tags(*(marks.get(t, t) for t in tags)) for tags in prompt.sections)
        self._splitter = Splitter(
            Sections(*marked), bool(prompt.thinking), prompt.spaced, label_of(prompt.sections)
        )
        self._parser, self._shows_reasoning = parser, shows_reasoning
        self._said = False
        self.thinking = self._splitter.thinking

    @property
    def answered(self) -> bool:
        return self._said or not self._splitter.has_thought

    def is_markup(self, token: int) -> bool:
        dropped = self._splitter.fresh and self.tokenizer.bytes_of(token).isspace()
        return dropped or self._marks.get(token) in self._splitter.expected()

    def text_of(self, token: int) -> str:
        if token in self._marks:
            return self.decoder.decode(b"", final=True) + self._marks[token]
        return super().text_of(token)

    def _parsed(self, parts: Iterable[str | ToolCallDelta]) -> list[Event]:
        events: list[Event] = []
        for part in parts:
            if isinstance(part, str):
                events += self.answer_events(part)
            elif not self.stopped:
                events += [*self.answer_events("", last=True), part]
                self.called = True
        return events

    def events_of(self, text: str, last: bool) -> list[Event]:
        events: list[Event] = []
        for piece in [*self._splitter.push(text), *(self._splitter.finish() if last else ())]:
            text = piece.text.translate(self._spellings)
            if isinstance(piece, Reasoning):
                events += [Reasoning(text)] * self._shows_reasoning
            else:
                self._said = True
                events += self._parsed(self._parser.push(text) if self._parser else [text])
        self.thinking = self._splitter.thinking
        if last:
            events += self._parsed(self._parser.finish() if self._parser else ())
            events += self.answer_events("", last=True)
        return events

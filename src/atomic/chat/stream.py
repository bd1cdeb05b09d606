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
        capitalizes: bool = False,
    ) -> None:
        super().__init__(tokenizer, stops, spoken)
        special = tokenizer.vocabulary.special
        tokens = [tag for tags in prompt.sections if tags for tag in tags if tag in special]
        marks = {tag: chr(_MARKS + index) for index, tag in enumerate(tokens)}
        self._marks = {special[tag]: mark for tag, mark in marks.items()}
        self._spellings = {ord(mark): tag for tag, mark in marks.items()}
        marked = (tags and Tags(*(marks.get(t, t) for t in tags)) for tags in prompt.sections)
        self._sections = Sections(*marked)
        self._splitter = Splitter(
            self._sections, bool(prompt.thinking), prompt.spaced, label_of(prompt.sections)
        )
        self._parser, self._shows_reasoning = parser, shows_reasoning
        self._said, self._capital_due = False, capitalizes
        self._written: list[str] | None = [] if prompt.needs_scratchpad else None  # with marks
        self.thinking = self._splitter.thinking

    @property
    def answered(self) -> bool:
        return self._said or not self._splitter.has_thought

    @property
    def well_formed(self) -> bool:
        """A model that needs its scratchpad follows it with one answer in tags, and no more."""
        reasoning, answer = self._sections
        if self._written is None or not (reasoning and answer):
            return self.answered
        rest = "".join(self._written).partition(reasoning.closing)[2].strip()
        inside = rest.removeprefix(answer.opening).removesuffix(answer.closing)
        enclosed = rest.startswith(answer.opening) and (
            self.stopped or rest.endswith(answer.closing)
        )
        return self._said and enclosed and not any(tag in inside for tag in (*reasoning, *answer))

    def answer_events(self, text: str, last: bool = False) -> list[Event]:
        if text and self._capital_due:
            text, self._capital_due = text[0].title() + text[1:], False
        return super().answer_events(text, last)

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
        if self._written is not None:
            self._written.append(text)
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

"""From generated tokens to events."""

import codecs
from collections.abc import Container, Sequence

from atomic.generation.events import Event, Text
from atomic.generation.stops import Stops
from atomic.text import Kind, Tokenizer


class TextStream:
    """Decodes whole characters, and ends at a stop string. A chat's stream adds its sections."""

    thinking = False  # in the scratchpad
    called = False  # a tool

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], spoken: Container[int]) -> None:
        """`spoken` are the control tokens that are left in the text."""
        self.tokenizer, self._spoken = tokenizer, spoken
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Stops(stops)

    @property
    def stop_string(self) -> str:
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return bool(self._stops.found)

    @property
    def answered(self) -> bool:
        """False while a scratchpad is all that there has been."""
        return True

    @property
    def well_formed(self) -> bool:
        """Whether the text so far is an answer, in the form that the model has learnt."""
        return self.answered

    def is_markup(self, token: int) -> bool:
        """Whether it would now be a tag, or white space that is dropped beside one."""
        return False

    def text_of(self, token: int) -> str:
        # As an int: NumPy would swallow a Ctrl-C that came while it compared with an enum.
        kind = self.tokenizer.vocabulary.kinds.item(token)
        if kind == Kind.CONTROL and token not in self._spoken:
            return ""
        return self.decoder.decode(self.tokenizer.bytes_of(token))

    def answer_events(self, text: str, last: bool = False) -> list[Event]:
        text = self._stops.push(text) + (self._stops.finish() if last else "")
        return [Text(text)] if text else []

    def events_of(self, text: str, last: bool) -> list[Event]:
        return self.answer_events(text, last)

    def push(self, token: int) -> list[Event]:
        return self.events_of(self.text_of(token), last=False)

    def finish(self, cut_short: bool) -> list[Event]:
        """Gives what was held back. A limit that cuts a character just drops it."""
        return self.events_of("" if cut_short else self.decoder.decode(b"", final=True), last=True)

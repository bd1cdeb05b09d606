"""From generated tokens to pieces of a reply."""

import codecs
from collections.abc import Container, Sequence

from atomic.chat.reasoning import Reply, Splitter
from atomic.generation.stops import Stops
from atomic.text.tokenizer import Tokenizer


class TextStream:
    """Decodes whole characters, ends at a stop string, and in a chat splits off the scratchpad."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        splitter: Splitter | None,
        spoken: Container[int] = (),
    ) -> None:
        """`spoken` are the control tokens that are left in the text."""
        self._tokenizer, self._splitter, self._spoken = tokenizer, splitter, spoken
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Stops(stops)
        self.raw: list[str] = []  # the text with its tags

    @property
    def stopped(self) -> bool:
        return self._stops.found

    @property
    def thinking(self) -> bool:
        return self._splitter is not None and self._splitter.thinking

    def _pieces(self, text: str) -> list[Reply]:
        if not text:
            return []
        self.raw.append(text)
        return list(self._splitter.push(text)) if self._splitter else [Reply(text)]

    def push(self, token: int) -> list[Reply]:
        if self._tokenizer.vocabulary.is_silent(token) and token not in self._spoken:
            return []
        text = self._decoder.decode(self._tokenizer.bytes_of(token))
        return self._pieces(self._stops.push(text))

    def finish(self, cut_short: bool) -> list[Reply]:
        """A limit that cuts a character just drops it."""
        last = "" if cut_short else self._decoder.decode(b"", final=True)
        pieces = self._pieces(self._stops.push(last) + self._stops.finish())
        return [*pieces, *self._splitter.finish()] if self._splitter else pieces

"""The loop from a prompt's tokens to text."""

import codecs
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from atomic._errors import InputError, Notice
from atomic._sampling import Sampler, Settings
from atomic._session import Session
from atomic._text.stops import cut_at_stop
from atomic._text.tokenizer import Tokenizer

T = TypeVar("T")

CONTEXT_FULL = "the reply ends here because the context is full; raise it with -c (`context=`)"


class Generation:
    """Iterate once for the text. Of what the session holds, it keeps what starts the prompt."""

    def __init__(
        self, session: Session, tokenizer: Tokenizer, prompt: list[int], settings: Settings
    ) -> None:
        if not prompt:
            raise InputError("the prompt is empty; give some text to continue")
        session._engine.check_fit(len(prompt), "the prompt")
        self._session = session
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._settings = settings

        self.prompt_tokens = 0  # read, as opposed to kept
        self.prompt_seconds = 0.0
        self.tokens = 0  # drawn, with the one that ended the turn
        self.seconds = 0.0  # from the first token to the last
        self.filled_context = False

    def _draw(self) -> Iterator[int]:
        session, settings, engine = self._session, self._settings, self._session._engine
        if settings.max_tokens == 0:
            return
        vocabulary = self._tokenizer._vocabulary
        sampler = Sampler(settings, engine.isa, engine.plan.vocabulary, vocabulary.unused)

        started = time.perf_counter()
        kept = 0
        for held, wanted in zip(session.tokens, self._prompt[:-1], strict=False):
            if held != wanted:
                break
            kept += 1
        session.rewind(kept)
        logits = session.feed(self._prompt[kept:])
        self.prompt_tokens = len(self._prompt) - kept
        self.prompt_seconds = time.perf_counter() - started

        started = time.perf_counter()
        history = session._sequence.tokens
        while True:
            token = sampler.choose(logits, history)
            self.tokens += 1
            self.seconds = time.perf_counter() - started
            if token in vocabulary.endings:
                return
            yield token
            if self.tokens == settings.max_tokens:
                return
            if len(history) == engine.context:
                self.filled_context = True
                return
            logits = session.feed([token])

    def _decode(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in self._draw():
            if not self._tokenizer._vocabulary.is_silent(token):
                yield decoder.decode(self._tokenizer._bytes_of(token))
        if not self.filled_context and self.tokens != self._settings.max_tokens:
            yield decoder.decode(b"", final=True)  # a limit that cuts a character just drops it

    def __iter__(self) -> Iterator[str]:
        return cut_at_stop(self._decode(), self._settings.stop)

    def with_notice(self, pieces: Iterable[T]) -> Iterator[T]:
        """Passes on pieces of this text, then warns if a full context cut it short."""
        yield from pieces
        if self.filled_context:
            warnings.warn(CONTEXT_FULL, Notice, stacklevel=2)

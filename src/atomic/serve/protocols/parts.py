"""One reply as a row of parts, which is how Anthropic, Ollama and OpenAI's Responses tell it."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from atomic.generation import End, Logprob, Reasoning, Text, ToolCallDelta
from atomic.serve.body import Json, encoded
from atomic.serve.protocol import Call, Content, Replies, Response, Step

QUIET_SECONDS = 15  # at most, in a long prefill; agents give up on a stream that stays silent


@dataclass
class Part:
    kind: Literal["reasoning", "text", "call"]
    index: int  # among the reply's parts
    id: str = ""  # of a call, as is the name
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    whole: bool = True  # no limit cut it short

    @property
    def text(self) -> str:
        """For a call, its arguments in JSON."""
        return "".join(self.pieces)


def _source(event: Reasoning | Text | ToolCallDelta) -> object:
    return event.index if isinstance(event, ToolCallDelta) else type(event)


class Teller(ABC):
    """Gathers a reply's parts. Each hook yields the stream's items for what has just happened."""

    end: End

    def __init__(self, model: str) -> None:
        self.model = model
        self.parts: list[Part] = []
        self.logprobs: list[Logprob] = []  # that no text has followed yet
        self._source: object = None

    def begun(self, step: Step) -> Iterator[Json]:
        yield from ()

    def waiting(self) -> Iterator[Json]:
        yield from ()

    def opened(self, part: Part) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def grown(self, part: Part, text: str, logprobs: list[Logprob]) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """Returns the response that is not streamed."""

    def _add(self, run: list[Reasoning | Text | ToolCallDelta]) -> Iterator[Json]:
        if (source := _source(first := run[0])) != self._source:
            yield from self.closed(self.parts[-1]) if self.parts else ()
            if isinstance(first, ToolCallDelta):
                part = Part("call", len(self.parts), first.id or "", first.name or "")
            else:
                part = Part("text" if source is Text else "reasoning", len(self.parts))
            self.parts.append(part)
            self._source = source
            yield from self.opened(part)
        part = self.parts[-1]
        logprobs, self.logprobs = (self.logprobs, []) if source is Text else ([], self.logprobs)
        part.logprobs += logprobs
        if text := "".join(e.arguments if isinstance(e, ToolCallDelta) else e.text for e in run):
            part.pieces.append(text)
            yield from self.grown(part, text, logprobs)

    def _items(self, step: Step) -> Iterator[Json]:
        events = [event for _, event in step]
        self.logprobs += [each for each in events if isinstance(each, Logprob) and each.in_answer]
        said = (each for each in events if isinstance(each, Reasoning | Text | ToolCallDelta))
        for _, run in groupby(said, _source):
            yield from self._add(list(run))
        if events and isinstance(end := events[-1], End):
            self.end = end
            for part in self.parts[-1:]:
                part.whole = end.finish_reason != "length"
                yield from self.closed(part)
            yield from self.ended()

    async def stream(self, replies: Replies) -> AsyncGenerator[Json, None]:
        fresh, spoke = True, time.monotonic()
        async for step in replies.steps:
            if not step:
                continue
            items, fresh = [*(self.begun(step) if fresh else ()), *self._items(step)], False
            if not items and time.monotonic() - spoke > QUIET_SECONDS:
                items = list(self.waiting())
            spoke = time.monotonic() if items else spoke
            for item in items:
                yield item

    async def respond(self, call: Call, replies: Replies, streamed: bool) -> Response:
        if streamed:
            return self.stream(replies)

        def whole(events: Step) -> Content:
            list(self._items(events))
            return Content(encoded(self.whole()))

        return await call.run(whole, await replies.all())

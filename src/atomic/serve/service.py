"""Answers requests: admits them, runs them, and passes the doubtful ones to a larger model."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from typing import NamedTuple

from atomic.model import Model
from atomic.serve import confidence
from atomic.serve.choices import Json
from atomic.serve.completions import CHAT, Completion
from atomic.serve.failures import Refusal
from atomic.serve.metrics import Metrics
from atomic.serve.scheduler import Job, Scheduler
from atomic.serve.upstream import Upstream


class Named(NamedTuple):
    model: Model
    name: str


class Limits(NamedTuple):
    slots: int
    queue: int  # requests, beyond as many as there are slots
    reply_tokens: int | None


class Escalation(NamedTuple):
    to: Named | Upstream
    threshold: float


class Service:
    """Used on the event loop. Templates, tokenizers and grammars run on its worker threads."""

    def __init__(self, served: Named, limits: Limits, escalation: Escalation | None) -> None:
        self.served, self._limits, self._escalation = served, limits, escalation
        self.metrics = Metrics()
        self.scheduler = Scheduler(limits.slots, self.metrics.count)
        self.metrics.running.set_function(self.scheduler.running_count)
        self.metrics.waiting.set_function(self.scheduler.waiting_count)
        self._admitted = 0

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._admitted >= self._limits.slots + self._limits.queue:
            raise Refusal(429, "the queue is full; try again, or raise --max-queue", "queue_full")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def _prepared(self, by: Named, url: str, body: Json, scored: bool = False) -> Completion:
        most = self._limits.reply_tokens
        return await asyncio.to_thread(
            Completion, by.model, url, body, name=by.name, most_tokens=most, scored=scored
        )

    def _running(
        self, by: Named, completion: Completion, streamed: bool
    ) -> AbstractContextManager[Job]:
        return self.scheduler.running(Job(by.model.engine, completion.generations, streamed))

    async def _finish(self, by: Named, completion: Completion) -> None:
        with self._running(by, completion, streamed=False) as job:
            while not await job.progress():
                pass

    async def _answer(self, by: Named, url: str, body: Json) -> AsyncGenerator[list[Json]]:
        completion = await self._prepared(by, url, body)
        if not completion.request.stream:
            await self._finish(by, completion)
            yield [completion.response()]
            return
        opening, ended = completion.chunks(last=False), False
        with self._running(by, completion, streamed=True) as job:
            yield opening
            while not ended:
                ended = await job.progress()
                yield completion.chunks(ended)

    async def _answer_or_escalate(self, body: Json, how: Escalation) -> AsyncGenerator[list[Json]]:
        """Nothing is sent until the small model's reply is judged: a stream cannot be unsaid."""
        completion = await self._prepared(self.served, CHAT, body, scored=how.threshold > 0)
        await self._finish(self.served, completion)
        doubts = (confidence.doubt(each, how.threshold) for each in completion.generations)
        if not (reason := next(filter(None, doubts), None)):
            streamed = completion.request.stream
            yield completion.chunks(last=True) if streamed else [completion.response()]
            return
        self.metrics.escalations.labels(reason).inc()
        if isinstance(how.to, Named):
            async with aclosing(self._answer(how.to, CHAT, body)) as steps:
                async for step in steps:
                    yield step
        else:
            async with aclosing(how.to.answer(body, self.served.name)) as events:
                async for event in events:
                    yield [event]

    async def answer(self, url: str, body: Json) -> AsyncGenerator[list[Json]]:
        """The response, or chunks as they come. Closing it stops the work."""
        # The token ids of a bias would mean something else to another model.
        if self._escalation and url == CHAT and not body.get("logit_bias"):
            steps = self._answer_or_escalate(body, self._escalation)
        else:
            steps = self._answer(self.served, url, body)
        with self._place():
            async with aclosing(steps):
                async for step in steps:
                    yield step

"""What an adapter works with: a `Protocol` holds its routes, and each handler gets a `Call`."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from atomic.generation import End, Event, Failure, Job, Logprob, Reply, Request, reply_of
from atomic.serve.body import Body, Json, encoded
from atomic.serve.confidence import DEFAULT_THRESHOLD, doubt
from atomic.serve.failures import Refusal, error_body, naming
from atomic.serve.models import Models, Served
from atomic.serve.sampling import salt_in

if TYPE_CHECKING:  # batch jobs use the adapters without the server's libraries
    from atomic.serve.admission import Place, Queue
    from atomic.serve.metrics import Metrics
    from atomic.serve.remote import Remote

_RESPONSE_LOGPROBS = 500_000  # at most, since a response holds them in memory

_Result = TypeVar("_Result")

Step = list[tuple[int, Event]]  # new events, each with the number of its reply


class Replies(NamedTuple):
    """The replies to some requests, numbered from 0. Reading them raises a failure."""

    model: str  # the name of the one that answers
    steps: AsyncIterator[Step]

    async def all(self) -> Step:
        return [event async for step in self.steps for event in step]


async def _steps(job: Job, served: Served) -> AsyncIterator[Step]:
    while job.unfinished:
        step = await job.atake()
        for _, event in step:
            if isinstance(event, Failure):
                with naming(served.path, served.name):
                    raise event.error
        yield step


async def _without_text(steps: AsyncIterator[Step]) -> AsyncIterator[Step]:
    async for step in steps:
        yield [
            (number, End("max_tokens", "length", replace(event.usage, completion_tokens=0), []))
            for number, event in step
            if isinstance(event, End)
        ]


def _declining_below(threshold: float | None, request: Request) -> Request:
    return replace(request, options={**request.options, "decline_below": threshold})


async def _replayed(step: Step) -> AsyncIterator[Step]:
    yield step


@dataclass
class Call:
    """One HTTP request, checked and admitted. What it starts ends with it."""

    body: Body  # empty for a GET
    path: dict[str, str]  # the parameters in the route's path
    owner: str  # stands for the API key
    models: Models
    metrics: "Metrics"
    _queue: "Queue"
    _place: "Place"
    _jobs: ExitStack
    query: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def served(self) -> Served:
        """The body's model: one and the same, even if a `pull` changes what its name means."""
        return self.models.find(self.body.get("model", str))

    async def load(self, served: Served | None = None) -> Served:
        """Loads a model, by default the body's, and holds it until the call ends."""
        served = served or self.served
        self._jobs.enter_context(naming(served.path, served.name))
        return await self.models.hold(served, self._jobs)

    async def run(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls `work` on a thread. For whatever takes longer with a longer body."""
        return await self._queue.run(self._place, partial(work, *arguments))

    def _with_servers_threshold(self, request: Request) -> Request:
        if request.messages is None or request.options.get("decline_below") is not None:
            return request
        return _declining_below(self.models.decline_below, request)

    async def _start(self, served: Served, *requests: Request, streamed: bool) -> Replies:
        limit = self.models.token_limit
        if entries := sum(r.n * (r.logprobs + 1) for r in requests if r.logprobs is not None):
            limit = min(limit or _RESPONSE_LOGPROBS, _RESPONSE_LOGPROBS // entries)
        salt = salt_in(self.body)
        own = [
            replace(r, owner=f"{self.owner}/{r.owner or salt}", token_limit=limit) for r in requests
        ]
        if served is not self.models.larger:
            own = list(map(self._with_servers_threshold, own))
        job = await self.run(partial(served.model.submit, *own, streamed=streamed))
        job.backlog = math.inf  # a pause would give its slots away; a stalled reader is dropped
        return Replies(served.name, _steps(self._jobs.enter_context(job), served))

    def _may_escalate(self, request: Request, *others: Request) -> bool:
        # The token ids of a bias would mean something else to another model.
        return not (others or request.messages is None or request.options.get("logit_bias"))

    async def _unless_in_doubt(self, request: Request) -> Replies | None:
        """Waits for the whole replies, since a stream cannot be taken back."""
        models, unasked = self.models, request.logprobs is None
        declines = self.served.model.preparer.params(
            self._with_servers_threshold(request)
        ).decline_below
        given = request.options.get("decline_below"), models.escalate_below, models.decline_below
        threshold = next(
            (each for each in given if each is not None), declines or DEFAULT_THRESHOLD
        )
        if declines:
            scored = _declining_below(threshold, request)
        else:
            scored = replace(request, logprobs=0) if unasked and threshold else request
        replies = await self._start(self.served, scored, streamed=False)
        events = await replies.all()
        for number in range(request.n):
            if reason := doubt([event for of, event in events if of == number], threshold):
                self.metrics.escalations.labels(reason).inc()
                return None
        events = [pair for pair in events if not (unasked and isinstance(pair[1], Logprob))]
        return Replies(replies.model, _replayed(events))

    async def generate(self, *requests: Request, streamed: bool = False) -> Replies:
        """Checks the requests and queues them. Unless `streamed`, steps come as replies end."""
        served = self.served
        if isinstance(larger := self.models.larger, Served) and self._may_escalate(*requests):
            if replies := await self._unless_in_doubt(*requests):
                return replies
            # A threshold suits one model, so the larger keeps its own.
            served, requests = larger, (_declining_below(None, requests[0]),)
        return await self._start(served, *requests, streamed=streamed)

    async def generate_or_relay(self, *requests: Request, streamed: bool) -> "Replies | Remote":
        """As `generate`, for a body in OpenAI's form: may return the server to relay it to."""
        larger = self.models.larger
        if larger and not isinstance(larger, Served) and self._may_escalate(*requests):
            return await self._unless_in_doubt(*requests) or larger
        return await self.generate(*requests, streamed=streamed)

    async def generate_or_prefill(self, *requests: Request, streamed: bool) -> Replies:
        """As `generate`, but a request for no tokens leaves its prompt in the prefix cache."""
        if requests[0].options.get("max_tokens") != 0:
            return await self.generate(*requests, streamed=streamed)
        ones = [replace(each, options={**each.options, "max_tokens": 1}) for each in requests]
        replies = await self._start(self.served, *ones, streamed=False)
        return Replies(replies.model, _without_text(replies.steps))

    async def count(self, request: Request) -> int:
        """Returns the length of a request's prompt, in tokens."""
        return len((await self.run(self.served.model.preparer.prompt, request)).ids)

    async def reply(self, request: Request) -> Reply:
        """Returns the whole reply to a request for one."""
        return reply_of(event for _, event in await (await self.generate(request)).all())


class Content(NamedTuple):
    """A response that is not JSON, or is encoded already."""

    data: bytes
    media_type: str = "application/json"


class Framing(NamedTuple):
    """How a protocol writes a stream. An error in mid-stream is an item, and then the last."""

    media_type: str
    frame: Callable[[Json], bytes]
    ending: bytes = b""


SERVER_SENT_EVENTS = Framing(
    "text/event-stream; charset=utf-8",
    lambda item: b"data: %s\n\n" % encoded(item),
    b"data: [DONE]\n\n",
)
NAMED_EVENTS = Framing(
    SERVER_SENT_EVENTS.media_type,
    lambda item: b"event: %s\ndata: %s\n\n" % (item["type"].encode(), encoded(item)),
)

Response = Json | Content | AsyncGenerator[Json, None]
Handler = Callable[[Call], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    public: bool  # needs no API key
    loads: bool  # a POST's model, before the handler runs


@dataclass
class Protocol:
    error_body: Callable[[Refusal], Json] = error_body
    framing: Framing = SERVER_SENT_EVENTS
    routes: list[Route] = field(default_factory=list)

    def route(
        self, method: str, path: str, public: bool = False, loads: bool = True
    ) -> Callable[[Handler], Handler]:
        """Registers a handler. A POST goes through the queue, and has a JSON object as its body."""

        def register(handler: Handler) -> Handler:
            self.routes.append(Route(method, path, handler, public, loads))
            return handler

        return register

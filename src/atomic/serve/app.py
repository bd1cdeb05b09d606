"""The way of every request: its route, access, the queue, the handler, and the response."""

import asyncio
from contextlib import ExitStack, aclosing, suppress
from importlib import import_module

from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from atomic.serve.access import Access
from atomic.serve.admission import Place, Queue
from atomic.serve.body import Body, encoded, parse
from atomic.serve.failures import Refusal, not_offered, refusal_of
from atomic.serve.metrics import Metrics
from atomic.serve.models import Models
from atomic.serve.protocol import Call, Content, Protocol, Response, Route
from atomic.serve.protocols import PROTOCOLS

STALL_SECONDS = 30  # a reader that takes nothing for so long is dropped

_PIECE_BYTES = 64 << 10  # of a response, so that no more waits for a reader outside the queue
_CLIENT_LEFT = 499  # as nginx counts it
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_HEADERS_BY_STATUS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    501: {"x-should-retry": "false"},  # OpenAI's clients would retry, as for any 5xx
}
# Routes of other servers, by the first word of the path after /v1.
_NOT_OFFERED = {
    *("audio", "images", "videos", "realtime", "moderations", "files", "uploads", "batches"),
    *("fine_tuning", "assistants", "threads", "vector_stores", "conversations"),
}


class _Writer:
    """Sends one response, in a protocol's form."""

    def __init__(self, send: Send, protocol: Protocol) -> None:
        self._send, self._protocol = send, protocol
        self._streaming = False
        self.status = 0  # once the response has begun
        self.headers: dict[str, str] = {}

    async def _begin(self, status: int, media_type: str, more: dict[str, str]) -> None:
        headers = self.headers | _HEADERS_BY_STATUS.get(status, {}) | more
        pairs = [
            (k.encode(), v.encode()) for k, v in [("content-type", media_type), *headers.items()]
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
        self.status = status

    async def _write(self, data: bytes, last: bool) -> None:
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = {"body": data[start:end], "more_body": not last or end < len(data)}
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._send({"type": "http.response.body", **piece})
            except TimeoutError:
                raise ClientDisconnect from None

    async def respond(self, response: Response, status: int = 200) -> None:
        if isinstance(response, dict):
            response = Content(encoded(response))
        if isinstance(response, Content):
            length = {"content-length": str(len(response.data))}
            await self._begin(status, response.media_type, length)
            return await self._write(response.data, last=True)
        framing = self._protocol.framing
        async with aclosing(response):
            item = await anext(response, None)  # an error until here gets its own status
            await self._begin(status, framing.media_type, _STREAM_HEADERS)
            self._streaming = True
            while item is not None:
                await self._write(framing.frame(item), last=False)
                item = await anext(response, None)
        return await self._write(framing.ending, last=True)

    async def refuse(self, refusal: Refusal) -> None:
        body = self._protocol.error_body(refusal)
        if not self.status:
            await self.respond(body, refusal.status)
        elif self._streaming:
            await self._write(self._protocol.framing.frame(body), last=True)
        self.status = refusal.status


class App:
    """An ASGI application. It admits so many requests at once as it has `places`."""

    def __init__(self, models: Models, access: Access, places: int) -> None:
        self._models, self._access = models, access
        self._metrics = Metrics(models)
        self._queue = Queue(places)
        protocols = [import_module(f"atomic.serve.protocols.{name}").protocol for name in PROTOCOLS]
        self._routes: list[tuple[routing.Route, Route, Protocol]] = [
            (routing.Route(route.path, route.handler, methods=[route.method]), route, protocol)
            for protocol in protocols
            for route in protocol.routes
        ]

    def _find(self, scope: Scope) -> tuple[Route | None, Protocol]:
        """Returns the route, or else one with that path and another method."""
        found: tuple[Route | None, Protocol] = None, Protocol()
        for pattern, route, protocol in self._routes:
            match, parameters = pattern.matches(scope)
            if match is routing.Match.FULL:
                scope["path_params"] = parameters["path_params"]
                return route, protocol
            if match is routing.Match.PARTIAL:
                found = route, protocol
        return found

    async def _answer(self, request: Request, route: Route | None, writer: _Writer) -> None:
        self._access.check_sender(request.headers)
        owner = "" if route and route.public else self._access.owner(request.headers)
        if not route:
            word = request.scope["path"].removeprefix("/v1").strip("/").partition("/")[0]
            if word in _NOT_OFFERED:
                raise not_offered(word, "it generates text, at /v1/chat/completions")
            raise Refusal(404, "there is no such route; an OpenAI client's base URL ends in /v1")
        if route.method != request.method.replace("HEAD", "GET"):
            writer.headers["allow"] = route.method
            raise Refusal(405, f"this route takes {route.method}")
        with ExitStack() as held:
            queue, place, body = self._queue, Place(), Body({})
            if route.method == "POST":
                place = held.enter_context(queue.place())
                declared = int(request.headers.get("content-length", 0))
                data = await queue.read(place, request.stream(), declared)
                watch = asyncio.create_task(_cancel_if_left(request, asyncio.current_task()))
                held.callback(watch.cancel)
                body = await queue.run(place, lambda: parse(data))
                data.clear()
            path, query = request.path_params, request.query_params
            call = Call(body, path, owner, self._models, self._metrics, queue, place, held, query)
            if not route.public and route.path != "/metrics":
                await self._models.refresh(body.fields.get("model"))
            if route.method == "POST" and route.loads:
                await call.load()
            await writer.respond(await route.handler(call))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, protocol = self._find(scope)
        request, writer, status = Request(scope, receive), _Writer(send, protocol), _CLIENT_LEFT
        with suppress(ClientDisconnect):
            try:
                await self._answer(request, route, writer)
            except ClientDisconnect:
                raise
            except asyncio.CancelledError as reason:
                if reason.args == (_CLIENT_LEFT,):
                    raise ClientDisconnect from None
                await writer.refuse(Refusal(503, "the server is stopping; send the request again"))
            except Exception as error:
                await writer.refuse(refusal_of(error))
            status = writer.status
        # Never the client's own words, of which there could be no end.
        self._metrics.requests.labels(route.path if route else "other", status).inc()


async def _cancel_if_left(request: Request, task: "asyncio.Task[object] | None") -> None:
    await request.receive()  # with the body read, the only message left says that
    if task:
        task.cancel(_CLIENT_LEFT)

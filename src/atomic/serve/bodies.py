"""JSON on the wire, within limits."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from atomic.errors import AtomicError
from atomic.serve.choices import Json
from atomic.serve.failures import Refusal, reported, status_and_body

MOST_BYTES = 8 << 20
MOST_NESTING = 64

_UPLOAD_SECONDS = 60
_STALL_SECONDS = 30  # a reader that takes nothing for so long is dropped, with its backlog
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    501: {"X-Should-Retry": "false"},  # OpenAI's clients would retry, as for any 5xx
}


async def read(request: Request) -> bytes:
    too_large = Refusal(
        413, f"the body is over {MOST_BYTES >> 20} MiB; send less", "body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body took over {_UPLOAD_SECONDS} s; send it again") from None
    return bytes(data)


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse(data: bytes) -> Json:
    too_deep = Refusal(400, f"the body is nested over {MOST_NESTING} levels deep; flatten it")
    try:
        body = json.loads(data, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON ({error}); correct it") from None
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    level = [body]
    for _ in range(MOST_NESTING):
        inner = (x for outer in level for x in (outer.values() if type(outer) is dict else outer))
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return body
    raise too_deep


def _encoded(value: object) -> bytes:
    """As ASCII: some clients split lines at Unicode's separators, and errors quote broken text."""
    return json.dumps(value, separators=(",", ":")).encode()


class Whole(JSONResponse):
    def render(self, content: object) -> bytes:
        return _encoded(content)


def failure(error: Exception) -> Whole:
    status, body = status_and_body(error if isinstance(error, AtomicError) else reported(error))
    return Whole(body, status, _HEADERS_BY_STATUS.get(status))


class EventStream(Response):
    """Server-Sent Events. An error before the first gets its own status; a later one, an event."""

    def __init__(self, steps: AsyncGenerator[list[Json]]) -> None:
        self._steps = steps
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[bytes], more: bool = True) -> None:
            body = b"".join(b"data: %s\n\n" % event for event in events)
            async with asyncio.timeout(_STALL_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._steps) as steps:
            first = await anext(steps, list[Json]())
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await write(list(map(_encoded, first)))
                async for step in steps:
                    await write(list(map(_encoded, step)))
                ending = b"[DONE]"
            except TimeoutError:
                return
            except Exception as error:
                ending = bytes(failure(error).body)
        await write([ending], more=False)

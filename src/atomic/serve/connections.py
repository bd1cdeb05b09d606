"""Closes connections that bring no request. Uvicorn would wait for ever for a request's headers."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

IDLE_SECONDS = 75  # longer than clients keep a connection, so that it is they who close it


class _Deadline:
    """Runs while a connection has no request under way, whatever bytes trickle in."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._requests = transport, 0
        self._timer: asyncio.TimerHandle | None = None
        self.count(0)

    def count(self, change: int) -> None:
        self._requests += change
        if self._timer:
            self._timer.cancel()
        if not self._requests:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._transport.abort)


_deadlines: dict[object, _Deadline] = {}  # by the addresses of both ends


class Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        ends = map(transport.get_extra_info, ("sockname", "peername"))
        self._ends, self._idle = tuple(end and end[:2] for end in ends), _Deadline(transport)
        _deadlines[self._ends] = self._idle

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.count(1)  # stops it for good
        _deadlines.pop(self._ends, None)
        super().connection_lost(error)


def watched(app: ASGIApp) -> ASGIApp:
    """Returns the app, with the deadline of a `Connection` held back during each request."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if not (deadline := _deadlines.get((scope["server"], scope["client"]))):
            return await app(scope, receive, send)  # its client has left already
        deadline.count(1)
        try:
            return await app(scope, receive, send)
        finally:
            deadline.count(-1)

    return answer

"""What every request passes through, before and around its route."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from atomic.serve import bodies
from atomic.serve.access import Access
from atomic.serve.metrics import Metrics

_CLIENT_LEFT = 499  # as nginx counts it


class Gate:
    """Checks the caller, reads the body into `request.state.data`, and gives errors their shape."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._app(scope, receive, send))
        # With the body read, the only message left is that the exchange is over.
        over = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, over], return_when=asyncio.FIRST_COMPLETED)
        finally:
            over.cancel()
            work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, outcome = Request(scope, receive), 0, _CLIENT_LEFT

        async def noting(message: Message) -> None:
            nonlocal status, outcome
            await send(message)
            if "status" in message:
                status = message["status"]
            elif not message.get("more_body"):
                outcome = status

        try:
            self._access.check_sender(request.headers)
            if scope["path"] != "/health":
                self._access.check_key(request.headers)
            request.state.data = await bodies.read(request)
            await self._while_connected(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not status:
                await bodies.failure(error)(scope, receive, noting)
        route = getattr(scope.get("route"), "path", "other")  # never the client's own words
        self._metrics.requests.labels(route, outcome).inc()

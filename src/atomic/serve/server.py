"""Listening, and stopping well."""

import asyncio
import logging
import signal
import socket
import sys

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from atomic.errors import InputError
from atomic.serve.access import Access
from atomic.serve.app import App
from atomic.serve.connections import IDLE_SECONDS, Connection, watched
from atomic.serve.models import Models

FAREWELL_SECONDS = 25  # for the accepted requests, after SIGTERM; Kubernetes kills at 30

_SWITCH_SECONDS = 0.001  # the scheduler waits so long for the GIL while a prompt is tokenized


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"cannot listen on {host} port {port}: {reason}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_news(record: logging.LogRecord) -> bool:
    """Dropping a stalled reader is no error."""
    return "without completing response" not in str(record.msg)


class Server(uvicorn.Server):
    """From the moment it is made, SIGTERM lets the running replies finish."""

    def __init__(self, models: Models, access: Access, places: int) -> None:
        app: ASGIApp = App(models, access, places)
        if access.origins:  # outside the app: a browser asks leave without the key
            app = CORSMiddleware(
                app,
                access.origins,
                allow_methods=["GET", "HEAD", "POST", "DELETE"],
                allow_headers=["*"],
            )
        config = uvicorn.Config(
            watched(app),
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=FAREWELL_SECONDS,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        # Uvicorn raises the signal again once it has stopped; this makes that a clean exit.
        signal.signal(signal.SIGTERM, self.handle_exit)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await asyncio.sleep(0.1)  # the requests that it has cancelled tell their clients why

    def run_on(self, listener: socket.socket) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        asyncio.run(self.serve([listener]))

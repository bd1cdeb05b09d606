"""A server process on a loopback port, and a client light enough to share its cores."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

_HOST = "127.0.0.1"
_PATIENCE = 600  # seconds


class Served(NamedTuple):
    port: int

    @contextmanager
    def sent(self, path: str, body: object = None) -> Iterator[http.client.HTTPConnection]:
        """Leaving the block hangs up."""
        with closing(http.client.HTTPConnection(_HOST, self.port, _PATIENCE)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, {"Content-Type": "application/json"})
            yield connection

    @contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        with self.sent(path, body) as connection, connection.getresponse() as response:
            yield response

    def usage(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Reads a reply to its end, and parses no more of it than that."""
        with self.request(path, body | {"stream_options": {"include_usage": True}}) as response:
            last = data = response.read()
        if response.status != 200 or (body.get("stream") and not data.endswith(b"[DONE]\n\n")):
            raise ValueError(f"status {response.status}: {data[-200:]!r}")
        if body.get("stream"):
            last = data.rsplit(b"\n\n", 3)[-3].removeprefix(b"data: ")
        usage: dict[str, Any] = json.loads(last)["usage"]
        return usage

    def metric(self, name: str) -> float:
        with self.request("/metrics") as response:
            lines = response.read().decode().splitlines()
        return next((float(x.split()[1]) for x in lines if x.startswith(f"{name} ")), float("nan"))

    def is_ready(self) -> bool:
        with suppress(OSError), self.request("/health") as response:
            return response.status == 200
        return False


def atomic_serve(threads: int | None, *words: object) -> list[str]:
    flags = ("-t", threads) if threads else ()
    return [sys.executable, "-m", "atomic.cli", "serve", *map(str, (*words, *flags))]


@contextmanager
def serving(command: list[str]) -> Iterator[Served]:
    """`command` takes --host and --port, as Atomic and llama-server both do."""
    with socket.create_server((_HOST, 0)) as probe:
        served = Served(probe.getsockname()[1])
    command = [*command, "--host", _HOST, "--port", str(served.port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            while not served.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} failed: {log.read()[-500:]!r}")
                time.sleep(0.1)
            yield served
        finally:
            process.kill()

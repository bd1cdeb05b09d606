"""Starts a private Ray, or joins a cluster."""

import logging
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from atomic.errors import InputError, needs_extra

PRIVATE = "local"

_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+)\]?:(\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 10

# Ray reads these as it is imported, and its processes inherit them.
_WHEN_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds every port to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or workers would install packages
    "RAY_AUTH_MODE": "token",  # keeps out the machine's other users
}


def check(address: str) -> None:
    """Finds what it can without importing Ray, which retries a wrong address for minutes."""
    found = _HOST_AND_PORT.fullmatch(address)
    if address not in (PRIVATE, "auto") and not (found and 0 < int(found[2]) < 2**16):
        raise InputError(
            f"{address!r} is no address for --ray; give the head's HOST:PORT, or auto, or none"
        )
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise InputError(needs_extra("--ray", "ray"))
    if found:
        try:
            socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise InputError(f"no Ray answers at {address} ({error}); check the address") from None


def _start(cpus: int, **settings: Any) -> None:
    os.environ.update(_WHEN_PRIVATE)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS"):
        os.environ.pop(name, None)
    import ray

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # which asks three clouds' metadata services where it runs. No setting stops that, so the
    # process is left out. Should Ray rename the method, this fails rather than start it.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            PRIVATE,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # a TPU that Ray finds is looked up in the metadata too
            include_dashboard=False,
            **settings,
        )


@contextmanager
def connected(address: str, cpus: int) -> Iterator[None]:
    """`cpus` is the size of a private Ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        if address == PRIVATE:
            _start(cpus, **quiet)
        import ray

        if address != PRIVATE:
            ray.init(address, **quiet)
    except Exception as error:  # Ray raises all kinds, the base class among them
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot use Ray ({reason}); check it, or leave out --ray") from None
    signal.signal(signal.SIGTERM, on_termination)
    try:
        yield
    finally:
        ray.shutdown()

"""Joins a Ray cluster that the user has started.

Atomic starts none: a Ray head asks three clouds' metadata services where it runs, even with the
dashboard and usage statistics off, and no public setting stops that.
"""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from atomic.errors import InputError, needs_extra

_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+)\]?:(\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 10
_CURE = "start one with `ray start --head`, or leave out --ray, which uses every core here"


def checked(address: str) -> str:
    """Returns the address to join. Ray itself would retry a wrong one for minutes."""
    if address == "auto":  # Ray would read the variable too, and start a head for "local"
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "local":
        raise InputError(f"Atomic does not start a Ray; {_CURE}")
    found = _HOST_AND_PORT.fullmatch(address)
    if address != "auto" and not (found and 0 < int(found[2]) < 2**16):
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
    return address


@contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises all kinds, the base class among them
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise InputError(f"cannot join a Ray ({reason}); {_CURE}") from None
    signal.signal(signal.SIGTERM, on_termination)
    try:
        yield
    finally:
        ray.shutdown()

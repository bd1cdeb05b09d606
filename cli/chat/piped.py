"""Reads standard input as a document."""

import os
import stat
import sys
import threading

from atomic.cli import terminal
from atomic.errors import InputError
from atomic.store import files

_QUIET_SECONDS = 1
_WAITING = "waiting for the end of the piped input; --no-stdin leaves it unread"


def is_offered() -> bool:
    """Whether it is a pipe or a file, and not a device: a terminal, or what `nohup` leaves."""
    return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)


def text(encoding: str | None) -> str:
    notice = threading.Timer(_QUIET_SECONDS, terminal.say, (_WAITING, terminal.DIM))
    try:
        if sys.stderr.isatty() and not sys.stdin.isatty():
            notice.start()
        data = files.read_all(sys.stdin.buffer, "the input")
    except OSError as error:
        raise InputError(f"cannot read the input: {error.strerror}; give --no-stdin") from None
    finally:
        notice.cancel()
    return files.decode_text(data, "the input", encoding).removesuffix("\n")

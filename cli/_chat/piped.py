"""Standard input, which beside `-p` may be a document, or a pipe that nobody will ever write to."""

import os
import select
import stat
import sys

from atomic import _files
from atomic.cli import _terminal

_WAIT_SECONDS = 5


def is_offered(prompt: str) -> bool:
    from atomic import _os

    descriptor = sys.stdin.fileno()
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0  # or it is a `while read` loop's
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    # A parent that was not given the prompt, as `timeout` is, may be reading the pipe itself.
    parent = _os.parent_sharing_input()
    if parent and not {prompt, f"-p{prompt}", f"--prompt={prompt}"} & set(parent):
        if select.select([descriptor], [], [], 0)[0]:
            _terminal.say("note: the pipe is the calling program's too; --stdin reads it anyway")
        return False
    if select.select([descriptor], [], [], _WAIT_SECONDS)[0]:
        return True
    _terminal.say(
        f"note: nothing came through the pipe in {_WAIT_SECONDS} s, so the prompt is answered "
        "without it; --stdin waits for it, and --no-stdin never does"
    )
    return False


def text() -> str:
    return _files.decode_text(sys.stdin.buffer.read(), "the input").removesuffix("\n")

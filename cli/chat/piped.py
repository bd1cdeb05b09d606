"""Standard input, which beside `-p` may be a document, or a pipe that nobody will ever write to."""

import os
import stat
import sys

from atomic import platform
from atomic.cli import terminal
from atomic.store import files

_WAIT_SECONDS = 5


def is_offered(prompt: str) -> bool:
    descriptor = sys.stdin.fileno()
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0  # or it is a `while read` loop's
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    # A parent that was not given the prompt, as `timeout` is, may be reading the pipe itself.
    parent = platform.parent_sharing_input()
    if parent and not {prompt, f"-p{prompt}", f"--prompt={prompt}"} & set(parent):
        if platform.has_input(descriptor, 0):
            terminal.say("note: the pipe is the calling program's too; --stdin reads it anyway")
        return False
    if platform.has_input(descriptor, _WAIT_SECONDS):
        return True
    terminal.say(
        f"note: nothing came through the pipe in {_WAIT_SECONDS} s, so the prompt is answered "
        "without it; --stdin waits for it, and --no-stdin never does"
    )
    return False


def text() -> str:
    data = files.read_all(sys.stdin.buffer, "the input")
    return files.decode_text(data, "the input").removesuffix("\n")

"""Maps, terminals and signals on Linux and macOS."""

import mmap
import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

assert sys.platform != "win32"

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)  # besides Ctrl-C


def map_memory(size: int, huge: bool) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux" and huge:
        with suppress(OSError):  # a kernel without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def keep_freed_memory() -> None:
    """Asks the C library not to give it back to the system. Only glibc listens."""
    import ctypes

    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)


def use_one_heap() -> None:
    """glibc would give each new thread a heap, whose end `return_freed_memory` cannot reach."""
    import ctypes

    arena_max = -8
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(arena_max, 1)


def return_freed_memory() -> None:
    """Asks the C library to give it back to the system now. Only glibc needs asking."""
    import ctypes

    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))


def let_go(file: mmap.mmap, start: int, size: int) -> None:
    """Takes part of a mapped file out of this process's memory; it is read again on demand."""
    first = start - start % mmap.PAGESIZE
    with suppress(OSError):  # locked memory stays, which is harmless
        file.madvise(mmap.MADV_DONTNEED, first, start + size - first)


def set_up_terminal() -> None:
    """It needs nothing here."""


@contextmanager
def no_echo(terminal: int) -> Iterator[None]:
    with ExitStack() as undo:
        with suppress(OSError, termios.error):
            if os.tcgetpgrp(terminal) == os.getpgrp():  # a background job would be stopped
                before, modes = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
                modes[3] &= ~termios.ECHO
                termios.tcsetattr(terminal, termios.TCSANOW, modes)
                undo.enter_context(suppress(termios.error))  # the terminal may be gone by then
                undo.callback(termios.tcsetattr, terminal, termios.TCSANOW, before)
        yield


def kill_group(leader: int) -> None:
    """A process that was started with `start_new_session`, and its children."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)

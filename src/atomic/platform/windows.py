"""Cores, memory and the console on Windows."""

import ctypes
import io
import mmap
import msvcrt
import os
import platform
import signal
import struct
import sys
import winreg
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import byref, c_size_t, c_ulong, c_void_p

assert sys.platform == "win32"

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)

_kernel32 = ctypes.WinDLL("kernel32")
_THIS_PROCESS = c_void_p(-1)


def _cores() -> Iterator[tuple[int, int, int]]:
    """Each one's efficiency class (higher is faster), mask of CPUs, and processor group."""
    by_core, size = 0, c_ulong(0)
    _kernel32.GetLogicalProcessorInformationEx(by_core, None, byref(size))
    records, at = ctypes.create_string_buffer(size.value), 0
    if _kernel32.GetLogicalProcessorInformationEx(by_core, records, byref(size)):
        while at < size.value:
            length, efficiency, mask, group = struct.unpack_from("<4xIxB22xQH", records, at)
            yield efficiency, mask, group
            at += length


def default_threads() -> int:
    ours, every = c_size_t(0), c_size_t(0)
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(ours), byref(every))
    allowed = -1 if ours.value in (0, every.value) else ours.value
    classes = [efficiency for efficiency, mask, group in _cores() if mask & allowed and not group]
    return classes.count(max(classes)) if classes else 1


def cpu_name() -> str:
    place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    return platform.machine()


def available_memory() -> float:
    import psutil

    return float(psutil.virtual_memory().available)


def peak_rss() -> int:
    import psutil

    return int(psutil.Process().memory_info().peak_wset)


def map_memory(size: int, huge: bool) -> mmap.mmap:
    """Large pages would need a privilege that users do not have."""
    return mmap.mmap(-1, size)


def keep_freed_memory() -> None:
    """The heap has no such setting."""


def use_one_heap() -> None:
    """There is only one."""


def return_freed_memory() -> None:
    """The heap does so by itself."""


def let_go(file: mmap.mmap, start: int, size: int) -> None:
    """Unlocking pages that were never locked takes them out of the working set."""
    import numpy as np

    part = np.frombuffer(file, np.uint8)[start : start + size]
    _kernel32.VirtualUnlock(c_void_p(part.ctypes.data), c_size_t(part.size))


def set_up_terminal() -> None:
    """Has a console obey escape sequences, and pipes and files get UTF-8."""
    escapes, mode = 0x4, c_ulong(0)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
            with suppress(OSError):
                handle = c_void_p(msvcrt.get_osfhandle(stream.fileno()))
                is_console = _kernel32.GetConsoleMode(handle, byref(mode))
                obeys = is_console and _kernel32.SetConsoleMode(handle, mode.value | escapes)
                if stream.isatty() and not obeys:  # an old console, or NUL
                    os.environ["TERM"] = "dumb"


def no_echo(terminal: int) -> AbstractContextManager[None]:
    """A console echoes only while a line is read."""
    return nullcontext()


def kill_group(leader: int) -> None:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(leader)
        for member in (*process.children(recursive=True), process):
            member.kill()

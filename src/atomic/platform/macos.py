"""Cores and memory on macOS."""

import ctypes
import resource
import sys

assert sys.platform == "darwin"


def _sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    call = ctypes.CDLL(None).sysctlbyname
    failed = call(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def default_threads() -> int:
    cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    return max(1, int.from_bytes(cores, "little"))


def cpu_name() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")


def available_memory() -> float:
    """By the share that `memory_pressure` reports, which counts what can be compressed."""
    total, percent = (
        int.from_bytes(_sysctl(name), "little")
        for name in ("hw.memsize", "kern.memorystatus_level")
    )
    return total * percent / 100 or float("inf")


def peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

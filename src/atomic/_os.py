"""Everything in Python that depends on the operating system: cores, names, and memory maps."""

import math
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from atomic._errors import StorageError

HUGE_PAGE = 2 << 20


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    import subprocess

    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _cpu_list(text: str) -> set[int]:
    """Linux's spelling of a set of CPUs, such as `0-3,8`."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def performance_cores(cpus: set[int], root: Path) -> int:
    """How many physical cores the CPUs lie on, leaving out efficiency cores if there are others."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    capacity = {cpu: int(_read(folders[cpu] / "cpu_capacity") or 1) for cpu in cpus}
    fast = cpus & _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) or {
        cpu for cpu in cpus if capacity[cpu] >= 0.6 * max(capacity.values())
    }
    return len({_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Those of this process's control groups, and of all above them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def cgroup_quota(root: Path) -> float:
    """How many CPUs' worth of time this process's control groups allow it."""
    quota = math.inf
    for folder in _cgroup_folders(root, "cpu"):
        version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        allowed, period = _read(folder / "cpu.max").split() or version_1
        if allowed.isdigit() and period.isdigit():
            quota = min(quota, int(allowed) / int(period))
    return quota


def default_threads() -> int:
    if sys.platform == "linux":
        root = Path("/")
        cores = performance_cores(os.sched_getaffinity(0), root)
        return max(1, int(min(cores, cgroup_quota(root))))
    return int(_sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    first_cpu = _read(Path("/proc/cpuinfo")).split("\n\n")[0]
    fields = {k.strip(): v.strip() for k, _, v in (r.partition(":") for r in first_cpu.split("\n"))}
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:  # virtual machines often give the brand alone
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def available_memory(root: Path = Path("/")) -> float:
    """The bytes that this process could take without being killed; infinite where unknown."""
    found = [math.inf]
    for line in _read(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            found.append(int(line.split()[1]) * 1024)
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
        if limit.isdigit():  # cached files do not count, since the system takes them back
            found.append(int(limit) - int(used.get("anon") or used.get("total_rss") or 0))
    return min(found)


def peak_rss() -> int:
    """The most bytes that this process has had in memory."""
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):  # unlike getrusage, this leaves out the parent's peak
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def parent_sharing_input() -> list[str] | None:
    """The parent's command line, if it is known to have this process's standard input."""
    parent = Path(f"/proc/{os.getppid()}")
    with suppress(OSError):
        if os.path.samestat((parent / "fd/0").stat(), os.fstat(0)):
            return os.fsdecode((parent / "cmdline").read_bytes()).split("\0")
    return None


def allocate(size: int, huge: bool = False) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes, which cost memory only once touched."""
    slack = HUGE_PAGE if huge else 1
    try:
        region = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise StorageError(
            f"the system refused {size / 1e6:,.0f} MB of memory; free some, "
            "use a shorter context, or run from the file with --no-pack"
        ) from None
    if huge and sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % slack
    return memory[start : start + size]


def let_go(file: mmap.mmap, start: int, size: int) -> None:
    """Takes part of a mapped file out of this process's memory; it is read again on demand."""
    first = start - start % mmap.PAGESIZE
    with suppress(OSError):  # locked memory stays, which is harmless
        file.madvise(mmap.MADV_DONTNEED, first, start + size - first)

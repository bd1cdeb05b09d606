"""Cores and memory on Linux, from /proc and /sys."""

import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

assert sys.platform != "win32" and sys.platform != "darwin"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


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
    root = Path("/")
    cores = performance_cores(os.sched_getaffinity(0), root)
    return max(1, int(min(cores, cgroup_quota(root))))


def cpu_name() -> str:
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
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

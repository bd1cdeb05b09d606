"""Cores and memory on Linux, from made-up /sys and /proc trees."""

import math
import os
import sys

import pytest

from atomic import platform

if sys.platform != "linux":
    pytest.skip("Linux alone has these files", allow_module_level=True)

from atomic.platform import linux


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def per_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


HYBRID = per_cpu("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6]) | {
    "sys/devices/cpu_core/cpus": "0-3"
}


@pytest.mark.parametrize(
    ("files", "cpus", "expected"),
    [
        ({}, range(3), 3),
        (per_cpu("topology/thread_siblings_list", ["0,2", "1,3"] * 2), range(4), 2),
        (HYBRID, range(7), 2),
        (HYBRID, [1, 4, 5], 1),
        (HYBRID, [4, 5, 6], 3),
        (per_cpu("cpu_capacity", [400, 400, 400, 870, 1024]), range(5), 2),
    ],
)
def test_performance_cores(tmp_path, files, cpus, expected):
    assert linux.performance_cores(set(cpus), tree(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, math.inf),
        ("0::/a", {"a/cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/outside", {"cpu.max": "100000 100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, math.inf),
        ("2:io:/\n3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": 300, "cpu/a/cpu.cfs_period_us": 100}, 3),
    ],
)
def test_cgroup_quota(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert linux.cgroup_quota(tree(tmp_path, files | {"proc/self/cgroup": groups})) == expected


def test_available_memory_is_the_least_of_the_systems_and_the_groups(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 5000 kB",
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/memory.max": "max",
        "sys/fs/cgroup/a/memory.max": "3000000",
        "sys/fs/cgroup/a/memory.stat": "anon 1000000\nfile 1500000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        assert linux.available_memory(tmp_path) == (
            2e6 if name.endswith("stat") else 3e6 if text == "3000000" else 5000 * 1024
        )


def test_affinity_limits_the_default():
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(before)])
        assert platform.default_threads() == 1
    finally:
        os.sched_setaffinity(0, before)

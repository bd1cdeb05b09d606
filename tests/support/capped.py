"""Runs Python in a process of its own, where a hang or a flood of memory harms no other test."""

import os
import subprocess
import sys
from pathlib import Path

_CAP = """
import resource
with open("/proc/self/statm") as file:
    most = int(file.read().split()[0]) * resource.getpagesize() + {bytes}
resource.setrlimit(resource.RLIMIT_AS, (most, most))
"""


def python(program, *arguments, megabytes=None):
    """Its output. `megabytes` is what it may take after importing the library, on Linux."""
    start = "import sys, atomic, atomic.model, jinja2\n"
    if megabytes and sys.platform == "linux":
        start += _CAP.format(bytes=megabytes << 20)
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-c", start + program, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout

"""The scripts that measure the server."""

import subprocess
import sys

from bench.scripts.confidence import auroc


def test_auroc():
    assert auroc([0.9, 0.8], [0.1]) == 1 and auroc([0.1], [0.9]) == 0
    assert auroc([0.9, 0.5], [0.5, 0.7]) == 0.625


def test_a_short_soak_has_no_failure(tiny_file):
    command = [
        sys.executable,
        "-m",
        "bench.scripts.serving",
        tiny_file(),
        "-t",
        "1",
        "--soak",
        "80",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].split()[:2] == ["80", "0"]

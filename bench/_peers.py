"""Other engines, each run in a process of its own on the same file and threads."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from atomic.bench._speed import Peer, PeerError, Test, Timer

PYTHON_BINDING = "llama-cpp-python"


def _run(command: list[str]) -> float:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
        )
    except OSError as error:
        raise PeerError(f"cannot be started: {error.strerror}") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise PeerError(f"failed with status {done.returncode}: {last_line}")
    try:
        (result,) = json.loads(done.stdout)
        if (speed := float(result["avg_ts"])) > 0:
            return speed
    except (ValueError, KeyError, TypeError):
        pass
    raise PeerError("did not print a speed in llama-bench's JSON")


def peer(name: str, model: Path, threads: int) -> Peer:
    """`name` is the path of a llama-bench program, or PYTHON_BINDING."""
    program = [name]
    if name == PYTHON_BINDING:
        program = [sys.executable, "-m", "atomic.bench._llama_cpp_python"]

    def timers(test: Test) -> dict[str, Timer]:
        prompt, generated = (test.tokens, 0) if test.kind == "pp" else (0, test.tokens)
        flags = {"-m": model, "-t": threads, "-p": prompt, "-n": generated, "-r": 1, "-o": "json"}
        if test.depth:
            flags["-d"] = test.depth
        command = program + [str(word) for flag in flags.items() for word in flag]
        return {f"-fa {flash}": partial(_run, [*command, "-fa", flash]) for flash in "01"}

    return Peer(name, timers)

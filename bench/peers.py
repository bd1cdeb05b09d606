"""Other engines, each run in a process of its own on the same file and threads."""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from atomic import platform
from atomic.bench.workload import Test

# Modules that stand in for llama-bench, with those of its optional flags that they take.
_STAND_INS = {
    "llama-cpp-python": ("atomic.bench.llama_cpp_python", {"-d", "-fa"}),
    "pytorch": ("atomic.bench.pytorch", {"-d"}),
}
_USUAL_FLAGS = {"-d", "-fa"}  # of a program whose help says nothing
_SWITCHES = ("-rtr", "-fa")  # each is tried off and on
_LAUNCHER = [sys.executable, "-I", "-S", str(Path(platform.__file__).with_name("launcher.py"))]


class PeerError(Exception):
    """A peer is missing or failed; this is shown in place of its speed."""


class Timing(NamedTuple):
    tok_s: float
    peak_rss_bytes: int  # of the process, which may have run other tests too
    weight_bytes: int | None  # if they are not the file's


class _Finished(NamedTuple):
    status: int
    output: str
    errors: str
    peak_rss_bytes: int


def _launch(command: list[str], environment: dict[str, str]) -> _Finished:
    with subprocess.Popen(
        _LAUNCHER + command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        env=os.environ | environment,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            platform.kill_group(process.pid)
            raise
    if process.returncode:
        raise PeerError(f"cannot be started: {_last_line(errors)}")
    output, _, figures = output.rstrip().rpartition("\n")
    status, peak = map(int, figures.split())
    return _Finished(status, output, errors, peak)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _timings(done: _Finished, count: int) -> list[Timing]:
    if done.status:
        raise PeerError(f"failed with status {done.status}: {_last_line(done.errors)}")
    with suppress(ValueError, KeyError, TypeError):
        # Each result by itself, in case a build prints lines of its log among them.
        results = map(json.loads, re.findall(r'\{\s*"[^{}]*\}', done.output))
        timings = [
            Timing(float(result["avg_ts"]), done.peak_rss_bytes, result.get("weight_bytes"))
            for result in results
        ]
        if len(timings) == count and all(0 < each.tok_s < math.inf for each in timings):
            return timings
    raise PeerError("did not print a speed in llama-bench's JSON")


class Peer:
    """`name` is a llama-bench program, or that of a stand-in."""

    def __init__(self, name: str, model: Path, threads: int) -> None:
        self.name = name
        self._fixed = ["-m", str(model), "-t", str(threads), "-r", "1", "-o", "json"]
        self._environment: dict[str, str] = {}
        if name in _STAND_INS:
            module, self._flags = _STAND_INS[name]
            self._program = [sys.executable, "-P", "-m", module]
        else:
            self._program = [os.path.expanduser(name)]  # noqa: PTH111 (Path's can raise)
            self._flags = self._flags_in_help()
        if name == "pytorch":
            self._environment = {
                # Or page faults from glibc's allocator would cost more than the arithmetic.
                "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
                "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
                "OPENBLAS_NUM_THREADS": str(threads),  # PyTorch's products on ARM
                "HF_HUB_OFFLINE": "1",
            }

    def _run(self, words: list[str]) -> _Finished:
        if not shutil.which(self._program[0]):
            raise PeerError(
                f"cannot be started: name a llama-bench program, {' or '.join(_STAND_INS)}"
            )
        return _launch(self._program + words, self._environment)

    def _flags_in_help(self) -> set[str]:
        with suppress(PeerError):  # its first test says why
            done = self._run(["--help"])
            if "-m" in (flags := set(re.findall(r"(?m)^\s*(-\w+)", done.output + done.errors))):
                return flags
        return _USUAL_FLAGS

    @property
    def settings(self) -> list[str]:
        choices = [(f"{flag} 0", f"{flag} 1") for flag in _SWITCHES if flag in self._flags]
        return [" ".join(chosen) for chosen in itertools.product(*choices)]

    def lacks(self, test: Test) -> str:
        """Why it cannot do a test, if it cannot."""
        if test.sequences > 1:
            return "cannot time several sequences at once"
        if test.depth and not self._flags & ({"-d", "-gp"} if test.kind == "tg" else {"-d"}):
            return f"cannot time {test.kind} at a depth"
        return ""

    def time(self, tests: list[Test], setting: str) -> list[Timing]:
        """In one process. The tests have one depth, and prompts come first, as in llama-bench."""
        depth = tests[0].depth
        prompts, generated = (
            ",".join(str(test.tokens) for test in tests if test.kind == kind) or "0"
            for kind in ("pp", "tg")
        )
        if depth and "-d" not in self._flags:
            words = ["-p", "0", "-n", "0"]
            words += [word for test in tests for word in ("-gp", f"{depth},{test.tokens}")]
        else:
            words = ["-p", prompts, "-n", generated, *(["-d", str(depth)] if depth else [])]
        return _timings(self._run(self._fixed + words + setting.split()), len(tests))


def short_names(names: list[str]) -> dict[str, str]:
    """The shortest end of each path that tells it from the others."""

    def short(name: str) -> str:
        parts = name.split("/")
        ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
        others = [f"/{other}" for other in ("atomic", *names) if other != name]
        return next((e for e in ends if e and not any(o.endswith(f"/{e}") for o in others)), name)

    return {name: short(name) for name in names}

"""The output of a batch job, which is also its record of progress.

Answers are only ever appended, in the order of the rows, so the whole lines say how far the job
has got. A file beside them, written before the first, says which job they belong to.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from atomic.batch.rows import Row
from atomic.errors import InputError, StorageError
from atomic.store import files

_FORMAT, _VERSION = "atomic-batch", 2

# What a terminal acts on, what some readers take for a line's end, and what UTF-8 cannot hold.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _encoded(answer: dict[str, Any]) -> bytes:
    text = json.dumps(answer, ensure_ascii=False)
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _record_of(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.job")


def _recorded(path: Path) -> tuple[int, dict[str, Any] | None]:
    """Returns the record's version and its job, which is None if there is no record."""
    if not os.path.lexists(path):
        return _VERSION, None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        record = json.loads(files.read_text(path, "utf-8"))
        if record["format"] == _FORMAT:
            if record["version"] <= _VERSION:
                return record["version"], dict(record["job"])
            raise StorageError(f"{path} is of version {record['version']}; upgrade Atomic to go on")
    raise InputError(f"{path} is in the way of this job's record; move it, or name another with -o")


def version_of(output: Path) -> int:
    """Returns the version of the job that has begun this output, or else that of a new job."""
    with suppress(OSError):  # `claimed` says what is wrong with the path
        if output.stat().st_size:
            return _recorded(_record_of(output))[0]
    return _VERSION


class Output:
    def __init__(self, path: Path, file: FileIO, rows: list[Row]) -> None:
        self._path, self._file, self._rows = path, file, rows
        self.done = self.failed = 0
        self.first_failure = ""

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._path} {problem}; delete it, or name another with -o")

    def _count(self, answer: dict[str, Any]) -> None:
        response = answer.get("response")
        if error := (response["body"] if response else answer).get("error"):
            self.first_failure = self.first_failure or f"row {self.done + 1}: {error['message']}"
            self.failed += 1
        self.done += 1

    def _resume(self) -> None:
        """Counts the answers, and drops one that was cut short."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(end := 0)
            for line in lines:
                try:
                    start = _encoded(self._rows[self.done].label).removesuffix(b"}") + b", "
                    torn = not line.endswith(b"\n")
                    if torn and start.startswith(line.rstrip(b"\0")[: len(start)]):
                        break  # a power cut may leave zeros
                    if not line.startswith(start):
                        raise ValueError
                    self._count(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise self._refusal(f"has been changed at line {self.done + 1}") from None
                end += len(line)
        if end < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(end)

    def begin(self, job: dict[str, Any]) -> None:
        _, recorded = _recorded(record := _record_of(self._path))
        if not os.fstat(self._file.fileno()).st_size:
            with files.replacing(record) as temporary:
                text = json.dumps({"format": _FORMAT, "version": _VERSION, "job": job}, indent=1)
                temporary.write_text(f"{text}\n")
        elif recorded is None:
            raise self._refusal(f"exists, and has no {record.name} to resume from")
        elif changed := [key for key in job | recorded if job.get(key) != recorded.get(key)]:
            raise InputError(
                f"{self._path} was begun with another {' and '.join(changed)}; "
                "run it as before, or delete it, or name another with -o"
            )
        else:
            self._resume()

    def add(self, answer: dict[str, Any]) -> None:
        """The answer to the next row."""
        line = _encoded(self._rows[self.done].label | answer) + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
            self._count(answer)
            if self.done == len(self._rows):
                os.fsync(self._file.fileno())
        except OSError as error:
            raise StorageError(
                f"cannot write {self._path}: {error.strerror}; free some space, and run it again"
            ) from None


@contextmanager
def claimed(path: Path, rows: list[Row], job: dict[str, Any]) -> Iterator[Output]:
    """Starts or resumes the output, and keeps other runs away. `job` decides the answers."""
    with files.locked(path):
        try:
            file = FileIO(path, "a+")
        except OSError as error:
            raise StorageError(
                f"cannot write {path}: {error.strerror}; name another with -o"
            ) from None
        with file:
            output = Output(path, file, rows)
            output.begin(json.loads(json.dumps(job)))
            yield output

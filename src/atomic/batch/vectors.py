"""Embeds a file of texts into a .npy file, and resumes after a kill.

Until it is whole the output is OUT.npy.part: a line of JSON that names the job, and then the
vectors so far. They are only ever appended, so its size says how far the job has got.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from atomic.errors import InputError, StorageError
from atomic.model import Model
from atomic.store import files, jsonl

_FORMAT, _VERSION = "atomic-embed", 1
_LONGEST_HEADER = 4096  # bytes
_TOKENS_PER_THREAD = 4096  # between two writes


def _lines(text: str) -> Iterator[tuple[int, str]]:
    start, number = 0, 1
    while start < len(text):
        end = text.find("\n", start) % (len(text) + 1)
        if line := text[start:end].strip():
            yield number, line
        start, number = end + 1, number + 1


def _texts(text: str, path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    """Yields the place and the text of each line that is not blank."""
    if field is None and path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield from ((f"{path}, line {number}", line) for number, line in _lines(text))
        return
    name = (field or "text").lower()
    for number, value in jsonl.values(text, path, json.JSONDecoder()):
        found = jsonl.lower_keys(value).get(name) if isinstance(value, dict) else value
        if not isinstance(found, str):
            raise InputError(
                f"{path}, line {number} has no string {name!r}; add it, or use --field"
            )
        yield f"{path}, line {number}", found


def _resume(part: BinaryIO, path: Path, job: dict[str, Any], row_bytes: int) -> int:
    """Returns how many vectors there are. Drops what a kill or a power cut left of the last."""
    header = json.dumps({"format": _FORMAT, "version": _VERSION, "job": job}).encode() + b"\n"
    part.seek(0)
    if header.startswith(first := part.readline(_LONGEST_HEADER)) and first != header:
        part.truncate(0)
        part.write(header)
        return 0
    recorded = None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        record = json.loads(first)
        if record["format"] == _FORMAT and record["version"] > _VERSION:
            raise StorageError(f"{path} is of version {record['version']}; upgrade Atomic to go on")
        recorded = dict(record["job"]) if record["format"] == _FORMAT else None
    if recorded is None:
        raise InputError(f"{path} is in the way; move it, or name another output with -o")
    if changed := [key for key in job | recorded if job.get(key) != recorded.get(key)]:
        raise InputError(
            f"{path} was begun with another {' and '.join(changed)}; "
            "run it as before, or delete it, or name another output with -o"
        )
    done = 0
    while len(row := part.read(row_bytes)) == row_bytes and row[-8:].strip(b"\0"):
        done += 1
    part.truncate(len(first) + done * row_bytes)
    return done


def _publish(part: BinaryIO, output: Path, shape: tuple[int, int]) -> None:
    with files.replacing(output) as temporary, temporary.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        part.seek(0)
        part.readline()
        while piece := part.read(1 << 20):
            file.write(piece)


def embed_file(
    model: Model,
    source: Path,
    output: Path,
    *,
    encoding: str | None = None,
    field: str | None = None,
    truncate: bool = False,
    dimensions: int | None = None,
    prompt: str | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> tuple[int, int, int]:
    """Returns how many vectors it holds, their width, and how many an earlier run had made."""
    encoder, path = model.encoder, Path(f"{os.path.realpath(output)}.part")
    width = model.embed([], dimensions=dimensions, prompt=prompt).shape[1]
    for needed in (source, model.engine.plan.file.path):
        if files.same_file(needed, output) or files.same_file(needed, path):
            raise InputError(f"{output} would replace {needed}; name another output with -o")
    text = files.read_text(source, encoding, most=float("inf") if source.is_file() else 2**30)
    if not (count := sum(1 for _ in _texts(text, source, field))):
        raise InputError(f"{source} has no texts; write one on each line")
    digest = hashlib.sha256()
    for index, (where, each) in enumerate(_texts(text, source, field)):
        progress("checking", index, count)
        ids = encoder.tokenize(each, where, truncate, prompt).ids
        digest.update(b"%d %s" % (len(ids), ids.tobytes()))
    job = {"model": model.engine.plan.digest, "input": digest.hexdigest(), "dimensions": width}

    with files.locked(output):
        try:
            with path.open("a+b") as part:
                resumed = done = _resume(part, path, job, 4 * width)
                batch, room = [], 0
                for index, (where, each) in enumerate(_texts(text, source, field)):
                    if index >= resumed:
                        batch.append(ids := encoder.tokenize(each, where, truncate, prompt).ids)
                        room += len(ids)
                    if room >= _TOKENS_PER_THREAD * model.engine.threads or index + 1 == count:
                        part.write(model.embed(batch, dimensions=width).astype("<f4").tobytes())
                        part.flush()
                        done, batch, room = done + len(batch), [], 0
                        progress(f"{done:,} of {count:,} texts", done, count)
                if done != count:
                    raise InputError(f"{path} has more vectors than there are texts; delete it")
                _publish(part, output, (count, width))
        except OSError as error:
            raise StorageError(
                f"cannot write {path}: {error.strerror}; free some space, and run it again"
            ) from None
        path.unlink()
    return count, width, resumed

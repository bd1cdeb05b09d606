"""Saved sessions. docs/models.md describes the file."""

import json
import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

import atomic
from atomic import _checks, _files
from atomic._engine import Engine, Feed
from atomic._errors import InputError
from atomic._kernels import native
from atomic._sequence import Sequence

_MAGIC = b"ATOMSESS"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sII")  # magic, version, bytes of JSON
_CHECKSUM = struct.Struct("<I")
_READ_BYTES = 1 << 20


def _arithmetic(engine: Engine) -> str:
    """Names everything besides the model that decides the bits of the state."""
    return f"{engine.isa.name} {atomic.__version__} {native.SOURCE_DIGEST} {engine.plan.variant}"


def _parts(engine: Engine, sequence: Sequence) -> Iterator[bytes | memoryview]:
    header = {
        "model": engine.plan.file.digest,
        "arithmetic": _arithmetic(engine),
        "tokens": len(sequence.tokens),
    }
    text = json.dumps(header).encode()
    yield _PREAMBLE.pack(_MAGIC, _VERSION, len(text)) + text
    yield sequence.tokens.tobytes()
    yield sequence.state.data
    for index in sequence.needed_pages(len(sequence.tokens)):
        yield sequence.clean_page(index).data


def save(engine: Engine, sequence: Sequence, path: Path) -> None:
    if os.path.realpath(path) == os.path.realpath(engine.plan.file.path):
        raise InputError(f"{path} is the model itself; save the session under another name")
    with _files.replacing(path) as temporary, temporary.open("wb") as file:
        checksum = 0
        for part in _parts(engine, sequence):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


def _is_whole(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return file.read() == _CHECKSUM.pack(checksum)


def restore(engine: Engine, path: Path) -> Sequence:
    damaged = InputError(f"the session in {path} is truncated or damaged; start a new session")
    with _files.reading(path) as file:
        preamble = file.read(_PREAMBLE.size)
        if not preamble.startswith(_MAGIC):
            raise InputError(f"{path} is not a saved session; name a file that `save` wrote")
        _, version, header_bytes = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size, b"\0"))
        if version > _VERSION:
            raise InputError(f"{path} is a session of version {version}; upgrade Atomic to open it")
        size = file.seek(0, os.SEEK_END) - _CHECKSUM.size
        if _PREAMBLE.size + header_bytes > size or not _is_whole(file, size):
            raise damaged

        file.seek(_PREAMBLE.size)
        try:
            header = json.loads(file.read(header_bytes))
            model, arithmetic = header["model"], header["arithmetic"]
            count = _checks.whole_number("tokens", header["tokens"], 0, (size - file.tell()) // 4)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise damaged from None
        if model != engine.plan.file.digest:
            raise InputError(f"{path} was saved with another model file; open it with that one")
        tokens = _checks.token_ids(array("i", file.read(4 * count)), engine.plan.vocabulary)
        engine.check_fit(count, f"the session in {path}")

        sequence = Sequence(engine.plan)
        if arithmetic != _arithmetic(engine):
            engine.run([Feed(sequence, tokens, 0)])
            return sequence
        pages = sequence.needed_pages(count)
        if size - file.tell() != sequence.size + len(pages) * engine.plan.page_bytes:
            raise damaged
        sequence.hold(tokens)
        for memory in (sequence.state.view(np.uint8), *(sequence.pages[index] for index in pages)):
            memory[:] = np.frombuffer(file.read(len(memory)), np.uint8)
        return sequence

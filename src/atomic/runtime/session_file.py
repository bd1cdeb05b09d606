"""Saved sessions. docs/models.md describes the file."""

import json
import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from atomic._kernels import native
from atomic.errors import InputError, token_ids, whole_number
from atomic.platform.locks import importing
from atomic.runtime.engine import Engine, Feed
from atomic.runtime.sequence import Sequence
from atomic.store import files, limits

_MAGIC = b"ATOMSESS"
_PLAIN_VERSION, _VERSION = 1, 2  # the second adds what a chat needs
_PREAMBLE = struct.Struct("<8sII")  # magic, version, bytes of JSON
_CHECKSUM = struct.Struct("<I")
_READ_BYTES = 1 << 20


def _arithmetic(engine: Engine) -> str:
    """Names everything besides the model that decides the bits of the state."""
    with importing:
        from importlib.metadata import version

        release = version("atomic-slm")
    return f"{engine.isa.name} {release} {native.SOURCE_DIGEST} {engine.plan.variant}"


def _parts(
    engine: Engine, sequence: Sequence, chat: dict[str, Any] | None
) -> Iterator[bytes | memoryview]:
    header = {
        "model": engine.plan.digest,
        "arithmetic": _arithmetic(engine) + sequence.variant,
        "tokens": len(sequence.tokens),
    }
    snapshots = {} if chat is None else sequence.pinned()
    snapshots.pop(len(sequence.tokens), None)
    if chat is not None:
        header |= {"chat": chat, "snapshots": list(snapshots)}
    text = json.dumps(header).encode()
    if len(text) > limits.HEADER_BYTES or limits.has_too_many_values(text):
        raise InputError("the chat is too long to save; clear it, or some of its branches")
    yield _PREAMBLE.pack(_MAGIC, _PLAIN_VERSION if chat is None else _VERSION, len(text)) + text
    yield sequence.tokens.tobytes()
    yield sequence.state.data
    for place in sequence.needed_pages(len(sequence.tokens), snapshots):
        yield sequence.clean_page(place).data
    for state in snapshots.values():
        yield state.data


def save(
    engine: Engine, sequence: Sequence, path: Path, chat: dict[str, Any] | None = None
) -> None:
    model = engine.plan.file
    if any(files.same_file(path, part.path) for part in (model, *model.parts)):
        raise InputError(f"{path} is the model itself; save the session under another name")
    engine.check_weights()
    with files.replacing(path) as temporary, temporary.open("wb") as file:
        checksum = 0
        for part in _parts(engine, sequence, chat):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


def _is_whole(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return file.read() == _CHECKSUM.pack(checksum)


def _damaged(path: Path) -> InputError:
    return InputError(f"the session in {path} is truncated or damaged; start a new session")


class _Opened(NamedTuple):
    """A file whose checksum holds, read as far as its tokens."""

    path: Path
    file: BinaryIO
    end: int  # where the checksum starts
    model: object
    arithmetic: object
    length: int
    snapshots: list[int]
    chat: object

    def tokens(self, engine: Engine) -> "array[int]":
        return token_ids(array("i", self.file.read(4 * self.length)), engine.plan.vocabulary)

    def sequence(self, engine: Engine) -> Sequence:
        sequence, tokens = Sequence(engine.plan), self.tokens(engine)
        pages = sequence.needed_pages(self.length, self.snapshots)
        size = (1 + len(self.snapshots)) * sequence.size + sum(map(sequence.page_bytes, pages))
        has_pins = sequence.size or engine.plan.kv_layout.sliding_window
        if self.end - self.file.tell() != size or (self.snapshots and not has_pins):
            raise _damaged(self.path)
        sequence.hold(tokens, self.snapshots)
        parts = [sequence.state, *(sequence.pages[i] for i in pages), *sequence.pinned().values()]
        for memory in parts:
            self.file.readinto(memory.view(np.uint8).data)  # type: ignore[attr-defined]
        return sequence


@contextmanager
def _opened(path: Path) -> Iterator[_Opened]:
    with files.reading(path) as file:
        preamble = file.read(_PREAMBLE.size)
        if not preamble.startswith(_MAGIC):
            raise InputError(f"{path} is not a saved session; name a file that `save` wrote")
        _, version, header_bytes = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size, b"\0"))
        if version > _VERSION:
            raise InputError(f"{path} is a session of version {version}; upgrade Atomic to open it")
        end = file.seek(0, os.SEEK_END) - _CHECKSUM.size
        most = min(end - _PREAMBLE.size, limits.HEADER_BYTES)
        if header_bytes > most or not _is_whole(file, end):
            raise _damaged(path)

        file.seek(_PREAMBLE.size)
        if limits.has_too_many_values(text := file.read(header_bytes)):
            raise _damaged(path)
        try:
            header = json.loads(text)
            model, arithmetic = header["model"], header["arithmetic"]
            count = whole_number("tokens", header["tokens"], 0, (end - file.tell()) // 4)
            snapshots = {whole_number("", at, 1, count) for at in header.get("snapshots", ())}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise _damaged(path) from None
        yield _Opened(
            path, file, end, model, arithmetic, count, sorted(snapshots), header.get("chat")
        )


def restore(engine: Engine, path: Path) -> Sequence:
    with _opened(path) as saved:
        if saved.model != engine.plan.digest:
            raise InputError(
                f"{path} was saved with another model file or adapter; open it with that one"
            )
        engine.check_fit(saved.length, f"the session in {path}")
        if saved.arithmetic == _arithmetic(engine):
            return saved.sequence(engine)
        sequence = Sequence(engine.plan)
        engine.run([Feed(sequence, saved.tokens(engine), 0)])
        return sequence


def restore_chat(engine: Engine, path: Path) -> tuple[dict[str, Any], Sequence | None]:
    """What `save` was given. There is no sequence unless this engine would compute the same."""
    with _opened(path) as saved:
        if not isinstance(saved.chat, dict):
            raise InputError(f"{path} holds tokens and no messages; name a session of a chat")
        fits = (saved.model, saved.arithmetic) == (engine.plan.digest, _arithmetic(engine))
        sequence = saved.sequence(engine) if fits and saved.length <= engine.longest else None
        return saved.chat, sequence

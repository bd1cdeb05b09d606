"""Reads a GGUF file's tensors as floats, and writes a copy of the file with other tensors."""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from atomic import platform
from atomic.convert.quantize.formats import Bytes, overflows
from atomic.convert.quantize.metric import Floats
from atomic.plan import round_up
from atomic.store.gguf import GGUF, TensorType

_ALIGNMENT = 32
_WEIGHTS_AT_ONCE = 1 << 22
_OUTDATED_KEYS = ("split.", "quantize.", "general.alignment")
_UINT32, _STRING = 4, 8

Keys = Mapping[str, str | int]


class Slot(NamedTuple):
    """A tensor's place in the file to be written."""

    type: TensorType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return round_up(self.type.bytes_of(math.prod(self.shape)), _ALIGNMENT)


def stored_rows(file: GGUF, name: str) -> Iterator[Bytes]:
    """A few at a time, whose pages are let go afterwards."""
    tensor = file.tensors[name]
    if not tensor.size:
        return
    rows = tensor.stored().reshape(-1, tensor.type.bytes_of(tensor.shape[-1]))
    step = max(1, _WEIGHTS_AT_ONCE // tensor.shape[-1])
    for start in range(0, len(rows), step):
        yield (some := rows[start : start + step])
        platform.let_go(tensor.file, tensor.offset + start * rows.shape[1], some.nbytes)


def float_rows(file: GGUF, name: str) -> Iterator[Floats]:
    for stored in stored_rows(file, name):
        values = np.array(file.tensors[name].type.decode(stored), np.float32)
        if not np.isfinite(values).all():
            raise file.damaged(f"tensor {name!r} holds NaN or infinity")
        yield values


def floats(file: GGUF, name: str) -> Floats:
    """[rows, columns], with the matrices of a stack one below the other."""
    return np.concatenate(list(float_rows(file, name)))


def check_range(
    file: GGUF, name: str, values: Floats, kind: TensorType, cure: str = "use --type bf16 or f32"
) -> None:
    if overflows(values, kind.name):
        raise file.error(f"tensor {name!r} is too large for {kind.name}; {cure}")


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _header(source: GGUF, slots: Mapping[str, Slot], keys: Keys) -> bytes:
    """The source's keys keep their bytes, and so their types."""
    fields = {
        key: source.data[span]
        for key, span in source.key_spans.items()
        if not key.startswith(_OUTDATED_KEYS)
    }
    for key, value in keys.items():
        if isinstance(value, str):
            fields[key] = _string(key) + struct.pack("<I", _STRING) + _string(value)
        else:
            fields[key] = _string(key) + struct.pack("<II", _UINT32, value)
    parts, offset = [b"GGUF", struct.pack("<IQQ", 3, len(slots), len(fields)), *fields.values()], 0
    for name, slot in slots.items():
        sides = slot.shape[::-1]
        parts += [
            _string(name),
            struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, slot.type.number, offset),
        ]
        offset += slot.size
    header = b"".join(parts)
    return header + bytes(-len(header) % _ALIGNMENT)


def slots_of(source: GGUF, types: Mapping[str, TensorType]) -> dict[str, Slot]:
    return {name: Slot(types.get(name, t.type), t.shape) for name, t in source.tensors.items()}


def size_of(source: GGUF, slots: Mapping[str, Slot], keys: Keys) -> int:
    return len(_header(source, slots, keys)) + sum(slot.size for slot in slots.values())


class Writer:
    """Takes the tensors in any order, and each one's rows in order."""

    def __init__(self, file: BinaryIO, slots: Mapping[str, Slot]) -> None:
        self._file, self.slots = file, slots
        self.written: set[str] = set()
        starts = np.cumsum([file.tell(), *(slot.size for slot in slots.values())]).tolist()
        self._next = dict(zip(slots, starts, strict=False))
        file.truncate(starts[-1])

    def add(self, name: str, rows: Bytes) -> None:
        self._file.seek(self._next[name])
        self._next[name] += self._file.write(np.ascontiguousarray(rows).data)
        self.written.add(name)


@contextmanager
def rewriting(source: GGUF, path: Path, slots: Mapping[str, Slot], keys: Keys) -> Iterator[Writer]:
    """The tensors that the caller does not add are copied."""
    with path.open("wb") as file:
        file.write(_header(source, slots, keys))
        yield (writer := Writer(file, slots))
        for name in [name for name in slots if name not in writer.written]:
            assert slots[name].type == source.tensors[name].type
            for rows in stored_rows(source, name):
                writer.add(name, rows)

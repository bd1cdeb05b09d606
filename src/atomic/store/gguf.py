"""Maps a GGUF file and checks its header.

The `gguf` package takes seconds to read a vocabulary, so this reader is our own.
"""

import atexit  # noqa: F401
import math
import mmap
import os
import re
import struct
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic._kernels import native
from atomic.errors import CLOSED, INT32_MAX, InputError, ModelError, StorageError
from atomic.platform.locks import cached, importing
from atomic.store import files, limits

T = TypeVar("T")

# The architecture that a file names if it needs a matrix at each end of its residual stream, so
# that other engines refuse it. Its keys are those of the architecture that it was.
ROTATED, ROTATED_VERSION = "atomic-rotated", 1

# The `struct` code of each type of number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_DIMENSIONS = 4
DAMAGED = "the file is damaged; download or convert it again"


class TensorType(NamedTuple):
    name: str
    number: int
    block: int  # weights
    block_bytes: int
    packed_bytes: int = 0  # of a block, if packing changes its layout (`packed_as` in kernels.h)

    def bytes_of(self, weights: int, packed: bool = False) -> int:
        return weights // self.block * (packed * self.packed_bytes or self.block_bytes)

    def decode(self, stored: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Returns the floats that rows of bytes stand for. NaN is for the caller to report."""
        with importing:
            import gguf

        with np.errstate(all="ignore"):
            if self.name not in ("Q1_0", "Q2_0"):  # which the package does not decode
                return gguf.dequantize(stored, gguf.GGMLQuantizationType(self.number))
            units, bits = stored.reshape(-1, self.block_bytes), int(self.name[1])
            codes = units[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            levels = codes.reshape(len(units), -1) * np.float32(2 / bits) - 1
            values: NDArray[np.float32] = levels * units[:, :2].view("<f2")
        return values.reshape(*stored.shape[:-1], -1)


TYPES = {
    kind.number: kind
    for kind in (
        TensorType("F32", 0, 1, 4),
        TensorType("F16", 1, 1, 2),
        TensorType("BF16", 30, 1, 2),
        TensorType("Q8_0", 8, 32, 34),
        TensorType("Q4_0", 2, 32, 18),
        TensorType("Q4_1", 3, 32, 20),
        TensorType("Q5_0", 6, 32, 22),
        TensorType("Q5_1", 7, 32, 24),
        TensorType("Q2_K", 10, 256, 84),
        TensorType("Q3_K", 11, 256, 110),
        TensorType("Q4_K", 12, 256, 144),
        TensorType("Q5_K", 13, 256, 176),
        TensorType("Q6_K", 14, 256, 210),
        TensorType("IQ4_NL", 20, 32, 18),
        TensorType("IQ4_XS", 23, 256, 136),
        TensorType("IQ3_S", 21, 256, 110, 134),
        TensorType("IQ3_XXS", 18, 256, 98),
        TensorType("IQ2_S", 22, 256, 82),
        TensorType("IQ2_XS", 17, 256, 74),
        TensorType("IQ2_XXS", 16, 256, 66),
        TensorType("IQ1_M", 29, 256, 56),
        TensorType("IQ1_S", 19, 256, 50),
        TensorType("TQ2_0", 35, 256, 66),
        TensorType("TQ1_0", 34, 256, 54, 66),
        TensorType("Q2_0", 42, 64, 18),
        TensorType("Q1_0", 41, 128, 18),
        TensorType("MXFP4", 39, 32, 17),
        TensorType("NVFP4", 40, 64, 36),
    )
}


class Tensor(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # in PyTorch's order
    file: mmap.mmap
    offset: int

    @property
    def size(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))

    def stored(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.file, np.uint8, self.size, self.offset)


class _Cursor:
    """Reads the header's values in order, never past the end of the file or a limit."""

    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data, self.path, self.at = data, path, 0
        self._end = min(len(data), limits.HEADER_BYTES)
        self._counts: Counter[str] = Counter()

    def _too_many(self, most: int, what: str) -> ModelError:
        return ModelError(f"{self.path} has more than {most:,} {what} in its header: {DAMAGED}")

    def _cut_short(self) -> ModelError:
        if self._end < len(self.data):
            return self._too_many(self._end, "bytes")
        return ModelError(
            f"{self.path} is truncated or damaged: its header runs past the end of the file; "
            "download or convert it again"
        )

    def take(self, size: int) -> bytes:
        if size > self._end - self.at:
            raise self._cut_short()
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, least_bytes_each: int, what: str = "", most: int = 0) -> int:
        """With `what`, the header may have `most` of those in all."""
        count: int = self.number("Q")
        if count * least_bytes_each > len(self.data) - self.at:
            raise ModelError(
                f"{self.path} is truncated or damaged: its header counts {count:,} entries, "
                "more than the file can hold; download or convert it again"
            )
        self._counts[what] += count
        if what and self._counts[what] > most:
            raise self._too_many(most, what)
        return count

    def strings(self, count: int) -> list[str]:
        found, self.at = native.read_strings(self.data, self.at, self._end, count)
        if len(found) < count:
            raise self._cut_short()
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.strings(1)[0]
        if kind != _ARRAY:
            raise ModelError(f"{self.path} has a header value of unknown type {kind}: {DAMAGED}")
        if depth == limits.NESTING:
            raise self._too_many(depth, "levels of lists")
        kind = self.number("I")
        if kind in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[kind])
            return np.frombuffer(self.take(self.count(dtype.itemsize) * dtype.itemsize), dtype)
        if kind == _STRING:
            return self.strings(self.count(8, "strings", limits.STRINGS))
        return tuple(
            self.value(kind, depth + 1) for _ in range(self.count(12, "keys", limits.KEYS))
        )


class _Map(mmap.mmap):
    """A file, which stays open for as long as something holds this."""

    descriptor: int
    stamp: tuple[int, int]  # size and time of writing, when it was opened
    guard: native.Guard  # attributes are released before the map is
    _changed = False

    def has_changed(self) -> bool:
        """Stays true once it is, since what was computed meanwhile stays wrong."""
        if self.guard.faulted() or _stamp(self.descriptor) != self.stamp:
            self._changed = True
        return self._changed


def _open(path: Path) -> _Map:
    """A file that starts as GGUF does."""
    with suppress(OSError):  # opening it says why
        if path.is_dir():
            raise ModelError(f"{path} is a folder, not a GGUF file; `atomic convert` makes one")
        if path.is_fifo():
            raise ModelError(f"{path} is a pipe, which cannot be mapped; save the model as a file")
    with files.reading(path, ModelError) as file:
        start = file.read(256)
        if not start.startswith(b"GGUF"):
            problem = "is not a GGUF file; if it is a checkpoint, `atomic convert` makes one"
            raise ModelError(f"{path} {files.impostor(start) or problem}")
        stamp = _stamp(file.fileno())
        try:
            data = _Map(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:
            raise ModelError(f"{path} was emptied while it was opened; load it again") from None
        except OSError as error:
            raise StorageError(
                f"cannot map {path}: {error.strerror}; raise the memory limit, or use a local disk"
            ) from None
        data.descriptor, data.stamp = os.dup(file.fileno()), stamp
        data.guard = native.Guard(data)
    weakref.finalize(data, os.close, data.descriptor)
    return data


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _type_name(number: int) -> str:
    with importing:
        from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == number), f"number {number}")


class GGUF:
    """A mapped file whose tensors all lie within it, or within its other parts."""

    def __init__(self, path: Path, is_part: bool = False) -> None:
        self.path = path
        self._data: _Map | None = _open(path)
        cursor = _Cursor(self.data, path)
        cursor.take(len(b"GGUF"))
        if (version := cursor.number("I")) not in (2, 3):
            raise self.error(
                f"GGUF version {version} is not supported; use a little-endian file of version 3"
            )
        tensor_count = cursor.count(24, "tensors", limits.TENSORS)
        key_count = cursor.count(13, "keys", limits.KEYS)
        self.keys: dict[str, Any] = {}
        self.key_spans: dict[str, slice] = {}  # of each key with its value
        for _ in range(key_count):
            start, key = cursor.at, cursor.value(_STRING)
            if key in self.keys:
                raise self.damaged(f"key {key!r} occurs twice")
            self.keys[key] = cursor.value(cursor.number("I"))
            self.key_spans[key] = slice(start, cursor.at)
        self.tensors = self._read_tensors(cursor, tensor_count)
        self.parts = [] if is_part else self._join_parts()
        self.architecture = "" if is_part else self.get("general.architecture", str)
        self.is_rotated = self.architecture == ROTATED
        if self.is_rotated:
            if (version := self.count(f"{ROTATED}.format_version")) > ROTATED_VERSION:
                raise self.error(
                    f"its format version {version} is newer than this release; upgrade it"
                )
            self.architecture = self.get(f"{ROTATED}.architecture", str)

    @property
    def data(self) -> _Map:
        if (data := self._data) is None:
            raise InputError(CLOSED)
        return data

    def close(self) -> None:
        """The keys stay."""
        self._data, self.tensors = None, {}
        for part in self.parts:
            part.close()

    def check_unchanged(self) -> None:
        """Refuses a file that was written to since it was opened. Call it after reading the map."""
        for part in (self, *self.parts):
            if part.data.has_changed():
                raise part.error(
                    "it has been written over since it was loaded; load it again, "
                    "and replace a model in use by renaming (mv), not by copying"
                )

    def _join_parts(self) -> list["GGUF"]:
        """Opens the later parts of a split file, and takes in their tensors."""
        if (count := self.count("split.count", 0, least=0, most=limits.PARTS)) < 2:
            return []
        named = re.fullmatch(rf"(.*-)\d{{5}}(-of-{count:05}\.gguf)", self.path.name, re.IGNORECASE)
        if not named:
            raise self.error(
                f"this is one of {count} parts; name them NAME-00001-of-{count:05}.gguf and so on"
            )
        if self.count("split.no", 0, least=0):
            raise self.error(
                f"this is a later part of a split model; name {named[1]}00001{named[2]}"
            )
        parts = []
        for number in range(1, count):
            path = self.path.with_name(f"{named[1]}{number + 1:05}{named[2]}")
            if not os.path.exists(path):  # noqa: PTH110 (Path's can raise)
                raise self.error(
                    f"its part {path.name} is missing; download it into the same folder"
                )
            parts.append(part := GGUF(path, is_part=True))
            if part.single("split.no") != number or part.tensors.keys() & self.tensors.keys():
                raise part.error(
                    f"this is not part {number + 1} of {self.path.name}; download it again"
                )
            self.tensors |= part.tensors
        if self.count("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise self.damaged("its parts do not hold all its tensors")
        return parts

    def _read_tensors(self, cursor: _Cursor, count: int) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for _ in range(count):
            name, dimensions = cursor.value(_STRING), cursor.number("I")
            if name in tensors or dimensions > _MAX_DIMENSIONS:
                raise self.damaged(f"tensor {name!r} is repeated or has too many dimensions")
            shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
            if not (kind := TYPES.get(number := cursor.number("I"))):
                raise self.error(
                    f"tensor {name!r} has type {_type_name(number)}, which is not supported; "
                    f"use a file in {', '.join(kind.name for kind in TYPES.values())}"
                )
            tensors[name] = Tensor(kind, shape or (1,), self.data, cursor.number("Q"))

        alignment = self.count("general.alignment", 32)
        start = cursor.at + -cursor.at % alignment
        for name, tensor in tensors.items():
            if tensor.offset % alignment or tensor.shape[-1] % tensor.type.block:
                raise self.damaged(f"tensor {name!r} is misaligned or ends within a block")
            tensors[name] = tensor._replace(offset=start + tensor.offset)
            if (end := start + tensor.offset + tensor.size) > len(self.data):
                raise ModelError(
                    f"{self.path} is truncated or damaged: tensor {name!r} ends at byte {end:,}, "
                    f"beyond the file's {len(self.data):,}; download or convert it again"
                )
        # Or a small file could ask for any amount of memory.
        if sum(tensor.size for tensor in tensors.values()) > len(self.data):
            raise self.damaged("its tensors overlap")
        return tensors

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: {problem}")

    def damaged(self, problem: str) -> ModelError:
        return self.error(f"{problem}: {DAMAGED}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A key's value; without a default, the key is required."""
        value = self.keys.get(key, default)
        if value is None:
            raise self.damaged(f"key {key!r} is missing")
        if type(value) is not kind:
            raise self.damaged(f"key {key!r} holds {type(value).__name__}, not {kind.__name__}")
        return value

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = INT32_MAX
    ) -> int:
        value = self.get(key, int, default)
        if not least <= value <= most:
            raise self.damaged(f"key {key!r} is out of range at {value}")
        return value

    def single(self, key: str) -> Any:
        """An optional key's value, of any kind but a list."""
        if isinstance(value := self.keys.get(key), np.ndarray | list | tuple):
            raise self.damaged(f"key {key!r} holds a list")
        return value

    def integers(self, key: str, default: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        values = self.get(key, np.ndarray, default)
        if values.dtype.kind == "f":
            raise self.damaged(f"key {key!r} holds fractions")
        return values.astype(np.int64)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 1e-30 < value < 1e30:
            raise self.damaged(f"key {key!r} is out of range at {value}")
        return value

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.damaged(f"tensor {name!r} is missing")
        return self.tensors[name]

    @cached
    def digest(self) -> str:
        """The SHA-256 of the whole file as it was when opened, then of its other parts' digests."""
        with importing:
            import hashlib

        data, digest, step = self.data, hashlib.sha256(), 1 << 20
        for start in range(0, len(data), step):
            digest.update(piece := data[start : start + step])
            platform.let_go(data, start, len(piece))
        self.check_unchanged()
        for part in self.parts:
            digest.update(part.digest.encode())
        return digest.hexdigest()

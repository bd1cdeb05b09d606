"""Lays out the one block of memory that a plan runs in, and checks each tensor as it is placed."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from atomic._gguf import GGUF, Tensor
from atomic._kernels import native

_ALIGNMENT = 128
_MAX_SIDE = 1 << 24  # rows or columns; the kernels count them, and sums of them, in 32 bits


class Buffer(TypedDict):
    """`buffer_t` of plan.h."""

    offset: int
    width: int
    stride: int


class Matrix(TypedDict):
    """`matrix_t` of plan.h."""

    offset: int
    format: int
    rows: int
    cols: int
    packed: bool


def round_up(count: int, multiple: int = native.BLOCK) -> int:
    return count + -count % multiple


class Arena:
    def __init__(self, file: GGUF) -> None:
        self.file = file
        self.size = _ALIGNMENT  # offset 0 means "none"
        self.constants: list[tuple[int, NDArray[np.float32]]] = []
        self.packed: dict[str, Matrix] = {}
        self._reserved: dict[tuple[str, int], int] = {}
        self._used: set[str] = set()

    def _claim(self, size: int) -> int:
        offset = self.size
        self.size += round_up(size, _ALIGNMENT)
        return offset

    def workspace(self, role: str, size: int) -> int:
        """Memory that the steps with this role share, from layer to layer."""
        if (role, size) not in self._reserved:
            self._reserved[role, size] = self._claim(size)
        return self._reserved[role, size]

    def buffer(self, role: str, width: int) -> Buffer:
        stride = round_up(width)
        if stride % 128 == 0:  # or the rows of a strip would crowd into a few cache sets
            stride += 16
        offset = self.workspace(f"{role} of {width}", native.MAX_ROWS * stride * 4)
        return Buffer(offset=offset, width=width, stride=stride)

    def constant(self, values: NDArray[np.floating]) -> int:
        """Floats, zero-padded to whole blocks."""
        offset = self._claim(4 * round_up(len(values)))
        self.constants.append((offset, values.astype(np.float32)))
        return offset

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.file.tensor(name)
        ones = (1,) * (len(tensor.shape) - len(shape))
        if tensor.shape != ones + shape or not 0 < min(shape) <= max(shape) <= _MAX_SIDE:
            raise self.file.damaged(
                f"tensor {name!r} has shape {list(tensor.shape)} where {list(shape)} is expected"
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, width: int) -> NDArray[np.float32]:
        tensor = self._tensor(name, (width,))
        data = self.file.data[tensor.offset : tensor.offset + tensor.size]
        if tensor.type.name == "BF16":
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor.type.block == 1:
            values = np.frombuffer(data, f"<f{tensor.type.block_bytes}").astype(np.float32)
        else:
            raise self.file.damaged(f"vector {name!r} is quantized")
        if not np.isfinite(values).all():
            raise self.file.damaged(f"tensor {name!r} holds NaN or infinity")
        return values

    def mapped(self, name: str, rows: int, cols: int) -> Matrix:
        """A matrix as it lies in the file."""
        tensor = self._tensor(name, (rows, cols))
        return Matrix(
            offset=tensor.offset, format=tensor.type.number, rows=rows, cols=cols, packed=False
        )

    def panels(self, name: str, rows: int, cols: int) -> Matrix:
        """A matrix that will be packed into the arena."""
        matrix = self.mapped(name, rows, cols)
        if name not in self.packed:
            padded = self.file.tensors[name]._replace(
                shape=(round_up(rows, native.STRIP), round_up(cols))
            )
            self.packed[name] = {**matrix, "offset": self._claim(padded.size), "packed": True}
        return self.packed[name]

    def refuse_unused_tensors(self) -> None:
        """A tensor that no step reads means a variant that the plan would compute wrongly."""
        for name in self.file.tensors:
            if name not in self._used:
                raise self.file.error(
                    f"tensor {name!r} has no place in the {self.file.architecture} architecture "
                    "as Atomic runs it; use a plain model of that architecture"
                )

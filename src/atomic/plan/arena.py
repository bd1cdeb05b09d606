"""Lays out the one block of memory that a plan runs in, and checks each tensor as it is placed."""

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.plan.grids import grid_address
from atomic.plan.steps import Buffer, Matrix
from atomic.store import limits
from atomic.store.gguf import GGUF, Tensor

_ALIGNMENT = 128


def round_up(count: int, multiple: int = native.BLOCK) -> int:
    return count + -count % multiple


class Arena:
    def __init__(self, file: GGUF, pack: bool) -> None:
        self._pack = pack
        self.file = file
        self.host: Arena | None = None  # a model's, whose memory and buffers a draft head shares
        self.rows = native.MAX_ROWS  # that a buffer has
        self.size = _ALIGNMENT  # offset 0 means "none"
        self.constants: list[tuple[int, NDArray[np.float32]]] = []
        self.packed: dict[str, int] = {}  # where each tensor's panels go
        self.columns: dict[str, int] = {}
        self._reserved: dict[tuple[str, int], int] = {}
        self._used: set[str] = set()

    def _claim(self, size: int) -> int:
        if self.host:
            return self.host._claim(size)
        offset = self.size
        self.size += round_up(size, _ALIGNMENT)
        return offset

    def workspace(self, role: str, size: int) -> int:
        """Memory that the steps with this role share, from layer to layer."""
        if self.host:
            return self.host.workspace(role, size)
        if (role, size) not in self._reserved:
            self._reserved[role, size] = self._claim(size)
        return self._reserved[role, size]

    def buffer(self, role: str, width: int, slots: int = 1) -> Buffer:
        """With `slots` rows for each of a batch."""
        stride = round_up(width)
        if stride % 128 == 0:  # or the rows of a strip would crowd into a few cache sets
            stride += 16
        offset = self.workspace(f"{role} of {width}", self.rows * slots * stride * 4)
        return Buffer(offset=offset, width=width, stride=stride)

    def constant(self, values: NDArray[np.floating]) -> int:
        """Floats, zero-padded to whole blocks."""
        offset = self._claim(4 * round_up(len(values)))
        self.constants.append((offset, values.astype(np.float32)))
        return offset

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Axes of size 1 do not count."""
        tensor = self.file.tensor(name)
        same = tensor.shape == shape or (
            [side for side in tensor.shape if side != 1] == [side for side in shape if side != 1]
        )
        if not same or not 0 < min(shape) <= max(shape) <= limits.SIDE:
            raise self.file.damaged(
                f"tensor {name!r} has shape {list(tensor.shape)} where {list(shape)} is expected"
            )
        self._used.add(name)
        return tensor

    def values(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor, for Python to arrange."""
        tensor = self._tensor(name, shape)
        data = tensor.stored().tobytes()
        if tensor.type.name == "BF16":
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor.type.block == 1:
            values = np.frombuffer(data, f"<f{tensor.type.block_bytes}").astype(np.float32)
        else:
            raise self.file.damaged(f"tensor {name!r} is quantized")
        if not np.isfinite(values).all():
            raise self.file.damaged(f"tensor {name!r} holds NaN or infinity")
        return values.reshape(shape)

    def _scales(self, name: str, experts: int) -> int:
        """The factors of a matrix's products, which NVFP4 files keep beside it."""
        stem = name.removesuffix("weight")
        scales = self.file.tensors.get(f"{stem}scale")
        if not scales or scales.shape != (experts,) or stem == "token_embd.":
            return 0
        self.leave_out(f"{stem}input_scale")  # for activations of 4 bits
        return self.constant(self.values(f"{stem}scale", experts))

    def matrix(
        self,
        name: str,
        rows: int,
        cols: int,
        experts: int = 1,
        half: int | None = None,
        looked_up: bool = False,
    ) -> Matrix:
        """One of a stack of `experts`, or one `half` of its rows.

        A table that is only `looked_up` stays in the file, where most of it is never touched.
        """
        whole = rows if half is None else 2 * rows
        tensor = self._tensor(name, (whole, cols) if experts == 1 else (experts, whole, cols))
        if cols % tensor.type.block or (rows % native.STRIP and experts * whole > rows):
            raise self.file.error(
                f"tensor {name!r} joins matrices of {rows} by {cols}, which is not supported; "
                f"use a model whose sizes are multiples of {native.STRIP}"
            )
        packed, kind = self._pack and not looked_up, tensor.type
        row_bytes = kind.bytes_of(round_up(cols) if packed else cols, packed)
        if packed and name not in self.packed:
            self.packed[name] = self._claim(round_up(experts * whole, native.STRIP) * row_bytes)
        self.columns[name] = cols
        start = (half or 0) * rows * row_bytes
        return Matrix(
            name=name,
            panels=self.packed[name] + start if packed else 0,
            address=tensor.stored().ctypes.data + start,
            expert_bytes=whole * row_bytes,
            format=kind.number,
            rows=rows,
            cols=cols,
            grid=grid_address(kind.name),
            scales=0 if looked_up else self._scales(name, experts),
        )

    def leave_out(self, *prefixes: str) -> None:
        """Tensors that are known to play no part."""
        self._used.update(name for name in self.file.tensors if name.startswith(prefixes))

    def refuse_unused_tensors(self) -> None:
        """A tensor that no step reads means a variant that the plan would compute wrongly."""
        for name in self.file.tensors:
            if name not in self._used:
                raise self.file.error(
                    f"tensor {name!r} has no place in the {self.file.architecture} architecture "
                    "as Atomic runs it; use a plain model of that architecture"
                )

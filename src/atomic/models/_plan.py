"""The steps that an architecture is written in. Each method adds one of plan.h's steps.

A result lives in a buffer named for its role, which the next layer writes over.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from atomic._gguf import GGUF
from atomic._kernels import native
from atomic.models._arena import Arena, Buffer, Matrix, round_up

T = TypeVar("T")

_NO_BUFFER = Buffer(offset=0, width=0, stride=0)
_NO_MATRIX = Matrix(offset=0, format=0, rows=0, cols=0, packed=False)
_EMBEDDING = "token_embd"


class Normed(NamedTuple):
    """An RMS norm that is left to the products that read it, which fuse it with quantization."""

    source: Buffer
    weight: int
    epsilon: float


class Linear(NamedTuple):
    """The tensor `name.weight`, and `name.bias` if the file has it, applied to `x`."""

    x: Buffer | Normed
    name: str
    rows: int


class KVHeads(NamedTuple):
    """Where one layer's keys and values lie in a page; see `kv_head_t` in kernels.h."""

    offset: int
    heads: int
    head_dim: int

    @property
    def head_bytes(self) -> int:
        return 2 * native.PAGE_TOKENS * (self.head_dim + round_up(self.head_dim))


def _role(name: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", name)


def _branches(items: Sequence[T]) -> list[T]:
    """Fills a step's fixed array; its count says how many are meant."""
    return [*items, *[items[0]] * (native.MAX_BRANCHES - len(items))]


class Plan:
    def __init__(self, file: GGUF, pack: bool) -> None:
        self.file = file
        self.arena = Arena(file)
        self.steps: list[tuple[str, dict[str, object]]] = []
        self.vocabulary = (0, *file.tensor(f"{_EMBEDDING}.weight").shape)[-2]
        self.context: int | None = None  # as trained; None for no limit
        self.padded_columns = False  # whether the file pads its matrices to whole blocks
        self.shape: dict[str, int] = {}  # for people to read

        # What a sequence holds.
        self.state_floats = 0
        self.kv_heads: list[KVHeads] = []
        self.page_bytes = 0

        # Multiply-adds for one token, and more for each position that it attends to.
        self.token_work = 0
        self.position_work = 0

        self._place = self.arena.panels if pack else self.arena.mapped
        self._output = "output" if "output.weight" in file.tensors else _EMBEDDING

    def _add(self, kind: str, **fields: object) -> None:
        self.steps.append((kind, fields))

    def _columns(self, width: int) -> int:
        return round_up(width) if self.padded_columns else width

    def _vector(self, name: str, width: int) -> int:
        return self.arena.constant(self.arena.vector(name, width))

    def _state(self, floats: int) -> int:
        offset = self.state_floats
        self.state_floats += round_up(floats, 16)
        return offset

    def _head_dim(self, x: Buffer, heads: int) -> int:
        head_dim = x["width"] // heads
        if head_dim > native.MAX_HEAD_DIM:
            raise self.file.error(
                f"heads of {head_dim} channels are not supported; "
                f"use a model whose heads have at most {native.MAX_HEAD_DIM}"
            )
        return head_dim

    def embed(self, width: int) -> Buffer:
        # A table that is only looked up stays in the file, where most of it is never touched.
        place = self._place if self._output == _EMBEDDING else self.arena.mapped
        table = place(f"{_EMBEDDING}.weight", self.vocabulary, self._columns(width))
        out = self.arena.buffer("residual", width)
        self._add("embed", table=table, out=out)
        return out

    def rmsnorm(self, x: Buffer, name: str, epsilon: float) -> Normed:
        return Normed(x, self._vector(f"{name}.weight", x["width"]), epsilon)

    def shift(self, x: Normed, mixes: Sequence[NDArray[np.floating]]) -> list[Buffer]:
        """For each mix: mix * x + (1 - mix) * the previous token's x."""
        width = x.source["width"]
        normed = self.arena.buffer("before shift", width)
        outs = [self.arena.buffer(f"shifted {i}", width) for i in range(len(mixes))]
        self._add("norm", source=x.source, weight=x.weight, epsilon=x.epsilon, out=normed)
        self._add(
            "shift",
            source=normed,
            out=_branches(outs),
            mix=_branches([self.arena.constant(mix) for mix in mixes]),
            previous=self._state(round_up(width)),
            count=len(mixes),
        )
        return outs

    def _affine(self, linear: Linear) -> tuple[Matrix, int]:
        source = linear.x.source if isinstance(linear.x, Normed) else linear.x
        matrix = self._place(f"{linear.name}.weight", linear.rows, self._columns(source["width"]))
        self.token_work += linear.rows * source["width"]
        bias = f"{linear.name}.bias"
        return matrix, self._vector(bias, linear.rows) if bias in self.file.tensors else 0

    def _operand(
        self, index: int, x: Buffer | Normed, readers: Sequence[Linear]
    ) -> dict[str, object]:
        source, norm, epsilon = x if isinstance(x, Normed) else (x, 0, 0.0)
        is_float = {self.file.tensor(f"{r.name}.weight").type.block == 1 for r in readers}
        floats, quantized = _NO_BUFFER, 0
        if True in is_float:
            floats = self.arena.buffer(f"normed {index}", source["width"]) if norm else source
        if False in is_float:
            blocks = native.MAX_ROWS * round_up(source["width"]) // native.BLOCK
            quantized = self.arena.workspace(
                f"quantized {index}", blocks * native.QUANTIZED_BLOCK_BYTES
            )
        return {
            "source": source,
            "floats": floats,
            "quantized": quantized,
            "norm": norm,
            "epsilon": epsilon,
        }

    def _matmul(
        self,
        linears: Sequence[Linear],
        result: int,
        out: Buffer | None = None,
        gate: Linear | None = None,
    ) -> list[Buffer]:
        inputs: list[Buffer | Normed] = []
        products, outs = [], []
        for linear in linears:
            if linear.x not in inputs:
                inputs.append(linear.x)
            weights, bias = self._affine(linear)
            gate_weights, gate_bias = self._affine(gate) if gate else (_NO_MATRIX, 0)
            outs.append(out or self.arena.buffer(_role(linear.name), linear.rows))
            products.append(
                {
                    "weights": weights,
                    "bias": bias,
                    "gate": gate_weights,
                    "gate_bias": gate_bias,
                    "out": outs[-1],
                    "result": result,
                    "operand": inputs.index(linear.x),
                }
            )
        readers = [*linears, gate] if gate else linears
        operands = [
            self._operand(index, x, [reader for reader in readers if reader.x == x])
            for index, x in enumerate(inputs)
        ]
        self._add(
            "matmul",
            operands=_branches(operands),
            products=_branches(products),
            operand_count=len(operands),
            product_count=len(products),
        )
        return outs

    def project(self, *linears: Linear) -> list[Buffer]:
        return self._matmul(linears, native.STORE)

    def add_projection(self, residual: Buffer, x: Buffer, name: str) -> None:
        self._matmul([Linear(x, name, residual["width"])], native.ADD, residual)

    def swiglu(self, x: Buffer | Normed, gate: str, up: str, width: int) -> Buffer:
        """silu(gate · x) * (up · x)"""
        return self._matmul([Linear(x, up, width)], native.STORE, gate=Linear(x, gate, width))[0]

    def logits(self, x: Normed) -> None:
        self._matmul([Linear(x, self._output, self.vocabulary)], native.LOGITS, _NO_BUFFER)

    def narrow(self, *live: Buffer) -> None:
        """Drops the rows whose logits nobody wants. No step that follows may look across rows."""
        self._add("narrow", buffers=_branches(live), count=len(live))

    def turns(self, frequencies: NDArray[np.floating]) -> Buffer:
        """The rotation of each pair of adjacent channels, at each row's position."""
        out = self.arena.buffer("turns", 2 * len(frequencies))
        self._add("turns", frequencies=self.arena.constant(frequencies), out=out)
        return out

    def attention(self, q: Buffer, k: Buffer, v: Buffer, turns: Buffer, heads: int) -> Buffer:
        head_dim = self._head_dim(q, heads)
        kv = KVHeads(self.page_bytes, k["width"] // head_dim, head_dim)
        if heads % kv.heads or turns["width"] > head_dim:
            raise self.file.damaged("its head counts or rotary dimensions do not fit together")
        self.kv_heads.append(kv)
        self.page_bytes += kv.heads * kv.head_bytes
        self.position_work += 2 * q["width"]
        out = self.arena.buffer("attention", q["width"])
        self._add(
            "attention",
            q=q,
            k=k,
            v=v,
            turns=turns,
            out=out,
            page_offset=kv.offset,
            head_bytes=kv.head_bytes,
            partials=self.arena.workspace("partials", native.PARTIALS_BYTES),
            heads=heads,
            kv_heads=kv.heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
        )
        return out

    def glra(self, inputs: Sequence[Buffer], heads: int, norm: str, epsilon: float) -> Buffer:
        """The recurrence of loops/glra.h. `inputs` are q, k, v, decay and gate."""
        q, k, v, decay, gate = inputs
        head_dim = self._head_dim(q, heads)
        head_floats = head_dim * round_up(head_dim, 16)
        self.token_work += 3 * heads * head_floats
        out = self.arena.buffer("glra", q["width"])
        self._add(
            "glra",
            q=q,
            k=k,
            v=v,
            decay=decay,
            gate=gate,
            out=out,
            norm=self._vector(f"{norm}.weight", head_dim),
            state=self._state(heads * head_floats),
            head_floats=head_floats,
            heads=heads,
            head_dim=head_dim,
            epsilon=epsilon,
        )
        return out

"""The calls that an architecture is written in. Each adds one or two steps to the plan.

A result lives in a buffer named for its role, which the next layer writes over. The steps with
state are in attention.py and recurrence.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from atomic._kernels import native
from atomic.errors import InputError
from atomic.plan import steps
from atomic.plan.arena import Arena, round_up
from atomic.plan.kv import KVLayout, KVOptions
from atomic.plan.steps import NO_BUFFER, NO_MATRIX, Buffer, Matrix, Step
from atomic.store import limits
from atomic.store.gguf import GGUF

_EMBEDDING = "token_embd"
# What such a model does, and where to turn for one.
_TASKS = {
    "generate": ("generates text", "to generate text, use a chat or base model"),
    "embed": (
        "is an embedding model, for `atomic embed`",
        "to embed, use a model such as sentence-transformers/all-MiniLM-L6-v2",
    ),
    "rerank": (
        "is a reranking model",
        "to rerank, use a model such as cross-encoder/ms-marco-MiniLM-L6-v2",
    ),
}
# Keys that change the logits and come with no tensor, each with the value that does nothing.
_VARIANT_KEYS = {
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_group_count": 1,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "num_loops": 1,
    "residual_scale": 1,
    "rope.scaling.alpha": 0,
}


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
    activation: str = "identity"
    bias: str = ""  # a tensor that must be there, in place of `name.bias`
    half: int | None = None  # which half of a tensor with twice the rows


def _role(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blk.") else name


def split(x: Buffer, *widths: int) -> list[Buffer]:
    """Consecutive slices."""
    assert sum(widths) == x.width
    starts = [0, *accumulate(widths)]
    return [Buffer(x.offset + 4 * starts[i], n, x.stride) for i, n in enumerate(widths)]


class Plan:
    def __init__(self, file: GGUF, pack: bool, kv: KVOptions | None = None) -> None:
        self.file = file
        self.arena = Arena(file, pack)
        self.task = "generate"  # or an encoder's: "embed" or "rerank"
        self.steps: list[Step] = []
        self.vocabulary = (0, *file.tensor(f"{_EMBEDDING}.weight").shape)[-2]
        self.context: int | None = None  # as trained; None for no limit
        self.context_is_hard = False  # there are no weights for positions past it
        # LongRoPE: a text of more tokens than this takes other frequencies, from its start.
        self.short_context: int | None = None
        self.long_frequencies: dict[int, int] = {}  # by the offset of the short ones
        self.kv = kv or KVOptions()
        self.variant = f"{self.kv.type} {self.kv.window}"  # what the options change of the bits
        self.adapter_hash = 0  # a SHA-256 of what adapters add
        self.padded_columns = False  # whether the file pads its matrices to whole blocks
        self.shape: dict[str, int] = {}  # for people to read
        self.vectors: dict[int, str] = {}  # the tensor at each offset

        # For hidden.py: the step at which each layer starts and the last ends, and at which the
        # logits start, with what they read.
        self.layer_starts: list[int] = []
        self.before_logits: tuple[int, Buffer | Normed] = 0, NO_BUFFER
        self.hidden_width = 0

        # What a sequence holds.
        self.state_floats = 0
        self.kv_layout = KVLayout()

        # Multiply-adds for one token, and more for each position that it attends to.
        self.token_work = 0
        self.position_work = 0
        self.weight_bytes = 0  # that one token reads

        self.experts, self.used_experts = 1, 1  # otherwise only while rows are routed
        self._in_last_layer = False
        self._read_keys: set[str] = set()
        self._output = "output" if "output.weight" in file.tensors else _EMBEDDING

    # Keys, without the architecture's prefix.

    def key(self, name: str) -> str:
        self._read_keys.add(name)
        return f"{self.file.architecture}.{name}"

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        return self.file.count(self.key(name), default, least)

    def positive(self, name: str, default: float | None = None) -> float:
        """0 means the default too, as llama.cpp has it."""
        if default is not None and self.file.single(self.key(name)) == 0:
            return default
        return self.file.positive(self.key(name), default)

    def optional(self, name: str) -> float:
        """A positive number, or 0 for a setting that is off."""
        return self.positive(name) if self.file.single(self.key(name)) else 0

    def per_layer(self, name: str, layer: int, default: int | None = None) -> int:
        """A key that holds one number, or one for each layer."""
        values = self.file.keys.get(self.key(name))
        if not isinstance(values, np.ndarray):
            return self.count(name, default, least=0)
        if layer >= len(values) or values.dtype.kind == "f" or not 0 <= int(values[layer]) < 2**31:
            raise self.file.damaged(f"key {self.key(name)!r} has no count for layer {layer}")
        return int(values[layer])

    @property
    def block_count(self) -> int:
        return self.file.count(self.key("block_count"), most=limits.LAYERS)

    @property
    def epsilon(self) -> float:
        return self.positive("attention.layer_norm_rms_epsilon")

    @property
    def digest(self) -> str:
        """Names the weights, with any adapter's. The first call reads the whole file."""
        return f"{int(self.file.digest, 16) ^ self.adapter_hash:064x}"

    @property
    def page_bytes(self) -> int:
        """Of one page of each kind."""
        return sum(self.kv_layout.page_bytes)

    @property
    def rewinds_freely(self) -> bool:
        """Whether a sequence can be cut back to any token, and not just to its pins."""
        return not (self.state_floats or self.window or self.kv_layout.sliding_window)

    @property
    def window(self) -> int | None:
        """The one that was asked for, if there is attention for it to bound."""
        return self.kv.window if self.page_bytes else None

    @property
    def multiplied_tensors(self) -> set[str]:
        """The names of the matrices, but for the tables that are only looked up."""
        return {name for product in steps.products_of(*self.steps) for name in product.tensors}

    def is_long(self, tokens: int) -> bool:
        """Whether a text of so many tokens runs `long_steps`."""
        return self.short_context is not None and tokens > self.short_context

    @property
    def long_steps(self) -> list[Step]:
        return [
            replace(step, frequencies=self.long_frequencies.get(step.frequencies, step.frequencies))
            if isinstance(step, steps.Turns)
            else step
            for step in self.steps
        ]

    def refuse_unused(self) -> None:
        """A tensor or a setting that nothing has read means a variant that would run wrongly."""
        self.arena.refuse_unused_tensors()
        unread = {
            f"{self.file.architecture}.{name}": neutral
            for name, neutral in _VARIANT_KEYS.items()
            if name not in self._read_keys
        }
        for key, neutral in (unread | {"prism.hadamard.version": 0}).items():
            if self.file.single(key) not in (None, 0, neutral):
                raise self.file.error(
                    f"the setting {key!r} is not supported; use a model without it"
                )
        if self.short_context and self.state_floats:
            raise self.file.error(
                "LongRoPE beside recurrent layers is not supported; use a model without it"
            )

    def require_task(self, *tasks: str) -> None:
        if self.task not in tasks:
            raise InputError(f"{self.file.path} {_TASKS[self.task][0]}; {_TASKS[tasks[0]][1]}")

    def require(self, fits: object, what: str) -> None:
        if not fits:
            raise self.file.damaged(f"its {what} do not fit together")

    def layers(self) -> Iterator[tuple[int, str]]:
        """Each layer's number and prefix. Those for multi-token prediction are left out."""
        every = self.block_count
        count = every - self.count("nextn_predict_layers", 0, least=0)
        self.require(count > 0, "counts of layers")
        self.shape = {"layers": count} | self.shape
        for layer in range(count):
            self._in_last_layer = layer == count - 1
            self.layer_starts.append(len(self.steps))
            yield layer, f"blk.{layer}"
        self.layer_starts.append(len(self.steps))
        self.arena.leave_out(*(f"blk.{layer}." for layer in range(count, every)))

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def buffer(self, role: str, width: int) -> Buffer:
        return self.arena.buffer(_role(role), width, self.used_experts)

    def constant(self, values: ArrayLike) -> Buffer:
        """The same for every row."""
        flat = np.ravel(values)
        return Buffer(offset=self.arena.constant(flat), width=len(flat), stride=0)

    def vector(self, name: str, *shape: int) -> Buffer:
        vector = self.constant(self.arena.values(name, *shape))
        self.vectors[vector.offset] = name
        return vector

    def state(self, floats: int) -> int:
        offset = self.state_floats
        self.state_floats += round_up(floats, 16)
        self.require(self.state_floats < 2**31, "sizes of state")
        return offset

    def head_dim(self, x: Buffer, heads: int) -> int:
        self.require(heads and x.width % heads == 0, "head counts and widths")
        if (head_dim := x.width // heads) > native.MAX_HEAD_DIM:
            raise self.file.error(
                f"heads of {head_dim} channels are not supported; "
                f"use a model whose heads have at most {native.MAX_HEAD_DIM}"
            )
        return head_dim

    def _columns(self, width: int) -> int:
        return round_up(width) if self.padded_columns else width

    def embed(self, width: int, scale: float = 1) -> Buffer:
        shape = self.vocabulary, self._columns(width)
        table = self.arena.matrix(
            f"{_EMBEDDING}.weight", *shape, looked_up=self._output != _EMBEDDING
        )
        self.shape["width"] = width
        out = self.buffer("residual", width)
        self.add(steps.Embed(table=table, out=out, by_position=False))
        if self.file.is_rotated:
            (out,) = self.project(Linear(out, "rotation_in", width))
        return out if scale == 1 else self.map(out, out, scale=self.constant([scale] * width))

    def add_positions(self, x: Buffer, name: str, context: int) -> None:
        self.context, self.context_is_hard = context, True
        table = self.arena.matrix(f"{name}.weight", context, x.width, looked_up=True)
        positions = self.buffer(name, x.width)
        self.add(steps.Embed(table=table, out=positions, by_position=True))
        self.map(x, positions, plus=x)

    def rmsnorm(self, x: Buffer, name: str, epsilon: float | None = None) -> Normed:
        weight = self.vector(f"{name}.weight", x.width)
        return Normed(x, weight.offset, epsilon or self.epsilon)

    def computed(self, n: Normed) -> Buffer:
        """For steps that cannot fuse a norm."""
        weight = Buffer(offset=n.weight, width=n.source.width, stride=0)
        return self.norm(self.buffer("normed", weight.width), n.source, weight, n.epsilon)

    def norm(
        self,
        out: Buffer,
        x: Buffer,
        weight: Buffer,
        epsilon: float,
        groups: int = 1,
        bias: Buffer | None = None,
    ) -> Buffer:
        """An RMS norm of each group, or with a bias, a layer norm."""
        self.require(x.width % groups == 0, "groups and widths")
        self.add(
            steps.Norm(
                source=x,
                out=out,
                weight=weight.offset,
                bias=(bias or NO_BUFFER).offset,
                groups=groups,
                centered=bias is not None,
                epsilon=epsilon,
            )
        )
        return out

    def norm_heads(self, x: Buffer, name: str, heads: int) -> Buffer:
        """In place, with one weight for all the heads."""
        weight = np.tile(self.arena.values(f"{name}.weight", self.head_dim(x, heads)), heads)
        return self.norm(x, x, self.constant(weight), self.epsilon, heads)

    def layer_norm(self, x: Buffer, name: str, epsilon: float, groups: int = 1) -> Buffer:
        weight, bias = (self.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return self.norm(self.buffer(name, x.width), x, weight, epsilon, groups, bias)

    def map(
        self,
        out: Buffer | str,
        x: Buffer,
        activation: str = "identity",
        *,
        scale: Buffer = NO_BUFFER,
        bias: Buffer = NO_BUFFER,
        times: Buffer = NO_BUFFER,
        plus: Buffer = NO_BUFFER,
        groups: int = 1,
        pitch: int = 0,
    ) -> Buffer:
        """out = activation(x * scale + bias) * times + plus, in a buffer or in that of a role.

        With `groups`, x is the first of so many parts, whose starts lie `pitch` apart.
        """
        width = x.width * groups
        out = self.buffer(out, width) if isinstance(out, str) else out
        operands = {"scale": scale, "bias": bias, "times": times, "plus": plus, "out": out}
        self.require(all(each.width in (0, width) for each in operands.values()), "widths")
        kind = native.ACTIVATIONS[activation]
        self.add(steps.Map(x=x, activation=kind, groups=groups, pitch=pitch, **operands))
        return out

    def add_weighted(self, out: Buffer, v: Buffer, a: Buffer, b: Buffer, groups: int = 1) -> None:
        """out += (a · b) v, in each group."""
        self.add(steps.Bonus(a=a, b=b, v=v, out=out, groups=groups))

    def shift(self, x: Buffer | Normed, mixes: Sequence[NDArray[np.floating]]) -> list[Buffer]:
        """For each mix: mix * x + (1 - mix) * the previous token's x."""
        x = self.computed(x) if isinstance(x, Normed) else x
        outs = [self.buffer(f"shifted {i}", x.width) for i in range(len(mixes))]
        self.add(
            steps.Shift(
                source=x,
                out=tuple(outs),
                mix=tuple(self.arena.constant(mix) for mix in mixes),
                previous=self.state(round_up(x.width)),
            )
        )
        return outs

    def _affine(self, linear: Linear) -> tuple[Matrix, int]:
        source = linear.x.source if isinstance(linear.x, Normed) else linear.x
        shape = linear.rows, self._columns(source.width)
        matrix = self.arena.matrix(f"{linear.name}.weight", *shape, self.experts, linear.half)
        self.token_work += linear.rows * source.width * self.used_experts
        stored = self.file.tensor(matrix.name).type.bytes_of(shape[1], bool(matrix.panels))
        self.weight_bytes += linear.rows * stored * self.used_experts
        bias = linear.bias or f"{linear.name}.bias"
        if linear.bias or (bias in self.file.tensors and linear.half is None):
            return matrix, self.vector(bias, self.experts, linear.rows).offset
        return matrix, 0

    def _operand(self, index: int, x: Buffer | Normed, readers: Sequence[Linear]) -> steps.Operand:
        source, norm, epsilon = x if isinstance(x, Normed) else (x, 0, 0.0)
        is_float = {self.file.tensor(f"{r.name}.weight").type.block == 1 for r in readers}
        floats, quantized = NO_BUFFER, 0
        if True in is_float:
            floats = self.buffer(f"normed {index}", source.width) if norm else source
        if False in is_float:
            blocks = self.arena.rows * self.used_experts * round_up(source.width) // native.BLOCK
            quantized = self.arena.workspace(
                f"quantized {index}", blocks * native.QUANTIZED_BLOCK_BYTES
            )
        return steps.Operand(
            source=source, floats=floats, quantized=quantized, norm=norm, epsilon=epsilon
        )

    def _matmul(
        self,
        linears: Sequence[Linear],
        result: int,
        out: Buffer | None = None,
        gate: Linear | None = None,
        scale: float = 1,
    ) -> list[Buffer]:
        inputs: list[Buffer | Normed] = []
        products, outs = [], []
        for linear in linears:
            if linear.x not in inputs:
                inputs.append(linear.x)
            weights, bias = self._affine(linear)
            gate_weights, gate_bias = self._affine(gate) if gate else (NO_MATRIX, 0)
            outs.append(out or self.buffer(linear.name, linear.rows))
            products.append(
                steps.Product(
                    weights=weights,
                    bias=bias,
                    gate=gate_weights,
                    gate_bias=gate_bias,
                    out=outs[-1],
                    result=result,
                    activation=native.ACTIVATIONS[(gate or linear).activation],
                    scale=scale,
                    operand=inputs.index(linear.x),
                )
            )
        readers = [*linears, gate] if gate else linears
        operands = [
            self._operand(index, x, [reader for reader in readers if reader.x == x])
            for index, x in enumerate(inputs)
        ]
        self.add(steps.Matmul(operands=tuple(operands), products=tuple(products)))
        return outs

    def project(self, *linears: Linear) -> list[Buffer]:
        return self._matmul(linears, native.STORE)

    def add_projection(self, residual: Buffer, x: Buffer, name: str, scale: float = 1) -> None:
        self._matmul([Linear(x, name, residual.width)], native.ADD, residual, scale=scale)

    def add_mixed(self, residual: Buffer, x: Buffer, name: str, scale: float = 1) -> None:
        """`add_projection`, for a layer in which nothing after this looks across tokens."""
        self.narrow(residual, x)
        self.add_projection(residual, x, name, scale)

    def gated(self, gate: Linear, up: Linear) -> Buffer:
        return self._matmul([up], native.STORE, gate=gate)[0]

    def swiglu(self, x: Buffer | Normed, gate: str, up: str, width: int) -> Buffer:
        """silu(gate · x) * (up · x)"""
        return self.gated(Linear(x, gate, width, "silu"), Linear(x, up, width))

    def logits(self, x: Buffer | Normed, scale: float = 1, activation: str = "identity") -> None:
        if self.file.is_rotated:
            (x,) = self.project(Linear(x, "rotation_out", self.shape["width"]))
        self.before_logits = len(self.steps), x
        output = Linear(x, self._output, self.vocabulary, activation)
        self._matmul([output], native.LOGITS, NO_BUFFER, scale=scale)

    def narrow(self, *live: Buffer) -> None:
        """In the last layer, drops the rows whose logits nobody wants. Every plan does so once."""
        if self._in_last_layer:
            self.add(steps.Narrow(buffers=live))

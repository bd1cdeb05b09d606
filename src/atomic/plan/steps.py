"""The kinds of step. Each mirrors the struct of its name in plan.h, which says what it computes.

A plain `int` that stands for data is an offset into the arena, where 0 means "none".
"""

from dataclasses import FrozenInstanceError, dataclass
from typing import Any, NoReturn, dataclass_transform

from atomic._kernels import native


@dataclass(frozen=True)
class Buffer:
    """Rows of floats, one for each token of a batch. A constant has stride 0."""

    offset: int
    width: int
    stride: int


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights, packed in the arena or in the mapped file."""

    name: str  # of the tensor that it is, or is a half of
    panels: int  # 0 if it stays in the file
    address: int
    expert_bytes: int
    format: int
    rows: int
    cols: int
    grid: int = 0  # an address
    scales: int = 0


NO_BUFFER = Buffer(0, 0, 0)
NO_MATRIX = Matrix("", 0, 0, 0, 0, 0, 0)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Struct:
    """Every subclass is a frozen dataclass.

    They share these methods, since generating them for each would add 10 ms to every start.
    """

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or one is generated too
        dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(name)

    def __delattr__(self, name: str) -> NoReturn:
        raise FrozenInstanceError(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def for_binding(self) -> dict[str, Any]:
        """Returns the fields in the form that Cython fills a C struct from."""
        fields = vars(self).copy()
        for name, value in fields.items():
            if isinstance(value, (Buffer, Matrix)):
                fields[name] = vars(value)
            elif isinstance(value, Struct):
                fields[name] = value.for_binding()
            elif isinstance(value, tuple):  # a fixed array in C, with a count beside it
                items = [_for_binding(item) for item in value]
                fields[name] = items + items[:1] * (native.MAX_BRANCHES - len(items))
        return fields


def _for_binding(item: "Struct | Buffer | int") -> object:
    if isinstance(item, Struct):
        return item.for_binding()
    return vars(item) if isinstance(item, Buffer) else item


class Lora(Struct):
    a: int
    b: int
    inner: Buffer
    rank: int
    rows: int
    scale: float


NO_LORA = Lora(a=0, b=0, inner=NO_BUFFER, rank=0, rows=0, scale=0)
_NO_LORA = NO_LORA.for_binding()


class Step(Struct):
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


class Embed(Step):
    table: Matrix
    out: Buffer
    by_position: bool
    lora: Lora = NO_LORA

    def for_binding(self) -> dict[str, Any]:
        return {"lora": _NO_LORA} | super().for_binding()


class Given(Step):
    out: Buffer


class Reveal(Step):
    source: Buffer
    column: int
    pitch: int


class Norm(Step):
    source: Buffer
    out: Buffer
    weight: int
    bias: int
    groups: int
    centered: bool
    epsilon: float


class Map(Step):
    x: Buffer
    scale: Buffer
    bias: Buffer
    times: Buffer
    plus: Buffer
    out: Buffer
    activation: int
    groups: int
    pitch: int


class Bonus(Step):
    a: Buffer
    b: Buffer
    v: Buffer
    out: Buffer
    groups: int


class Shift(Step):
    source: Buffer
    out: tuple[Buffer, ...]
    mix: tuple[int, ...]
    previous: int

    def for_binding(self) -> dict[str, Any]:
        return super().for_binding() | {"count": len(self.out)}


class Operand(Struct):
    source: Buffer
    floats: Buffer
    quantized: int
    norm: int
    epsilon: float


class Product(Struct):
    weights: Matrix
    bias: int
    gate: Matrix
    gate_bias: int
    out: Buffer
    result: int
    activation: int
    scale: float
    operand: int
    lora: Lora = NO_LORA
    gate_lora: Lora = NO_LORA

    def for_binding(self) -> dict[str, Any]:
        return {"lora": _NO_LORA, "gate_lora": _NO_LORA} | super().for_binding()

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it multiplies by. Two halves of one count once."""
        return list(dict.fromkeys(m.name for m in (self.gate, self.weights) if m.rows))


class Matmul(Step):
    operands: tuple[Operand, ...]
    products: tuple[Product, ...]

    def for_binding(self) -> dict[str, Any]:
        counts = {"operand_count": len(self.operands), "product_count": len(self.products)}
        return super().for_binding() | counts


class Turns(Step):
    frequencies: int
    out: Buffer
    magnitude: float
    last: int


class Attention(Step):
    q: Buffer
    k: Buffer
    v: Buffer
    out: Buffer
    turns: Buffer
    sink_turns: Buffer
    halves: bool
    page_kind: int
    page_offset: int
    head_bytes: int
    bytes: bool
    partials: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    sinks: int
    sink_logits: int
    scale: float
    temperature: float
    period: int


class Exchange(Step):
    kept: tuple[Buffer, ...]
    gather: int
    q: Buffer = NO_BUFFER
    k: Buffer = NO_BUFFER
    v: Buffer = NO_BUFFER
    turns: Buffer = NO_BUFFER
    out: Buffer = NO_BUFFER
    queries_at: int = 0
    keys_at: int = 0
    values_at: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    behind: int = 0
    ahead: int = 0
    halves: bool = False
    scale: float = 0

    def for_binding(self) -> dict[str, Any]:
        return super().for_binding() | {"count": len(self.kept)}


class TokenTypes(Step):
    x: Buffer
    first: int
    second: int


class GLRA(Step):
    q: Buffer
    k: Buffer
    v: Buffer
    decay: Buffer
    gate: Buffer
    out: Buffer
    norm: int
    state: int
    head_floats: int
    heads: int
    head_dim: int
    epsilon: float


class Recurrence(Step):
    q: Buffer
    k: Buffer
    v: Buffer
    decay: Buffer
    strength: Buffer
    probe: Buffer
    erase: Buffer
    out: Buffer
    state: int
    rule: int
    heads: int
    key_heads: int


class Convolution(Step):
    source: Buffer
    out: Buffer
    weights: int
    bias: int
    state: int
    taps: int
    activation: int


class Route(Step):
    scores: Buffer
    source: Buffer
    slots: Buffer
    bias: int
    routing: int
    used: int
    softmax: bool
    scale: float


class Combine(Step):
    slots: Buffer
    out: Buffer


class Narrow(Step):
    buffers: tuple[Buffer, ...]
    last: bool = False

    def for_binding(self) -> dict[str, Any]:
        return super().for_binding() | {"count": len(self.buffers), "last": self.last}


def products_of(*steps: Step) -> list[Product]:
    return [product for step in steps if isinstance(step, Matmul) for product in step.products]

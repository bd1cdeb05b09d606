"""What a plan's steps read and write. This is how calibration knows every architecture."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from atomic._kernels import native
from atomic.models import family_of
from atomic.plan import Plan, steps
from atomic.plan.steps import Buffer, Step, products_of
from atomic.store.gguf import GGUF

TABLE = "token_embd.weight"

# Small and delicate; llama.cpp keeps its own of these as floats too.
_KEPT = re.compile(r"position_embd|rotation_|ffn_gate_inp|^cls\.|^dense_")
_CLAMPED = native.ACTIVATIONS["clamped_silu"]  # which is not linear in its `up` input


class Use(NamedTuple):
    """A tensor, and the product that multiplies by it."""

    name: str
    product: steps.Product


class Scalable(NamedTuple):
    """Channels that `source` can shrink if the columns of `readers` grow, with no other effect."""

    source: str  # a norm's weight, or a matrix, whose rows they are
    readers: list[str]


def as_trained(file: GGUF) -> set[str]:
    """The tensors that are in the quantized type of their training. Any change would only lose."""
    trained = family_of(file).trained_type
    return {name for name, tensor in file.tensors.items() if tensor.type.name == trained}


def changeable(plan: Plan) -> dict[str, int]:
    """The columns of each matrix but those that are `as_trained`, in the order of their use."""
    fixed = as_trained(plan.file)
    return {name: cols for name, cols in plan.arena.columns.items() if name not in fixed}


def quantizable(plan: Plan) -> dict[str, int]:
    columns, own = changeable(plan).items(), family_of(plan.file).unquantized
    return {name: cols for name, cols in columns if not (_KEPT.search(name) or name.endswith(own))}


def draft_head(plan: Plan) -> dict[str, int]:
    """The columns of each matrix of a draft head in the model's file, which no step uses."""
    prefixes = f"blk.{plan.shape['layers']}.", "mtp."
    return {
        name: tensor.shape[-1]
        for name, tensor in plan.file.tensors.items()
        if name.startswith(prefixes) and len(tensor.shape) > 1 and not _KEPT.search(name)
    }


def outputs_kept(plan: Plan) -> set[str]:
    """The output matrices that must go on reading what they were trained on, as others use them."""
    return {TABLE, "output.weight"} if draft_head(plan) else {TABLE}


def _buffers(values: Iterable[object]) -> list[Buffer]:
    """Those of the values that are buffers, constants aside."""
    return [value for value in values if isinstance(value, Buffer) and value.stride]


def _accesses(step: Step) -> tuple[list[Buffer], list[Buffer]]:
    """Returns what a step reads, and what it writes."""
    match step:
        case steps.Matmul():
            read = [operand.source for operand in step.operands]
            read += [product.out for product in step.products if product.result == native.ADD]
            return read, _buffers(product.out for product in step.products)
        case steps.Narrow():  # every row is kept
            return [], []
        case steps.Shift():
            return [step.source], list(step.out)
        case steps.Route():
            return [step.scores, step.source], [step.slots]
    fields = dict(vars(step))
    out = fields["out"] if isinstance(step, steps.Bonus | steps.Combine) else fields.pop("out")
    return _buffers(fields.values()), [out]


def _self_contained(plan: Plan) -> list[Step]:
    """A step that reads another's KV cache stores it again, as none lasts from step to step."""
    found, storing = list(plan.steps), dict[tuple[int, int], steps.Attention]()
    for index, step in enumerate(found):
        if isinstance(step, steps.Attention):
            source = storing.setdefault((step.page_kind, step.page_offset), step)
            found[index] = replace(step, k=source.k, v=source.v)
    return found


class Dataflow:
    """Of a plan that runs from a file of floats."""

    def __init__(self, plan: Plan) -> None:
        assert not plan.arena.packed
        self._plan = plan
        self.steps = _self_contained(plan)
        self._accesses = [_accesses(step) for step in self.steps]
        self._wholes: dict[int, Buffer] = {}  # by the offset of each buffer and each slice
        every = (buffer for read, written in self._accesses for buffer in read + written)
        whole = None
        for buffer in sorted(every, key=lambda each: (each.offset, -each.width)):
            if not whole or buffer.offset >= whole.offset + 4 * whole.width:
                whole = buffer
            self._wholes[buffer.offset] = whole

        self.live: list[list[Buffer]] = [[]]  # before each step, and after the last
        for read, written in reversed(self._accesses):
            needed = [buffer for buffer in self.live[0] if buffer not in written]
            needed += [self._wholes[buffer.offset] for buffer in read]
            self.live.insert(0, list({buffer.offset: buffer for buffer in needed}.values()))

        self.slots: list[int] = []  # the rows that each token has in each step; experts have more
        self.routed: list[bool] = []
        used = 0
        for step in self.steps:
            self.slots.append(used or 1)
            self.routed.append(used > 0)
            if isinstance(step, steps.Route | steps.Combine):
                used = step.used if isinstance(step, steps.Route) else 0

    def uses(self, index: int) -> list[Use]:
        products = products_of(self.steps[index])
        return [Use(name, product) for product in products for name in product.tensors]

    def operand(self, index: int, product: steps.Product) -> steps.Operand:
        step = self.steps[index]
        assert isinstance(step, steps.Matmul)
        return step.operands[product.operand]

    def scalables(self) -> list[Scalable]:
        """Norms, and the `up` matrices of gated products, that only matrices read."""
        origins: dict[int, str] = {}  # of what each buffer holds now
        readers: dict[str, list[str]] = {}
        spoilt, vectors = set[str](), self._plan.vectors
        for index, (step, (read, written)) in enumerate(
            zip(self.steps, self._accesses, strict=True)
        ):
            passed: list[Buffer] = []  # inputs that it takes linearly, channel by channel
            made: dict[int, str | None] = {}
            for name, product in self.uses(index):
                operand = self.operand(index, product)
                origin = origins.get(operand.source.offset)
                if operand.norm:
                    origin = vectors.get(operand.norm)
                elif operand.source == self._wholes[operand.source.offset]:
                    passed.append(operand.source)
                if origin:
                    readers.setdefault(origin, []).append(name)
                if len(product.tensors) == 2 and product.activation != _CLAMPED:
                    made[product.out.offset] = product.weights.name
            if isinstance(step, steps.Norm) and step.groups == 1:
                made[step.out.offset] = vectors.get(step.weight)
            elif isinstance(step, steps.Shift | steps.Route):
                passed.append(step.source)
                origin = origins.get(step.source.offset)
                made = {buffer.offset: origin for buffer in written}
            for buffer in read:
                whole = self._wholes[buffer.offset].offset
                if buffer not in passed and whole in origins:
                    spoilt.add(origins[whole])
            for buffer in written:
                origins.pop(self._wholes[buffer.offset].offset, None)
            origins |= {offset: origin for offset, origin in made.items() if origin}
        fixed = as_trained(self._plan.file)
        return [
            Scalable(source, names)
            for source, names in readers.items()
            if source not in spoilt and fixed.isdisjoint([source, *names])
        ]

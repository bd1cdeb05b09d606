"""What a plan's steps read and write. This is how calibration knows every architecture."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from atomic._kernels import native
from atomic.plan.arena import Buffer
from atomic.plan.plan import Plan

Step = tuple[str, dict[str, Any]]

TABLE = "token_embd.weight"

# Small and delicate; llama.cpp keeps its own of these as floats too.
_KEPT = re.compile(r"position_embd|rotation_|ffn_gate_inp|time_mix_[wvag][12]\.")


class Product(NamedTuple):
    """A matrix in use. Both halves of a joined tensor count as one."""

    name: str
    operand: int
    fields: dict[str, Any]  # product_t


class Scalable(NamedTuple):
    """Channels that `source` can shrink if the columns of `readers` grow, with no other effect."""

    source: str  # a norm's weight, or a matrix, whose rows they are
    readers: list[str]


def quantizable(plan: Plan) -> dict[str, int]:
    """The columns of each such matrix, in the order of their use."""
    return {name: cols for name, cols in plan.arena.columns.items() if not _KEPT.search(name)}


def _buffers(value: Any) -> Iterator[Buffer]:
    if isinstance(value, dict) and value.get("stride"):
        yield Buffer(offset=value["offset"], width=value["width"], stride=value["stride"])
    elif isinstance(value, list):
        for each in value:
            yield from _buffers(each)


def _accesses(step: Step) -> tuple[list[Buffer], list[Buffer]]:
    """What it reads, and what it writes."""
    kind, fields = step
    if kind == "matmul":
        read = [operand["source"] for operand in fields["operands"]]
        read += [
            product["out"] for product in fields["products"] if product["result"] == native.ADD
        ]
        return read, list(_buffers([product["out"] for product in fields["products"]]))
    if kind == "narrow":  # every row is kept
        return [], []
    out = "slots" if kind == "route" else "out"
    read = [value for key, value in fields.items() if key != out or kind in ("bonus", "combine")]
    return list(_buffers(read)), list(_buffers(fields[out]))


class Dataflow:
    """Of a plan that runs from a file of floats."""

    def __init__(self, plan: Plan) -> None:
        assert not plan.arena.packed
        self._plan = plan
        self.steps: list[Step] = plan.steps
        self._accesses = [_accesses(step) for step in self.steps]
        self._wholes: dict[int, Buffer] = {}  # by the offset of each buffer and each slice
        every = (buffer for read, written in self._accesses for buffer in read + written)
        whole = None
        for buffer in sorted(every, key=lambda each: (each["offset"], -each["width"])):
            if not whole or buffer["offset"] >= whole["offset"] + 4 * whole["width"]:
                whole = buffer
            self._wholes[buffer["offset"]] = whole

        self.live: list[list[Buffer]] = [[]]  # before each step, and after the last
        for read, written in reversed(self._accesses):
            needed = [buffer for buffer in self.live[0] if buffer not in written]
            needed += [self._wholes[buffer["offset"]] for buffer in read]
            self.live.insert(0, list({buffer["offset"]: buffer for buffer in needed}.values()))

        self.slots: list[int] = []  # the rows that each token has in each step; experts have more
        self.routed: list[bool] = []
        used = 0
        for step in self.steps:
            self.slots.append(used or 1)
            self.routed.append(used > 0)
            used = 0 if step[0] == "combine" else cast(int, step[1].get("used", used))

        self.addresses = {
            name: plan.file.tensors[name].stored().ctypes.data for name in plan.arena.columns
        }

    def name_of(self, matrix: dict[str, Any]) -> str:
        starts = self.addresses
        return max(
            (name for name in starts if starts[name] <= matrix["offset"]), key=starts.__getitem__
        )

    def products(self, index: int) -> list[Product]:
        kind, fields = self.steps[index]
        found = {
            (name := self.name_of(matrix)): Product(name, product["operand"], product)
            for product in (fields["products"] if kind == "matmul" else ())
            for matrix in (product["gate"], product["weights"])
            if matrix["rows"]
        }
        return list(found.values())

    def scalables(self) -> list[Scalable]:
        """Norms, and the `up` matrices of gated products, that only matrices read."""
        origins: dict[int, str] = {}  # of what each buffer holds now
        readers: dict[str, list[str]] = {}
        spoilt, vectors = set[str](), self._plan.vectors
        for index, ((kind, fields), (read, written)) in enumerate(
            zip(self.steps, self._accesses, strict=True)
        ):
            passed: list[Buffer] = []  # inputs that it takes linearly, channel by channel
            made: dict[int, str | None] = {}
            for product in self.products(index):
                operand = fields["operands"][product.operand]
                origin = origins.get(operand["source"]["offset"])
                if operand["norm"]:
                    origin = vectors.get(operand["norm"])
                elif operand["source"] == self._wholes[operand["source"]["offset"]]:
                    passed.append(operand["source"])
                if origin:
                    readers.setdefault(origin, []).append(product.name)
                gate, up = product.fields["gate"], product.fields["weights"]
                if gate["rows"] and self.name_of(gate) != self.name_of(up):
                    made[product.fields["out"]["offset"]] = self.name_of(up)
            if kind == "norm" and fields["groups"] == 1:
                made[fields["out"]["offset"]] = vectors.get(fields["weight"])
            elif kind in ("shift", "route"):
                passed.append(fields["source"])
                origin = origins.get(fields["source"]["offset"])
                made = {buffer["offset"]: origin for buffer in written}
            for buffer in read:
                whole = self._wholes[buffer["offset"]]["offset"]
                if buffer not in passed and whole in origins:
                    spoilt.add(origins[whole])
            for buffer in written:
                origins.pop(self._wholes[buffer["offset"]]["offset"], None)
            origins |= {offset: origin for offset, origin in made.items() if origin}
        return [
            Scalable(source, names) for source, names in readers.items() if source not in spoilt
        ]

"""Takes some texts through a model one step at a time, with other weights if need be.

Between steps, each text keeps only the buffers that a later step reads. So memory does not grow
with the model's depth.
"""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from atomic._kernels import native
from atomic.convert.quantize.dataflow import Dataflow, Product, Step, quantizable
from atomic.convert.quantize.formats import Bytes
from atomic.convert.quantize.metric import Floats
from atomic.models.registry import plan_for
from atomic.plan.arena import Buffer, round_up
from atomic.runtime.engine import Engine, Workers
from atomic.runtime.sequence import Sequence
from atomic.store.gguf import GGUF, TensorType

Text = list[int]  # at most MAX_ROWS tokens


class Stored(NamedTuple):
    data: Bytes
    type: TensorType


Weights = Mapping[str, Stored]  # in place of the file's


class Stepper:
    """A file of floats, ready to run in parts."""

    def __init__(self, file: GGUF, workers: Workers) -> None:
        self.file, self.plan = file, plan_for(file, pack=False, context=native.MAX_ROWS)
        self.flow, self.matrices = Dataflow(self.plan), quantizable(self.plan)
        blocks = max(self.plan.arena.columns.values()) // native.BLOCK + 1
        size = native.MAX_ROWS * max(self.flow.slots) * blocks * native.QUANTIZED_BLOCK_BYTES
        self._quantized = [
            self.plan.arena.workspace(f"quantized {index}", size)
            for index in range(native.MAX_BRANCHES)
        ]
        self.engine = Engine(self.plan, workers, None)
        self.constants = dict(self.plan.arena.constants)

    def stages(self) -> Iterator[tuple[int, list[Product]]]:
        """Each step and operand that has matrices to quantize, with those."""
        for index in range(len(self.flow.steps)):
            products = [each for each in self.flow.products(index) if each.name in self.matrices]
            for operand in dict.fromkeys(product.operand for product in products):
                yield index, [product for product in products if product.operand == operand]

    def rows(self, buffer: Buffer, count: int) -> Floats:
        start, size = buffer["offset"], 4 * count * buffer["stride"]
        values = self.engine.arena[start : start + size].view(np.float32)
        return values.reshape(count, -1)[:, : buffer["width"]]

    def _matrix(self, matrix: dict[str, Any], weights: Weights) -> dict[str, Any]:
        if not matrix["rows"] or (name := self.flow.name_of(matrix)) not in weights:
            return matrix
        data, kind = weights[name]
        old, new = (each.bytes_of(matrix["cols"]) for each in (self.file.tensors[name].type, kind))
        return matrix | {
            "offset": data.ctypes.data
            + (matrix["offset"] - self.flow.addresses[name]) // old * new,
            "expert_bytes": matrix["expert_bytes"] // old * new,
            "format": kind.number,
        }

    def _step(self, index: int, weights: Weights) -> Step:
        kind, fields = self.flow.steps[index]
        if kind == "embed" and weights:
            return kind, fields | {"table": self._matrix(fields["table"], weights)}
        if kind != "matmul" or not weights:
            return kind, fields
        products = [
            product | {key: self._matrix(product[key], weights) for key in ("weights", "gate")}
            for product in fields["products"]
        ]
        operands = fields["operands"]
        if products != fields["products"]:
            pairs = zip(operands, self._quantized, strict=True)
            operands = [operand | {"quantized": offset} for operand, offset in pairs]
        return kind, fields | {"products": products, "operands": operands}

    def runner(self, start: int, stop: int, weights: Weights) -> native.Runner:
        """A table that is the output too is replaced there only if it is not looked up."""
        last = len(self.flow.steps) - 1
        return self.engine.runner_of(
            [self._step(i, {} if i == last and not start else weights) for i in range(start, stop)]
        )


class Stream:
    """Texts that have come as far as one step."""

    def __init__(self, stepper: Stepper, texts: list[Text]) -> None:
        self._stepper, self.texts, self._at = stepper, texts, 0
        self._kept: list[list[Floats]] = [[] for _ in texts]
        self.weights: dict[str, Stored] = {}  # for the steps to come

    def _run(self, stop: int, weights: Weights) -> Iterator[Floats]:
        """Leaves each text in turn in the buffers, and gives its logits if it gets that far."""
        stepper = self._stepper
        runner = stepper.runner(self._at, stop, weights)
        width = stepper.plan.vocabulary if stop == len(stepper.flow.steps) else 1
        for text, kept in zip(self.texts, self._kept, strict=True):
            for buffer, values in zip(stepper.flow.live[self._at], kept, strict=True):
                stepper.rows(buffer, len(text))[:] = values
            sequence, logits = Sequence(stepper.plan), np.empty((len(text), width), np.float32)
            pages = sequence.make_room(len(text))
            segment = sequence.tokens, array("i", text), sequence.state, pages, len(text)
            runner.run([segment], logits)
            yield logits

    def advance(self, stop: int) -> None:
        """As near as it can: experts are not left half done."""
        flow = self._stepper.flow
        while flow.routed[stop]:
            stop -= 1
        if stop == self._at:
            return
        for number, logits in enumerate(self._run(stop, self.weights)):
            self._kept[number] = [
                self._stepper.rows(b, len(logits)).copy() for b in flow.live[stop]
            ]
        self._at = stop
        coming = {each.name for i in range(stop, len(flow.steps)) for each in flow.products(i)}
        self.weights = {name: stored for name, stored in self.weights.items() if name in coming}

    def logits(self, weights: Weights) -> Iterator[Floats]:
        """Of each text, without moving on."""
        return self._run(len(self._stepper.flow.steps), weights)

    def inputs(self, index: int, product: Product) -> Iterator[tuple[Floats, Floats | None]]:
        """For each text: what a product multiplies, and what it adds to if it does."""
        self.advance(index)
        stepper, adds = self._stepper, product.fields["result"] == native.ADD
        operand = stepper.flow.steps[index][1]["operands"][product.operand]
        width = operand["source"]["width"]
        for logits in self._run(index, self.weights):
            count = len(logits) * stepper.flow.slots[index]
            x = np.zeros((count, round_up(width) if stepper.plan.padded_columns else width), "f")
            x[:, :width] = stepper.rows(operand["source"], count)
            if operand["norm"]:
                x /= np.sqrt(np.square(x).sum(1, keepdims=True) / width + operand["epsilon"])
                x[:, :width] *= stepper.constants[operand["norm"]]
            yield x, stepper.rows(product.fields["out"], count).copy() if adds else None

"""Takes some texts through a model one step at a time, with other weights if need be.

Between steps, each text keeps only the buffers that a later step reads. So memory does not grow
with the model's depth.
"""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from atomic._kernels import native
from atomic.convert.quantize.dataflow import TABLE, Dataflow, Use, quantizable
from atomic.convert.quantize.formats import Bytes
from atomic.convert.quantize.metric import Floats
from atomic.models import plan_for
from atomic.plan import round_up
from atomic.plan.steps import Buffer, Embed, Matmul, Matrix, Step
from atomic.runtime import Engine, Sequence, Workers
from atomic.store.gguf import GGUF, TensorType

Text = list[int]  # at most MAX_ROWS tokens


class Stored(NamedTuple):
    data: Bytes
    type: TensorType


Weights = Mapping[str, Stored]  # in place of the file's


class Stepper:
    """A file of floats, ready to run in parts."""

    def __init__(self, file: GGUF, workers: Workers) -> None:
        self.file, self.plan = file, plan_for(file, pack=False)
        self.flow, self.matrices = Dataflow(self.plan), quantizable(self.plan)
        blocks = max(self.plan.arena.columns.values()) // native.BLOCK + 1
        size = native.MAX_ROWS * max(self.flow.slots) * blocks * native.QUANTIZED_BLOCK_BYTES
        self._quantized = [
            self.plan.arena.workspace(f"quantized {index}", size)
            for index in range(native.MAX_BRANCHES)
        ]
        self.engine = Engine(self.plan, workers, None)
        self.constants = dict(self.plan.arena.constants)

    def stages(self) -> Iterator[tuple[int, list[Use]]]:
        """Each step and operand that has matrices to quantize, with those."""
        for index in range(len(self.flow.steps)):
            uses = [use for use in self.flow.uses(index) if use.name in self.matrices]
            for operand in dict.fromkeys(use.product.operand for use in uses):
                yield index, [use for use in uses if use.product.operand == operand]

    def further_tables(self) -> list[str]:
        """The matrices to quantize that are only looked up, besides the embeddings."""
        names = (step.table.name for step in self.flow.steps if isinstance(step, Embed))
        return [name for name in names if name in self.matrices and name != TABLE]

    def rows(self, buffer: Buffer, count: int) -> Floats:
        start, size = buffer.offset, 4 * count * buffer.stride
        values = self.engine.arena[start : start + size].view(np.float32)
        return values.reshape(count, -1)[:, : buffer.width]

    def _matrix(self, matrix: Matrix, weights: Weights) -> Matrix:
        if matrix.name not in weights:
            return matrix
        (data, kind), tensor = weights[matrix.name], self.file.tensors[matrix.name]
        old, new = tensor.type.bytes_of(matrix.cols), kind.bytes_of(matrix.cols)
        return replace(
            matrix,
            address=data.ctypes.data + (matrix.address - tensor.stored().ctypes.data) // old * new,
            expert_bytes=matrix.expert_bytes // old * new,
            format=kind.number,
        )

    def _step(self, index: int, weights: Weights) -> Step:
        step = self.flow.steps[index]
        if isinstance(step, Embed):
            return replace(step, table=self._matrix(step.table, weights))
        if not isinstance(step, Matmul) or not any(
            use.name in weights for use in self.flow.uses(index)
        ):
            return step
        products = (
            replace(p, weights=self._matrix(p.weights, weights), gate=self._matrix(p.gate, weights))
            for p in step.products
        )
        pairs = zip(step.operands, self._quantized, strict=False)
        operands = (replace(operand, quantized=offset) for operand, offset in pairs)
        return Matmul(operands=tuple(operands), products=tuple(products))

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
            stepper.engine.workers.in_turn(runner.run, [(*segment, None, None)], logits)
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
        coming = {each.name for i in range(stop, len(flow.steps)) for each in flow.uses(i)}
        self.weights = {name: stored for name, stored in self.weights.items() if name in coming}

    def logits(self, weights: Weights) -> Iterator[Floats]:
        """Of each text, without moving on."""
        return self._run(len(self._stepper.flow.steps), weights)

    def inputs(self, index: int, use: Use) -> Iterator[tuple[Floats, Floats | None]]:
        """For each text: what a product multiplies, and what it adds to if it does."""
        self.advance(index)
        stepper, product = self._stepper, use.product
        operand, adds = stepper.flow.operand(index, product), product.result == native.ADD
        width = operand.source.width
        for logits in self._run(index, self.weights):
            count = len(logits) * stepper.flow.slots[index]
            x = np.zeros((count, round_up(width) if stepper.plan.padded_columns else width), "f")
            x[:, :width] = stepper.rows(operand.source, count)
            if operand.norm:
                x /= np.sqrt(np.square(x).sum(1, keepdims=True) / width + operand.epsilon)
                x[:, :width] *= stepper.constants[operand.norm]
            yield x, stepper.rows(product.out, count).copy() if adds else None

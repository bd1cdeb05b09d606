"""Adds LoRA terms to the products and tables of a finished plan, whatever its family."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.plan import steps
from atomic.plan.arena import round_up
from atomic.plan.plan import Plan
from atomic.plan.steps import NO_LORA, Buffer, Lora, Matrix

Floats = NDArray[np.float32]

_TOP_EXPONENT = 14  # F16 ends at 2**16, and a trained B can lie among its subnormals


class LowRank(NamedTuple):
    """What an adapter adds to a stack of matrices: `b @ a`. A plain matrix is a stack of one."""

    a: Floats  # [experts, rank, columns]
    b: Floats  # [experts, rows, rank]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.b), self.b.shape[1], self.a.shape[2]


def _padded(values: Floats, *multiples: int) -> Floats:
    shape = list(map(round_up, values.shape, multiples))
    padded = np.zeros(shape, np.float32)
    padded[tuple(map(slice, values.shape))] = values
    return padded


class _Placer:
    def __init__(self, plan: Plan, terms: Mapping[str, LowRank]) -> None:
        self._plan, self._terms = plan, terms
        self.placed: set[str] = set()
        self.hash = hashlib.sha256()

    def _store(self, values: NDArray[np.floating]) -> int:
        flat = np.ascontiguousarray(values).reshape(-1)
        self.hash.update(flat.data)
        return self._plan.arena.constant(flat.view(np.float32))

    def _store_halves(self, values: Floats) -> tuple[int, float]:
        """Returns the offset, and the power of two that the stored values are to be scaled by."""
        exponent = math.frexp(np.abs(values).max())[1] - _TOP_EXPONENT
        return self._store(np.ldexp(values, -exponent).astype(np.float16)), 2.0**exponent

    def _lora(self, name: str, a: int, scale: float, b: Floats, inner: Buffer) -> Lora:
        experts, rows, rank = (b := _padded(b, 1, native.STRIP, native.RANK_GROUP)).shape
        offset, factor = self._store_halves(
            b.reshape(experts, -1, native.STRIP, rank).swapaxes(2, 3)
        )
        self.hash.update(f"{name} {scale * factor}".encode())
        return Lora(a=a, b=offset, inner=inner, rank=rank, rows=rows, scale=scale * factor)

    def for_table(self, name: str) -> Lora:
        self.placed.add(name)
        a, b = self._terms[name]
        table = _padded(b[0], 1, native.RANK_GROUP)
        inner = Buffer(self._store(table), table.shape[1], table.shape[1])
        return self._lora(name, 0, 1, a.swapaxes(1, 2), inner)

    def _for_matrix(self, name: str, matrix: Matrix, role: str, slots: int) -> Lora:
        if name not in self._terms:
            return NO_LORA
        self.placed.add(name)
        plan, (a, b) = self._plan, self._terms[name]
        if matrix.rows < b.shape[1]:  # a half
            is_first = matrix.address == plan.file.tensors[name].stored().ctypes.data
            b = b[:, : matrix.rows] if is_first else b[:, matrix.rows :]
        if not (live := b.any((0, 1))).any():  # joined terms leave zeros in each other's rows
            return NO_LORA
        experts, rank, cols = (a := _padded(a[:, live], 1, native.RANK_GROUP, native.BLOCK)).shape
        groups = a.reshape(experts, -1, native.RANK_GROUP, cols // native.BLOCK, native.BLOCK)
        plan.token_work += (work := rank * (cols + matrix.rows) * slots)
        plan.weight_bytes += 2 * work
        inner = plan.arena.buffer(role, rank, slots)
        return self._lora(name, *self._store_halves(groups.swapaxes(2, 3)), b[..., live], inner)

    def for_matmul(self, step: steps.Matmul, slots: int) -> steps.Matmul:
        operands, products = list(step.operands), []
        for i, product in enumerate(step.products):
            # A table that is also the output matrix is adapted apart in each use.
            name = "output.weight" if product.result == native.LOGITS else product.weights.name
            lora = self._for_matrix(name, product.weights, f"lora {i}", slots)
            gate = self._for_matrix(product.gate.name, product.gate, f"gate lora {i}", slots)
            products.append(replace(product, lora=lora, gate_lora=gate))
            operand = operands[product.operand]
            if (lora.rank or gate.rank) and not operand.floats.offset:
                floats, role = operand.source, f"normed {product.operand}"
                if operand.norm:
                    floats = self._plan.arena.buffer(role, floats.width, slots)
                operands[product.operand] = replace(operand, floats=floats)
        return replace(step, operands=tuple(operands), products=tuple(products))


def add_terms(plan: Plan, terms: Mapping[str, LowRank]) -> set[str]:
    """Takes terms by the name of their tensor, in its shape. Returns those that no step reads."""
    placer, slots = _Placer(plan, terms), 1
    for index, step in enumerate(plan.steps):
        match step:
            case steps.Route():
                slots = step.used
            case steps.Combine():
                slots = 1
            case steps.Matmul():
                plan.steps[index] = placer.for_matmul(step, slots)
            case steps.Embed() if step.table.name in terms and not step.by_position:
                plan.steps[index] = replace(step, lora=placer.for_table(step.table.name))
    plan.adapter_hash = int(placer.hash.hexdigest(), 16)
    return terms.keys() - placer.placed

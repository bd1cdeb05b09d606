"""The C kernels of `_kernels/training.h`, as functions that PyTorch can differentiate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomic import _kernels
from atomic._kernels import native

MULTIPLE = 16  # of every width, and of the number of rows


class Rows:
    """Sequences laid end to end, and the type of their activations."""

    def __init__(self, lengths: Sequence[int], dtype: torch.dtype) -> None:
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        self.count, self.longest, self.dtype = int(bounds[-1]), max(lengths), dtype
        self.kernels = native.Packing(_kernels.choose().table, bounds, dtype == torch.bfloat16)


def _addresses(**arrays: Tensor) -> dict[str, int]:
    assert all(array.is_contiguous() for array in arrays.values())
    return {name: array.data_ptr() for name, array in arrays.items()}


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class Mix(torch.autograd.Function):
    """Gives x + update, and its normed and shifted forms [branches, rows, width]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, now: Tensor, before: Tensor, rows: Rows, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        branches, width = now.shape
        total, out = torch.empty_like(x), update.new_empty(branches, *x.shape)
        scratch = _floats(2, width)
        arrays = _addresses(
            x=x, update=update, now=now, before=before, sum=total, out=out, scratch=scratch
        )
        rows.kernels.mix(arrays, width, branches, epsilon)
        ctx.save_for_backward(total, now, before)
        ctx.settings = rows, epsilon, scratch
        return total, out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (total, now, before), (rows, epsilon, scratch) = ctx.saved_tensors, ctx.settings
        d_sum, d_out = (gradient.contiguous() for gradient in given)
        found = {
            "d_x": torch.empty_like(total),
            "d_update": d_out.new_empty(total.shape),
            "d_now": torch.zeros_like(now),
            "d_before": torch.zeros_like(before),
        }
        arrays = _addresses(
            sum=total, now=now, before=before, scratch=scratch, d_sum=d_sum, d_out=d_out, **found
        )
        rows.kernels.mix(arrays, now.shape[1], len(now), epsilon)
        return (*found.values(), None, None)


class Recall(torch.autograd.Function):
    """From q, k, v, decay and gate [5, rows, inner] to the input of the output matrix."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, bias: Tensor, norm: Tensor, rows: Rows, epsilon: float
    ) -> Tensor:
        out, recalled = torch.empty_like(projected[0]), _floats(*projected.shape[1:])
        ctx.save_for_backward(projected, bias, norm, recalled)
        ctx.settings = rows, epsilon
        Recall._call(rows, epsilon, (projected, bias, norm, recalled), out=out)
        return out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (projected, bias, norm, _) = saved = ctx.saved_tensors
        found = {
            "d_projected": torch.empty_like(projected),
            "d_bias": torch.zeros_like(bias),
            "d_norm": torch.zeros_like(norm),
        }
        rows, epsilon = ctx.settings
        Recall._call(rows, epsilon, saved, d_out=given[0].contiguous(), **found)
        return (*found.values(), None, None)

    @staticmethod
    def _call(rows: Rows, epsilon: float, saved: Sequence[Tensor], **more: Tensor) -> None:
        projected, bias, norm, recalled = saved
        scratch = _floats(native.RECALL_PLANES, rows.longest + 1, len(norm))
        arrays = _addresses(
            projected=projected, bias=bias, norm=norm, recalled=recalled, scratch=scratch, **more
        )
        rows.kernels.recall(arrays, projected.shape[2] // len(norm), len(norm), epsilon)


class Gate(torch.autograd.Function):
    """silu(gate) * up, from [2, rows, hidden]."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, rows: Rows) -> Tensor:
        out = torch.empty_like(projected[0])
        rows.kernels.gate(_addresses(projected=projected, out=out), out.shape[1])
        ctx.save_for_backward(projected)
        ctx.rows = rows
        return out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor, None]:
        (projected,), d_out = ctx.saved_tensors, given[0].contiguous()
        d_projected = torch.empty_like(projected)
        arrays = _addresses(projected=projected, d_out=d_out, d_projected=d_projected)
        ctx.rows.kernels.gate(arrays, d_out.shape[1])
        return d_projected, None

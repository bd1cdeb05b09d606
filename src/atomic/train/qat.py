"""Quantization-aware training: the network runs on rounded weights, and the gradient of those
goes to the weights as they were (a straight-through estimator).

Every rounded weight is one that its tensor type holds exactly, and that plain rounding keeps.
"""

import torch
from torch import Tensor

from atomic._kernels.native import BLOCK
from atomic.train.parameters import Parameters

# Parts of the budget. Floats find a model's circuits sooner, and these survive a slow rounding.
_FLOATS_UNTIL, ROUNDED_FROM = 0.4, 0.7


def _on_grid(weights: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    scales = scales.half().float()
    scales = scales * (scales.abs() >= torch.finfo(torch.half).tiny)  # or rounding again would move
    return (weights / scales).nan_to_num_(0).round_().clamp_(lowest, highest).mul_(scales)


def _q8_0(weights: Tensor) -> Tensor:
    blocks = weights.view(-1, BLOCK)
    return _on_grid(blocks, blocks.abs().amax(1, keepdim=True) / 127, -127, 127).view_as(weights)


def _q4_0(weights: Tensor) -> Tensor:
    blocks = weights.view(-1, BLOCK)
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    return _on_grid(blocks, torch.where(high > -low, high, low) / -8, -8, 7).view_as(weights)


def _ternary(weights: Tensor) -> Tensor:
    """As BitNet b1.58, but for each row, and with the scale that loses least of a bell curve."""
    return _on_grid(weights, 1.5 * weights.abs().mean(-1, keepdim=True), -1, 1)


def rounded(parameters: Parameters, scheme: str | None, progress: float = 1) -> Parameters:
    """Early in a run, the weights go only part of the way to the rounded ones."""
    share = (progress - _FLOATS_UNTIL) / (ROUNDED_FROM - _FLOATS_UNTIL)
    if scheme is None or share <= 0:
        return parameters
    matrix = {"q4_0": _q4_0, "ternary": _ternary}[scheme]
    changed = {name: matrix(p) for name, p in parameters.items() if name.startswith("matrix.")}
    changed["table"] = _q8_0(parameters["table"])
    if share < 1:
        changed = {name: parameters[name].lerp(p, share) for name, p in changed.items()}
    return parameters | changed

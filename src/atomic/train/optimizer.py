"""Muon for the stacks of matrices, and AdamW for the rest."""

import math
from concurrent.futures import Executor

import torch
from torch import Tensor

from atomic.train.parameters import Parameters

_MOMENTUM, _BETAS, _EPSILON = 0.9, (0.9, 0.98), 1e-9
_WEIGHT_DECAY = 0.05
_BOOSTS = {"logit": 5, "table": 2}  # of the rate: what passes through a sigmoid has far to go
# Odd polynomials that, one after another, take singular values from 0.01 to 1 towards 1.
_QUINTICS = (8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.525)


def _orthogonal(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings every singular value of each matrix near to 1, by Newton-Schulz iteration."""
    tall = stack.shape[1] > stack.shape[2]
    x: Tensor = (stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-20)).to(dtype)
    x = x.mT.contiguous() if tall else x
    for a, b, c in _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Optimizer:
    def __init__(self, parameters: Parameters, dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        self.state = {f"mean.{name}": torch.zeros_like(p) for name, p in parameters.items()}
        self.state |= {
            f"square.{name}": torch.zeros_like(p)
            for name, p in parameters.items()
            if not name.startswith("matrix.")
        }

    def _muon(self, parameter: Tensor, mean: Tensor, gradient: Tensor, rate: float) -> None:
        mean.lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonal(gradient.lerp_(mean, _MOMENTUM), self._dtype)
        size = 0.2 * math.sqrt(max(parameter.shape[1:]))  # AdamW's, so that one rate serves both
        parameter.mul_(1 - rate * _WEIGHT_DECAY).add_(direction, alpha=-rate * size)

    def _adam(self, name: str, gradient: Tensor, rate: float, step: int) -> None:
        parameter, mean = self._parameters[name], self.state[f"mean.{name}"]
        if name == "table":
            parameter.mul_(1 - rate * _WEIGHT_DECAY)
        rate *= _BOOSTS.get(name.partition(".")[0], 1)
        mean.lerp_(gradient, 1 - _BETAS[0])
        square = self.state[f"square.{name}"].lerp_(gradient.square(), 1 - _BETAS[1])
        spread = (square / (1 - _BETAS[1] ** step)).sqrt_().add_(_EPSILON)
        parameter.addcdiv_(mean, spread, value=-rate / (1 - _BETAS[0] ** step))

    def step(self, gradients: Parameters, rate: float, step: int, pool: Executor) -> None:
        """`step` counts from 1. Uses up the gradients."""
        jobs = []
        for name, gradient in gradients.items():
            if name.startswith("matrix."):
                tensors = self._parameters[name], self.state[f"mean.{name}"], gradient
                stacks = [tensor.view(-1, *tensor.shape[-2:]) for tensor in tensors]
                each = max(1, 200_000 // stacks[0][0].numel())  # matrices in a job
                parts = zip(*(stack.split(each) for stack in stacks), strict=True)
                jobs += [pool.submit(self._muon, p, mean, g, rate) for p, mean, g in parts]
            else:
                jobs.append(pool.submit(self._adam, name, gradient, rate, step))
        for job in jobs:
            job.result()

"""Muon for the blocks' matrices and AdamW for the rest, as one job per parameter."""

import math
from concurrent.futures import Executor

import torch
from torch import Tensor

_MOMENTUM, _BETAS, _EPSILON = 0.95, (0.9, 0.98), 1e-9
_WEIGHT_DECAY = 0.05
_LOGIT_BOOST = 5  # token shifts and gate biases pass through a sigmoid, and have far to go
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


def _orthogonal(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings every singular value near to 1, by Newton-Schulz iteration."""
    tall = len(matrix) > matrix.shape[1]
    x = (matrix / (matrix.norm() + 1e-20)).to(dtype)
    x = x.T.contiguous() if tall else x
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Optimizer:
    def __init__(self, parameters: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        self.state = {f"mean.{name}": torch.zeros_like(p) for name, p in parameters.items()}
        self.state |= {
            f"square.{name}": torch.zeros_like(p)
            for name, p in parameters.items()
            if p.ndim != 2 or ".blocks." not in name
        }

    @torch.no_grad()
    def _update(self, name: str, gradient: Tensor, rate: float, step: int) -> None:
        parameter, mean = self._parameters[name], self.state[f"mean.{name}"]
        if parameter.ndim == 2:
            parameter.mul_(1 - rate * _WEIGHT_DECAY)
        elif ".mu_" in name or name.endswith(".bias"):
            rate *= _LOGIT_BOOST
        if (square := self.state.get(f"square.{name}")) is None:
            mean.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonal(gradient.lerp(mean, _MOMENTUM), self._dtype)
            # This scale makes the update as large as AdamW's, so that one rate serves both.
            parameter.add_(direction, alpha=-rate * 0.2 * math.sqrt(max(parameter.shape)))
        else:
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            spread = (square / (1 - _BETAS[1] ** step)).sqrt_().add_(_EPSILON)
            parameter.addcdiv_(mean, spread, value=-rate / (1 - _BETAS[0] ** step))

    def step(
        self, gradients: dict[str, Tensor], scale: float, rate: float, step: int, pool: Executor
    ) -> None:
        """`step` counts from 1."""

        def update(name: str) -> None:
            self._update(name, gradients[name] * scale, rate, step)

        large = [name for name, gradient in gradients.items() if gradient.ndim == 2]
        jobs = [pool.submit(update, name) for name in large]
        for name in gradients.keys() - large:
            update(name)
        for job in jobs:
            job.result()

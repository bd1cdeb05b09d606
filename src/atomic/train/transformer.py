"""A Llama-style transformer of an ATOMIC model's shape: the baseline for associative recall."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from atomic.models.atomic import AtomicConfig
from atomic.train.network import SoftTargets, split_like
from atomic.train.parameters import Parameters
from atomic.train.sources import Sample
from atomic.train.trainer import targets_of

_ROPE_BASE = 1e6


def _rotated(x: Tensor) -> Tensor:
    """RoPE on [batch, head, time, channel]."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * _ROPE_BASE ** -(torch.arange(half) / half)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.split(half, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Transformer:
    """Has `Network`'s interface, by autograd."""

    def __init__(self, like: Parameters, config: AtomicConfig, dtype: torch.dtype) -> None:
        """Starts from those of an ATOMIC model's start values that it has a use for."""
        self.parameters = {name: p for name, p in like.items() if not name.startswith("logit.")}
        self.parameters["matrix.project"] = like["matrix.project"][:, :3].contiguous()
        del self.parameters["scale.head"]
        self.config, self.dtype = config, dtype
        self.size = sum(map(torch.numel, self.parameters.values()))

    def arrange(self, progress: float = 1) -> None:
        """The parameters are used as they are."""

    def _logits(self, p: Parameters, sample: Sample) -> Tensor:
        c, x = self.config, p["table"][sample.ids[:-1]]

        def normed(scale: Tensor) -> Tensor:
            return (functional.rms_norm(x, [c.d_model], eps=c.rms_norm_eps) * scale).to(self.dtype)

        def matrix(name: str) -> Tensor:
            return p[f"matrix.{name}"][layer].to(self.dtype).mT

        for layer in range(c.n_layers):
            projected = normed(p["scale.glra"][layer]) @ matrix("project")
            q, k, v = projected.unflatten(-1, (c.n_heads, c.d_head)).transpose(1, 2).split(1)
            attended = functional.scaled_dot_product_attention(
                _rotated(q), _rotated(k), v, is_causal=True, scale=1 / math.sqrt(c.d_head)
            )
            x = x + attended[0].transpose(0, 1).flatten(1) @ matrix("output")
            gate, up = normed(p["scale.ffn"][layer]) @ matrix("expand")
            x = x + (functional.silu(gate) * up) @ matrix("down")
        x = x[[position - 1 for position in sample.scored]]
        return (normed(p["scale.final"]) @ p["table"][: c.vocab_size].to(self.dtype).T).float()

    def run(
        self, shard: list[Sample], soft_targets: SoftTargets | None = None
    ) -> tuple[float, Tensor]:
        p = {name: tensor.detach().requires_grad_() for name, tensor in self.parameters.items()}
        logits = torch.cat([self._logits(p, sample) for sample in shard])
        loss = functional.cross_entropy(logits, targets_of(shard), reduction="sum")
        gradients = torch.autograd.grad(loss, list(p.values()))
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

    def gradients(self, flat: Tensor) -> Parameters:
        return split_like(flat, self.parameters)

    def logits(self, shard: list[Sample]) -> Tensor:
        return torch.cat([self._logits(self.parameters, sample) for sample in shard])

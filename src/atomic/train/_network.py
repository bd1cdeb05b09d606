"""ATOMIC as it is trained: `AtomicLM`'s parameters, run through the fused kernels."""

import math

import torch
from torch import Tensor, nn

from atomic._atomic_config import AtomicConfig
from atomic._torch_model import AtomicLM
from atomic.train._fused import Gate, Mix, Recall, Rows

Weights = dict[str, Tensor]

INITIAL_DEVIATION = 0.02
INITIAL_FORGETTING = (0.5, 0.001)  # 1 - decay, spaced logarithmically within each head


def new_model(config: AtomicConfig) -> AtomicLM:
    """Starts with long memories and decided token shifts, from which recall is learnt far sooner."""
    model = AtomicLM(config)
    forgetting = torch.logspace(*map(math.log10, INITIAL_FORGETTING), config.d_head)
    for name, parameter in model.named_parameters():
        if ".mu_" in name:
            nn.init.normal_(parameter, std=2)
        elif name.endswith("w_g.bias"):
            parameter.data = torch.logit(forgetting).repeat(config.n_heads)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name.endswith(("w_o.weight", "w_down.weight")):
            nn.init.normal_(parameter, std=INITIAL_DEVIATION / math.sqrt(2 * config.n_layers))
        elif parameter.ndim == 2:
            nn.init.normal_(parameter, std=INITIAL_DEVIATION)
    return model


class Network:
    """`weights` arranges the parameters once a step; `logits` may then run on many threads."""

    def __init__(self, model: AtomicLM, config: AtomicConfig, dtype: torch.dtype) -> None:
        self.model, self.config, self.dtype = model, config, dtype

    def weights(self) -> Weights:
        named = dict(self.model.named_parameters(remove_duplicate=False))

        def stacked(pattern: str, letters: str | tuple[str, ...]) -> Tensor:
            return torch.stack([named[pattern.format(letter)] for letter in letters])

        def matrices(pattern: str, letters: str | tuple[str, ...]) -> Tensor:
            return stacked(pattern, letters).to(self.dtype)

        final = named["model.ln_f.weight"][None]
        weights = {
            "embeddings": named["model.embeddings.weight"],
            "final.now": final,
            "final.before": final * 0,
            "head": named["lm_head.weight"].to(self.dtype),
        }
        for layer in range(self.config.n_layers):
            block = f"model.blocks.{layer}"
            for part, norm, mu in (
                ("glra", "ln_1", stacked(f"{block}.glra.mu_{{}}", "qkvgr")),
                ("ffn", "ln_2", named[f"{block}.ffn.mu_ffn"][None]),
            ):
                scale = named[f"{block}.{norm}.weight"]
                weights[f"{layer}.{part}.now"] = scale * torch.sigmoid(mu)
                weights[f"{layer}.{part}.before"] = scale * torch.sigmoid(-mu)
            weights |= {
                f"{layer}.project": matrices(f"{block}.glra.w_{{}}.weight", "qkvgr"),
                f"{layer}.bias": stacked(f"{block}.glra.w_{{}}.bias", "gr"),
                f"{layer}.norm": named[f"{block}.glra.head_norm.weight"],
                f"{layer}.output": named[f"{block}.glra.w_o.weight"].to(self.dtype),
                f"{layer}.expand": matrices(f"{block}.ffn.w_{{}}.weight", ("gate", "up")),
                f"{layer}.down": named[f"{block}.ffn.w_down.weight"].to(self.dtype),
            }
        return weights

    def logits(self, w: Weights, ids: Tensor, lengths: list[int], wanted: Tensor) -> Tensor:
        """Of the rows `wanted` among `ids`, which are sequences of `lengths` laid end to end."""
        rows, epsilon = Rows(lengths, self.dtype), self.config.rms_norm_eps

        def mix(x: Tensor, update: Tensor, name: str) -> tuple[Tensor, Tensor]:
            total, out = Mix.apply(x, update, w[f"{name}.now"], w[f"{name}.before"], rows, epsilon)
            return total, out

        x = nn.functional.embedding(ids, w["embeddings"])
        update = torch.zeros_like(x, dtype=self.dtype)
        for layer in range(self.config.n_layers):
            x, shifted = mix(x, update, f"{layer}.glra")
            projected = torch.bmm(shifted, w[f"{layer}.project"].mT)
            recalled = Recall.apply(projected, w[f"{layer}.bias"], w[f"{layer}.norm"], rows, epsilon)
            x, shifted = mix(x, recalled @ w[f"{layer}.output"].T, f"{layer}.ffn")
            expanded = torch.bmm(shifted.expand(2, -1, -1), w[f"{layer}.expand"].mT)
            update = Gate.apply(expanded, rows) @ w[f"{layer}.down"].T
        normed = mix(x, update, "final")[1].squeeze(0)
        return (normed.index_select(0, wanted) @ w["head"].T).float()

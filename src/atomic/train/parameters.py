"""ATOMIC's parameters as they are trained: stacked over the layers, and zero-padded to tiles.

A name's prefix tells the optimizer how to treat it. Padding has no gradient, so it stays zero.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from atomic._kernels import native
from atomic.models.atomic import AtomicConfig
from atomic.train.vocabulary import traits

Parameters = dict[str, Tensor]

INITIAL_DEVIATION = 0.02
# At width 128, a token then outweighs the first updates to the residual stream. Both shrink with
# the root of the width, which keeps the first logits as they are.
_TABLE_DEVIATION, _FINAL_SCALE = 0.16, 0.4
INITIAL_FORGETTING = (0.5, 0.001)  # 1 - decay, spaced logarithmically within each head


def padded(size: int) -> int:
    return size + -size % native.TRAINING_TILE


def by_checkpoint_name(p: Parameters, config: AtomicConfig) -> Parameters:
    """Views of the parameters in a checkpoint's layout."""
    hidden = config.d_ffn
    views = {
        "model.embeddings.weight": p["table"][: config.vocab_size],
        "model.ln_f.weight": p["scale.final"],
    }
    for layer in range(config.n_layers):
        block = {
            "ln_1.weight": p["scale.glra"][layer, 0],
            "glra.w_o.weight": p["matrix.output"][layer],
            "glra.w_g.bias": p["logit.bias"][layer, 0],
            "glra.w_r.bias": p["logit.bias"][layer, 1],
            "glra.head_norm.weight": p["scale.head"][layer],
            "ln_2.weight": p["scale.ffn"][layer, 0],
            "ffn.mu_ffn": p["logit.ffn"][layer, 0],
            "ffn.w_gate.weight": p["matrix.expand"][layer, 0, :hidden],
            "ffn.w_up.weight": p["matrix.expand"][layer, 1, :hidden],
            "ffn.w_down.weight": p["matrix.down"][layer, :, :hidden],
        }
        for branch, letter in enumerate("qkvgr"):
            block[f"glra.mu_{letter}"] = p["logit.glra"][layer, branch]
            block[f"glra.w_{letter}.weight"] = p["matrix.project"][layer, branch]
        views |= {f"model.blocks.{layer}.{name}": view for name, view in block.items()}
    return views


def _start_copying(p: Parameters, layer: int, head_dim: int, generator: torch.Generator) -> None:
    """Makes a layer predict what followed the current token before, and remember it for long.

    Keys are the previous token and queries the current one, through the same matrix; the output
    undoes the values' matrix.
    """
    q, k, v, _, _ = p["matrix.project"][layer]
    k.copy_(torch.nn.init.orthogonal_(q, generator=generator))
    p["matrix.output"][layer] = 0.3 * torch.nn.init.orthogonal_(v, generator=generator).T
    p["logit.glra"][layer, :3] = torch.tensor([3, -3, 3])[:, None]
    p["logit.bias"][layer, 0].view(-1, head_dim)[:] = torch.logit(
        torch.logspace(-1.5, -3, head_dim)
    )


def _start_table(table: Tensor, tokens: Mapping[str, int], generator: torch.Generator) -> None:
    """Tokens that share a trait start near each other."""
    shared = defaultdict[str, Tensor](lambda: torch.randn(table.shape[1], generator=generator))
    for text, token in tokens.items():
        row = table[token] / INITIAL_DEVIATION + sum(shared[trait] for trait in traits(text))
        table[token] = row * (_TABLE_DEVIATION * math.sqrt(128 / len(row)) / row.std())


def initial(
    config: AtomicConfig, tokens: Mapping[str, int], seed: int, copying: bool = True
) -> Parameters:
    """Long memories, decided token shifts, and later layers that can copy from the start."""
    layers, width, inner = config.n_layers, config.d_model, config.n_heads * config.d_head
    fastest, slowest = map(math.log10, INITIAL_FORGETTING)
    forgetting = torch.logspace(fastest, slowest, config.d_head)
    parameters = {
        "table": torch.zeros(padded(config.vocab_size), width),
        "matrix.project": torch.zeros(layers, 5, inner, width),
        "matrix.output": torch.zeros(layers, width, inner),
        "matrix.expand": torch.zeros(layers, 2, padded(config.d_ffn), width),
        "matrix.down": torch.zeros(layers, width, padded(config.d_ffn)),
        "logit.glra": torch.zeros(layers, 5, width),
        "logit.ffn": torch.zeros(layers, 1, width),
        "logit.bias": torch.zeros(layers, 2, inner),
        "scale.glra": torch.ones(layers, 1, width),
        "scale.ffn": torch.ones(layers, 1, width),
        "scale.head": torch.ones(layers, config.d_head),
        "scale.final": torch.full([width], _FINAL_SCALE * math.sqrt(128 / width)),
    }
    parameters["logit.bias"][:, 0] = torch.logit(forgetting).repeat(config.n_heads)
    generator = torch.Generator().manual_seed(seed % 2**63)
    for name, view in by_checkpoint_name(parameters, config).items():
        if ".mu_" in name:
            view.normal_(std=2, generator=generator)
        elif name.endswith(("w_o.weight", "w_down.weight")):
            view.normal_(std=INITIAL_DEVIATION / math.sqrt(2 * layers), generator=generator)
        elif view.ndim == 2:
            view.normal_(std=INITIAL_DEVIATION, generator=generator)
    _start_table(parameters["table"], tokens, generator)
    for layer in range(layers // 2, layers) if copying else ():
        _start_copying(parameters, layer, config.d_head, generator)
    return parameters

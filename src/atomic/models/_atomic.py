"""ATOMIC, by UnikAI Lab: token shift and gated linear recurrent attention, with no KV cache."""

import numpy as np
from numpy.typing import NDArray

from atomic._gguf import GGUF
from atomic.models._plan import Linear, Plan

FORMAT_VERSION = 1
BRANCHES = ("q", "k", "v", "decay", "gate")


def write_plan(file: GGUF, plan: Plan) -> None:
    if (version := file.count("atomic.format_version")) > FORMAT_VERSION:
        raise file.error(f"ATOMIC format version {version} is newer than this release; upgrade it")
    layers = file.count("atomic.block_count")
    width = file.count("atomic.embedding_length")
    hidden = file.count("atomic.feed_forward_length")
    heads = file.count("atomic.attention.head_count")
    head_dim = file.count("atomic.attention.key_length")
    epsilon = file.positive("atomic.attention.layer_norm_rms_epsilon")
    plan.padded_columns = True
    plan.shape = {
        "layers": layers,
        "width": width,
        "feed_forward": hidden,
        "heads": heads,
        "head_dim": head_dim,
    }

    def mix(name: str) -> NDArray[np.float64]:
        mu = plan.arena.vector(name, width).astype(np.float64)
        return 0.5 + 0.5 * np.tanh(mu / 2)  # the sigmoid, in a form that cannot overflow

    x = plan.embed(width)
    for layer in range(layers):
        block = f"blk.{layer}"

        n = plan.rmsnorm(x, f"{block}.attn_norm", epsilon)
        shifted = plan.shift(n, [mix(f"{block}.glra_{branch}.mu") for branch in BRANCHES])
        projected = plan.project(
            *(
                Linear(source, f"{block}.glra_{branch}", heads * head_dim)
                for source, branch in zip(shifted, BRANCHES, strict=True)
            )
        )
        recalled = plan.glra(projected, heads, f"{block}.glra_norm", epsilon)
        plan.add_projection(x, recalled, f"{block}.glra_output")

        n = plan.rmsnorm(x, f"{block}.ffn_norm", epsilon)
        (f,) = plan.shift(n, [mix(f"{block}.ffn.mu")])
        if layer == layers - 1:
            plan.narrow(x, f)
        gated = plan.swiglu(f, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")

    plan.logits(plan.rmsnorm(x, "output_norm", epsilon))

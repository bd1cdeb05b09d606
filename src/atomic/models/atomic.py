"""ATOMIC, by UnikAI Lab: token shift and gated linear recurrent attention, with no KV cache."""

import numpy as np
from numpy.typing import NDArray

from atomic.plan.plan import Linear, Plan
from atomic.plan.recurrence import glra

FORMAT_VERSION = 1
BRANCHES = ("q", "k", "v", "decay", "gate")


def write_plan(plan: Plan) -> None:
    file = plan.file
    if (version := file.count("atomic.format_version")) > FORMAT_VERSION:
        raise file.error(f"ATOMIC format version {version} is newer than this release; upgrade it")
    width, hidden = plan.count("embedding_length"), plan.count("feed_forward_length")
    heads, head_dim = plan.count("attention.head_count"), plan.count("attention.key_length")
    plan.padded_columns = True
    plan.shape = {"width": width, "feed_forward": hidden, "heads": heads, "head_dim": head_dim}

    def mix(name: str) -> NDArray[np.float64]:
        mu = plan.arena.values(name, width).astype(np.float64)
        return 0.5 + 0.5 * np.tanh(mu / 2)  # the sigmoid, in a form that cannot overflow

    x = plan.embed(width)
    for _, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        shifted = plan.shift(n, [mix(f"{block}.glra_{branch}.mu") for branch in BRANCHES])
        projected = plan.project(
            *(
                Linear(source, f"{block}.glra_{branch}", heads * head_dim)
                for source, branch in zip(shifted, BRANCHES, strict=True)
            )
        )
        recalled = glra(plan, projected, heads, f"{block}.glra_norm", plan.epsilon)
        plan.add_projection(x, recalled, f"{block}.glra_output")

        n = plan.rmsnorm(x, f"{block}.ffn_norm")
        (f,) = plan.shift(n, [mix(f"{block}.ffn.mu")])
        plan.narrow(x, f)
        gated = plan.swiglu(f, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")

    plan.logits(plan.rmsnorm(x, "output_norm"))

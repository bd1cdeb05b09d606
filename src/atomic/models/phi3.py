"""Phi-3 and Phi-4: llama with its matrices joined, and perhaps a sliding window."""

from atomic.plan.attention import Attention
from atomic.plan.plan import Linear, Plan


def write_plan(plan: Plan) -> None:
    attention, window = Attention(plan), plan.count("attention.sliding_window", 0, least=0)
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        plan.add_mixed(x, attention(qkv, rope, window=window), f"{block}.attn_output")

        n, both = plan.rmsnorm(x, f"{block}.ffn_norm"), f"{block}.ffn_up"
        gated = plan.gated(Linear(n, both, hidden, "silu", half=0), Linear(n, both, hidden, half=1))
        plan.add_projection(x, gated, f"{block}.ffn_down")
    plan.logits(plan.rmsnorm(x, "output_norm"))

"""LFM2, with or without experts: gated short convolutions, and some layers of attention."""

from atomic.plan.attention import Attention
from atomic.plan.feed_forward import add_feed_forward
from atomic.plan.plan import Linear, Plan, split
from atomic.plan.recurrence import convolve


def write_plan(plan: Plan) -> None:
    attention, width = Attention(plan), plan.count("embedding_length")
    window = plan.count("attention.sliding_window", 0, least=0)
    x = plan.embed(width)
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if attention.kv_heads(layer):
            qkv = attention.norm(attention.project(n, layer), layer)
            plan.add_mixed(x, attention(qkv, rope, window=window), f"{block}.attn_output")
        else:
            (projected,) = plan.project(Linear(n, f"{block}.shortconv.in_proj", 3 * width))
            b, c, u = split(projected, width, width, width)
            taps = plan.count("shortconv.l_cache")
            y = convolve(plan, plan.map(u, u, times=b), f"{block}.shortconv.conv", taps)
            plan.add_mixed(x, plan.map(y, y, times=c), f"{block}.shortconv.out_proj")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    by_ollama = "output_norm.weight" in plan.file.tensors
    plan.logits(plan.rmsnorm(x, "output_norm" if by_ollama else "token_embd_norm"))

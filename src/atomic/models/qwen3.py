"""Qwen3, with or without experts: llama with a norm on each head of the queries and keys."""

from atomic.plan.attention import Attention
from atomic.plan.feed_forward import add_feed_forward
from atomic.plan.plan import Plan


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        plan.add_mixed(x, attention(attention.norm(qkv, layer), rope), f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))

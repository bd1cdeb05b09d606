"""Granite: llama with four multipliers. Its hybrids have Mamba-2 in most layers."""

from atomic.models import mamba2
from atomic.plan.attention import Attention
from atomic.plan.feed_forward import add_feed_forward
from atomic.plan.plan import Plan
from atomic.plan.rope import Rope


def write_plan(plan: Plan) -> None:
    attention, scale = Attention(plan), plan.positive("residual_scale", 1.0)
    score_scale = plan.positive("attention.scale", attention.head_dim**-0.5)
    x = plan.embed(plan.count("embedding_length"), plan.positive("embedding_scale", 1.0))
    rotates = plan.file.get(plan.key("rope.scaling.finetuned"), bool, True)
    rope = attention.rope(halves=False) if rotates else Rope()
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if attention.kv_heads(layer):
            attended = attention(attention.project(n, layer), rope, score_scale)
            plan.add_mixed(x, attended, f"{block}.attn_output", scale)
        else:
            plan.add_mixed(x, mamba2.mixer(plan, n, block), f"{block}.ssm_out", scale)
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer, scale)
    plan.logits(plan.rmsnorm(x, "output_norm"), 1 / plan.positive("logit_scale", 1.0))

"""GPT-2: learnt positions, layer norms, and a feed-forward layer with GELU."""

from atomic.plan.attention import Attention
from atomic.plan.plan import Linear, Plan
from atomic.plan.rope import Rope


def write_plan(plan: Plan) -> None:
    attention, epsilon = Attention(plan), plan.positive("attention.layer_norm_epsilon")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    plan.add_positions(x, "position_embd", plan.count("context_length"))
    for layer, block in plan.layers():
        qkv = attention.project(plan.layer_norm(x, f"{block}.attn_norm", epsilon), layer)
        plan.add_mixed(x, attention(qkv, Rope()), f"{block}.attn_output")

        n = plan.layer_norm(x, f"{block}.ffn_norm", epsilon)
        (up,) = plan.project(Linear(n, f"{block}.ffn_up", hidden, "gelu"))
        plan.add_projection(x, up, f"{block}.ffn_down")
    plan.logits(plan.layer_norm(x, "output_norm", epsilon))

"""Qwen3.5, text only, with or without experts: the gated delta rule, and some gated attention."""

from itertools import chain

from atomic.plan.attention import Attention
from atomic.plan.feed_forward import add_feed_forward
from atomic.plan.plan import Linear, Normed, Plan, split
from atomic.plan.recurrence import convolve, recur
from atomic.plan.steps import Buffer

_LENGTH_EPSILON = 1e-6


def _delta_net(plan: Plan, n: Normed, block: str) -> Buffer:
    key_heads, heads = plan.count("ssm.group_count"), plan.count("ssm.time_step_rank")
    size = plan.count("ssm.state_size")
    keys, values = key_heads * size, heads * size
    # Newer files join each of these pairs of matrices.
    pairs = {
        "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    matrices: dict[str, list[int]] = {}
    for pair, parts in pairs.items():
        joined = f"{block}.{pair}.weight" in plan.file.tensors
        matrices |= {pair: [*parts.values()]} if joined else {k: [v] for k, v in parts.items()}
    projected = plan.project(*(Linear(n, f"{block}.{k}", sum(v)) for k, v in matrices.items()))
    slices = (split(x, *widths) for x, widths in zip(projected, matrices.values(), strict=True))
    mixed, gate, strength, step = chain.from_iterable(slices)

    mixed = convolve(plan, mixed, f"{block}.ssm_conv1d", plan.count("ssm.conv_kernel"), "silu")
    both, v = split(mixed, 2 * keys, values)
    # Each head to length 1, and the queries to 1 / √size, as an RMS norm.
    lengths = plan.constant([1 / size] * keys + [size**-0.5] * keys)
    plan.norm(both, both, lengths, _LENGTH_EPSILON / size, 2 * key_heads)
    by_ollama = f"{block}.ssm_dt" in plan.file.tensors
    bias = plan.vector(f"{block}.ssm_dt" if by_ollama else f"{block}.ssm_dt.bias", heads)
    plan.map(step, step, "softplus", bias=bias)
    plan.map(strength, strength, "sigmoid")
    decay = plan.map(step, step, "exp", scale=plan.vector(f"{block}.ssm_a", heads))
    y = recur(plan, "delta", [*split(both, keys, keys), v], heads, key_heads, decay, strength)
    return plan.map(y, gate, "silu", times=plan.norm_heads(y, f"{block}.ssm_norm", heads))


def _is_recurrent(plan: Plan, layer: int) -> bool:
    if plan.key("attention.recurrent_layers") in plan.file.keys:
        return bool(plan.per_layer("attention.recurrent_layers", layer))
    return (layer + 1) % plan.count("full_attention_interval", 4) > 0


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    size = attention.head_dim
    plan.arena.leave_out("v.", "mtp.")  # Ollama's files hold the vision tower and a draft layer
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if _is_recurrent(plan, layer):
            plan.add_mixed(x, _delta_net(plan, n, block), f"{block}.ssm_out")
        else:
            paired, k, v = attention.project(n, layer, q_parts=2)  # each head, then its gate
            q, gate, _ = split(paired, size, size, paired.width - 2 * size)
            q = plan.map("queries", q, groups=attention.heads, pitch=2 * size)
            y = attention(attention.norm([q, k, v], layer), rope)
            plan.map(y, gate, "sigmoid", times=y, groups=attention.heads, pitch=2 * size)
            plan.add_mixed(x, y, f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.post_attention_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))

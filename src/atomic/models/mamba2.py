"""Mamba-2: a state for each head, which decays at one rate."""

import numpy as np

from atomic.plan.plan import Linear, Normed, Plan, split
from atomic.plan.recurrence import convolve, recur
from atomic.plan.steps import Buffer


def mixer(plan: Plan, n: Normed, block: str) -> Buffer:
    inner, heads = plan.count("ssm.inner_size"), plan.count("ssm.time_step_rank")
    groups = plan.count("ssm.group_count")
    keys = groups * plan.count("ssm.state_size")
    (projected,) = plan.project(Linear(n, f"{block}.ssm_in", 2 * inner + 2 * keys + heads))
    gate, mixed, step = split(projected, inner, inner + 2 * keys, heads)
    mixed = convolve(plan, mixed, f"{block}.ssm_conv1d", plan.count("ssm.conv_kernel"), "silu")
    u, b, c = split(mixed, inner, keys, keys)

    plan.map(step, step, "softplus", bias=plan.vector(f"{block}.ssm_dt.bias", heads))
    decay = plan.map("decay", step, "exp", scale=plan.vector(f"{block}.ssm_a", heads))
    y = recur(plan, "selective", [c, b, u], heads, groups, decay, step)
    skip = np.repeat(plan.arena.values(f"{block}.ssm_d", heads), inner // heads)
    plan.map(y, u, scale=plan.constant(skip), plus=y)
    plan.map(y, gate, "silu", times=y)
    weight = plan.constant(plan.arena.values(f"{block}.ssm_norm.weight", groups, inner // groups))
    return plan.norm(y, y, weight, plan.epsilon, groups)


def write_plan(plan: Plan) -> None:
    x = plan.embed(plan.count("embedding_length"))
    for _, block in plan.layers():
        plan.add_mixed(
            x, mixer(plan, plan.rmsnorm(x, f"{block}.attn_norm"), block), f"{block}.ssm_out"
        )
    plan.logits(plan.rmsnorm(x, "output_norm"))

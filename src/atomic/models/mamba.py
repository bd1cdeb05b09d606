"""Mamba: a small state for each channel, whose every cell has a rate of its own."""

import numpy as np

from atomic._kernels.native import BLOCK
from atomic.plan.plan import Linear, Plan, split
from atomic.plan.recurrence import convolve, recur


def write_plan(plan: Plan) -> None:
    if plan.file.single(plan.key("ssm.dt_b_c_rms")):
        raise plan.file.error("FalconMamba is not supported; use a Mamba or Mamba-2 model")
    inner, size = plan.count("ssm.inner_size"), plan.count("ssm.state_size")
    rank = plan.count("ssm.time_step_rank")
    x = plan.embed(plan.count("embedding_length"))
    for _, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        u, gate = split(plan.project(Linear(n, f"{block}.ssm_in", 2 * inner))[0], inner, inner)
        u = convolve(plan, u, f"{block}.ssm_conv1d", plan.count("ssm.conv_kernel"), "silu")
        (projected,) = plan.project(Linear(u, f"{block}.ssm_x", rank + 2 * size))
        t, b, c = split(projected, rank, size, size)
        t = plan.map("rank", t)  # a product reads whole blocks, so it takes no slice
        (step,) = plan.project(Linear(t, f"{block}.ssm_dt", inner, "softplus"))

        rates = np.pad(
            plan.arena.values(f"{block}.ssm_a", inner, size), ((0, -inner % BLOCK), (0, 0))
        )
        by_strip = plan.constant(rates.reshape(-1, BLOCK, size).swapaxes(1, 2))
        y = recur(plan, "by_cell", [c, b, u], 1, 1, by_strip, step)
        plan.map(y, u, scale=plan.vector(f"{block}.ssm_d", inner), plus=y)
        plan.add_mixed(x, plan.map(y, gate, "silu", times=y), f"{block}.ssm_out")
    plan.logits(plan.rmsnorm(x, "output_norm"))

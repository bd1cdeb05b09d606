"""RWKV-7: token shift, and a state that is decayed, erased and written by channel."""

import math

import numpy as np
from numpy.typing import NDArray

from atomic.plan.plan import Linear, Plan
from atomic.plan.recurrence import recur
from atomic.plan.steps import Buffer

_HEAD_EPSILON = 64e-5
_LEAST_LENGTH = 1e-12


def _time_mix(plan: Plan, n: Buffer, name: str, first_v: Buffer | None) -> tuple[Buffer, Buffer]:
    """Gives the output matrix's input, and the first layer's values."""
    width, size = n.width, plan.count("wkv.head_size")
    heads = width // size

    def vector(part: str) -> NDArray[np.float32]:
        return plan.arena.values(f"{name}_{part}.weight", width)

    def every(value: float) -> Buffer:
        return plan.constant([value] * width)

    def down(x: Buffer, letter: str, rank: str, activation: str = "identity") -> Linear:
        return Linear(x, f"{name}_{letter}1", plan.count(f"attention.{rank}_lora_rank"), activation)

    def up(x: Buffer, letter: str) -> Linear:
        return Linear(x, f"{name}_{letter}2", width, "sigmoid", f"{name}_{letter}0.weight")

    mixes = 1 - plan.arena.values(f"{name}_lerp_fused.weight", 6, width)
    x_r, x_w, x_k, x_v, x_a, x_g = plan.shift(n, list(mixes))
    r, k, v, w, a, g = plan.project(
        Linear(x_r, f"{name}_receptance", width),
        Linear(x_k, f"{name}_key", width),
        Linear(x_v, f"{name}_value", width),
        down(x_w, "w", "decay", "tanh"),
        down(x_a, "a", "iclr"),
        down(x_g, "g", "gate", "sigmoid"),
    )
    ups = [up(w, "w"), up(a, "a"), Linear(g, f"{name}_g2", width)]
    if first_v is None:
        w, a, g = plan.project(*ups)
        first_v = plan.map("first values", v)
        plan.arena.leave_out(*(f"{name}_v{part}." for part in "012"))
    else:
        (low,) = plan.project(down(x_v, "v", "value_residual_mix"))
        w, a, g, share = plan.project(*ups, up(low, "v"))
        plan.map(v, v, scale=every(-1), bias=first_v, times=share, plus=v)

    probe = plan.map("probe", k, scale=plan.constant(vector("k_k")))
    plan.require(heads * size == width, "head size and width")
    plan.norm(probe, probe, every(size**-0.5), _LEAST_LENGTH**2 / size, heads)  # to length 1
    erase = plan.map("erase", probe, scale=every(-1), times=a)
    plan.map(
        k, a, scale=plan.constant(vector("k_a")), bias=plan.constant(1 - vector("k_a")), times=k
    )
    plan.map(w, w, "exp", scale=every(-math.exp(-0.5)))
    y = recur(plan, "rwkv7", [r, k, v], heads, heads, w, probe=probe, erase=erase)

    y = plan.layer_norm(y, f"{name}_ln", _HEAD_EPSILON, heads)
    plan.add_weighted(y, v, plan.map(r, r, scale=plan.constant(vector("r_k"))), k, heads)
    return plan.map(y, y, times=g), first_v


def write_plan(plan: Plan) -> None:
    width, epsilon = plan.count("embedding_length"), plan.positive("attention.layer_norm_epsilon")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x, first_v = plan.layer_norm(plan.embed(width), "token_embd_norm", epsilon), None
    for _, block in plan.layers():
        n = plan.layer_norm(x, f"{block}.attn_norm", epsilon)
        y, first_v = _time_mix(plan, n, f"{block}.time_mix", first_v)
        plan.add_projection(x, y, f"{block}.time_mix_output")

        mix = 1 - plan.arena.values(f"{block}.channel_mix_lerp_k.weight", width)
        (f,) = plan.shift(plan.layer_norm(x, f"{block}.attn_norm_2", epsilon), [mix])
        plan.narrow(x, f)
        (up,) = plan.project(Linear(f, f"{block}.channel_mix_key", hidden, "squared_relu"))
        plan.add_projection(x, up, f"{block}.channel_mix_value")
    plan.logits(plan.layer_norm(x, "output_norm", epsilon))

"""Mamba and Mamba-2: selective state spaces. Checkpoints are in the form of transformers."""

import math
from typing import NamedTuple

import numpy as np

from atomic._kernels.native import BLOCK
from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, Floats, WeightMap
from atomic.plan import Linear, Normed, Plan, convolve, recur, split
from atomic.plan.steps import Buffer


class Sizes(NamedTuple):
    """Of a Mamba-2 layer."""

    inner: int  # channels, of all the heads
    heads: int
    groups: int  # of heads, which share their B and C
    state: int
    taps: int


def _mixer(plan: Plan, n: Normed, block: str) -> Buffer:
    """A small state for each channel, whose every cell has a rate of its own."""
    inner, size = plan.count("ssm.inner_size"), plan.count("ssm.state_size")
    rank = plan.count("ssm.time_step_rank")
    u, gate = split(plan.project(Linear(n, f"{block}.ssm_in", 2 * inner))[0], inner, inner)
    u = convolve(plan, u, f"{block}.ssm_conv1d", plan.count("ssm.conv_kernel"), "silu")
    (projected,) = plan.project(Linear(u, f"{block}.ssm_x", rank + 2 * size))
    t, b, c = split(projected, rank, size, size)
    t = plan.map("rank", t)  # a product reads whole blocks, so it takes no slice
    (step,) = plan.project(Linear(t, f"{block}.ssm_dt", inner, "softplus"))

    rates = np.pad(plan.arena.values(f"{block}.ssm_a", inner, size), ((0, -inner % BLOCK), (0, 0)))
    by_strip = plan.constant(rates.reshape(-1, BLOCK, size).swapaxes(1, 2))
    y = recur(plan, "by_cell", [c, b, u], 1, 1, by_strip, step)
    plan.map(y, u, scale=plan.vector(f"{block}.ssm_d", inner), plus=y)
    return plan.map(y, gate, "silu", times=y)


def mixer_2(plan: Plan, n: Normed, block: str, has_norm: bool = True) -> Buffer:
    """A state for each head, which decays at one rate."""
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
    if not has_norm:
        return y
    weight = plan.constant(plan.arena.values(f"{block}.ssm_norm.weight", groups, inner // groups))
    return plan.norm(y, y, weight, plan.epsilon, groups)


def write_plan(plan: Plan) -> None:
    if plan.file.single(plan.key("ssm.dt_b_c_rms")):
        raise plan.file.error("FalconMamba is not supported; use a Mamba or Mamba-2 model")
    mixer = mixer_2 if plan.file.architecture == "mamba2" else _mixer
    x = plan.embed(plan.count("embedding_length"))
    for _, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        plan.add_mixed(x, mixer(plan, n, block), f"{block}.ssm_out")
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _rates(logarithms: Floats) -> Floats:
    return -np.exp(logarithms)


def _map_mixer(model: Decoder, ours: str, theirs: str) -> None:
    config, width = model.config, model.width
    inner, size = config.count("expand", 2) * width, config.count("state_size", 16)
    automatic = config.values.get("time_step_rank", "auto") == "auto"
    rank = math.ceil(width / 16) if automatic else config.count("time_step_rank")
    taps = config.count("conv_kernel", 4)
    model.model_keys(
        {
            "ssm.conv_kernel": taps,
            "ssm.inner_size": inner,
            "ssm.state_size": size,
            "ssm.time_step_rank": rank,
        }
    )
    model.linear(f"{ours}.ssm_in", f"{theirs}.in_proj", (2 * inner, width))
    model.linear(f"{ours}.ssm_conv1d", f"{theirs}.conv1d", (inner, taps), True, least="F32")
    model.linear(f"{ours}.ssm_x", f"{theirs}.x_proj", (rank + 2 * size, inner))
    model.linear(f"{ours}.ssm_dt", f"{theirs}.dt_proj", (inner, rank), True)
    model.tensor(f"{ours}.ssm_a", f"{theirs}.A_log", (inner, size), _rates, "F32")
    model.tensor(f"{ours}.ssm_d", f"{theirs}.D", (inner,))
    model.linear(f"{ours}.ssm_out", f"{theirs}.out_proj", (width, inner))


def map_mixer_2(
    model: Decoder, ours: str, theirs: str, sizes: Sizes, has_norm: bool = True
) -> None:
    (inner, heads, groups, size, taps), width = sizes, model.width
    unlimited = [0, math.inf], [0, {"__float__": "Infinity"}]
    model.config.refuse_unless(time_step_limit=unlimited, mamba_dt_limit=unlimited)
    if inner % groups:
        raise model.config.error("its groups do not divide its width; use a published model")
    model.model_keys(
        {
            "ssm.conv_kernel": taps,
            "ssm.inner_size": inner,
            "ssm.state_size": size,
            "ssm.time_step_rank": heads,
            "ssm.group_count": groups,
        }
    )
    mixed = inner + 2 * groups * size
    model.linear(f"{ours}.ssm_in", f"{theirs}.in_proj", (inner + mixed + heads, width))
    has_bias = False not in map(model.config.values.get, ("use_conv_bias", "mamba_conv_bias"))
    model.linear(f"{ours}.ssm_conv1d", f"{theirs}.conv1d", (mixed, taps), has_bias, least="F32")
    model.tensor(f"{ours}.ssm_dt.bias", f"{theirs}.dt_bias", (heads,))
    model.tensor(f"{ours}.ssm_a", f"{theirs}.A_log", (heads, 1), _rates, "F32")
    model.tensor(f"{ours}.ssm_d", f"{theirs}.D", (heads, 1), least="F32")
    if has_norm:
        model.tensor(f"{ours}.ssm_norm.weight", f"{theirs}.norm.weight", (inner,), least="F32")
        model.reshape_last(groups, inner // groups)
    model.linear(f"{ours}.ssm_out", f"{theirs}.out_proj", (width, inner))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    given = checkpoint.config
    second = given.get("model_type", str) == "mamba2"
    model = Decoder(
        checkpoint,
        "mamba2" if second else "mamba",
        rms_norm_eps=given.positive("layer_norm_epsilon", 1e-5),
        max_position_embeddings=2**20,
        tie_word_embeddings=not second,
    )
    # llama.cpp writes 0 heads, but some of its releases take Mamba-2's count from this key.
    heads = given.count("num_heads", 128) if second else 0
    model.model_keys({"feed_forward_length": 0, "attention.head_count": heads})
    usual = {"expand": 2, "num_heads": 128, "n_groups": 8, "state_size": 128, "conv_kernel": 4}
    table = "backbone.embedding" + "s" * ("backbone.embedding.weight" not in model.tensors)
    for _, ours, theirs in model.layers(table, "backbone.layers"):
        model.norm(f"{ours}.attn_norm", f"{theirs}.norm")
        if second:
            expansion, *sizes = (given.count(*item) for item in usual.items())
            map_mixer_2(model, ours, f"{theirs}.mixer", Sizes(expansion * model.width, *sizes))
        else:
            _map_mixer(model, ours, f"{theirs}.mixer")
    model.norm("output_norm", "backbone.norm_f")
    return model


def _refuse_makers_form(checkpoint: Checkpoint) -> None:
    if "ssm_cfg" in checkpoint.config.values:
        raise checkpoint.config.error(
            "this is Mamba in its makers' form; use the one for transformers (-hf)"
        )


FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("mamba", "mamba2"),
    shapes={
        "mamba-130m": decoder_shape("mamba", 24, 768, 1536, 50280),
        "mamba2-130m": decoder_shape("mamba2", 24, 768, 1536, 50288, num_heads=24, n_groups=1),
    },
    infer_config=_refuse_makers_form,
    can_rotate=True,
)

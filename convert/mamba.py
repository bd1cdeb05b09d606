"""Mamba and Mamba-2 checkpoints, in the form that transformers reads."""

import math

import numpy as np

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe
from atomic.convert.weights import Floats


def _rates(logarithms: Floats) -> Floats:
    return -np.exp(logarithms)


def _mixer(model: Decoder, ours: str, theirs: str) -> None:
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


def mixer_2(model: Decoder, ours: str, theirs: str, sizes: tuple[int, ...]) -> None:
    """`sizes` are the expansion, the heads, the groups, the state's size and the taps."""
    expansion, heads, groups, size, taps = sizes
    width, inner = model.width, expansion * model.width
    limits = model.config.get("time_step_limit", list, [0, math.inf])
    if inner % groups or limits not in ([0, math.inf], [0, {"__float__": "Infinity"}]):
        raise model.config.error(
            "its groups or time_step_limit are not supported; use a published model"
        )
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
    model.linear(f"{ours}.ssm_conv1d", f"{theirs}.conv1d", (mixed, taps), True, least="F32")
    model.tensor(f"{ours}.ssm_dt.bias", f"{theirs}.dt_bias", (heads,))
    model.tensor(f"{ours}.ssm_a", f"{theirs}.A_log", (heads, 1), _rates, "F32")
    model.tensor(f"{ours}.ssm_d", f"{theirs}.D", (heads, 1), least="F32")
    model.tensor(f"{ours}.ssm_norm.weight", f"{theirs}.norm.weight", (inner,), least="F32")
    model.reshape_last(groups, inner // groups)
    model.linear(f"{ours}.ssm_out", f"{theirs}.out_proj", (width, inner))


def recipe_for(checkpoint: Checkpoint) -> Recipe:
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
            mixer_2(
                model, ours, f"{theirs}.mixer", tuple(given.count(*item) for item in usual.items())
            )
        else:
            _mixer(model, ours, f"{theirs}.mixer")
    model.norm("output_norm", "backbone.norm_f")
    return model.finished()

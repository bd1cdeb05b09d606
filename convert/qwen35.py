"""Qwen3.5 checkpoints, text only, with or without experts."""

import numpy as np

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe
from atomic.convert.weights import Floats


def _delta_net(model: Decoder, ours: str, theirs: str) -> None:
    config, width = model.config, model.width
    key_heads, heads = (config.count(f"linear_num_{part}_heads") for part in ("key", "value"))
    size, taps = config.count("linear_key_head_dim"), config.count("linear_conv_kernel_dim")
    if config.count("linear_value_head_dim") != size or heads % key_heads:
        raise config.error("its key and value heads do not fit together; use a published model")
    keys, values = 2 * key_heads * size, heads * size
    model.model_keys(
        {
            "ssm.conv_kernel": taps,
            "ssm.state_size": size,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": heads,
            "ssm.inner_size": values,
        }
    )

    def in_turn(rows: Floats) -> Floats:
        """Value heads share a key head in runs there, and in turn here."""
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    def after_keys(rows: Floats) -> Floats:
        return np.concatenate([rows[:keys], in_turn(rows[keys:])])

    model.linear(
        f"{ours}.attn_qkv", f"{theirs}.in_proj_qkv", (keys + values, width), False, after_keys
    )
    for name, source, rows in (
        ("attn_gate", "z", values),
        ("ssm_alpha", "a", heads),
        ("ssm_beta", "b", heads),
    ):
        model.linear(f"{ours}.{name}", f"{theirs}.in_proj_{source}", (rows, width), False, in_turn)
    model.linear(
        f"{ours}.ssm_conv1d", f"{theirs}.conv1d", (keys + values, taps), False, after_keys, "F32"
    )
    model.tensor(f"{ours}.ssm_dt.bias", f"{theirs}.dt_bias", (heads,), in_turn)
    model.tensor(f"{ours}.ssm_a", f"{theirs}.A_log", (heads,), lambda log: -np.exp(in_turn(log)))
    model.tensor(f"{ours}.ssm_norm.weight", f"{theirs}.norm.weight", (size,))
    model.linear(
        f"{ours}.ssm_out", f"{theirs}.out_proj", (width, values), False, lambda w: in_turn(w.T).T
    )


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    has_experts = "moe" in checkpoint.config.get("model_type", str)
    model = Decoder(
        checkpoint, "qwen35" + "moe" * has_experts, head_dim=256, partial_rotary_factor=0.25
    )
    config, count = model.config, model.layer_count
    model.norm_transform = lambda weight: weight + 1
    model.use_attention(partial_rope=True)
    attends = model.layers_of_type("full_attention") or []
    interval = (
        attends.index(True) + 1 if True in attends else config.count("full_attention_interval", 4)
    )
    if attends and attends != [(layer + 1) % interval == 0 for layer in range(count)]:
        raise config.error("its attention layers are not evenly spaced; use a published model")
    sections = config.section("rope_parameters").get("mrope_section", list, [11, 11, 10])
    model.model_keys(
        {"full_attention_interval": interval, "rope.dimension_sections": [*sections, 0][:4]}
    )

    for layer, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        if (layer + 1) % interval:
            _delta_net(model, ours, f"{theirs}.linear_attn")
        else:
            model.attention(ours, theirs, norm="norm", q_parts=2)
        if has_experts:
            model.experts(ours, f"{theirs}.mlp", config.count("moe_intermediate_size"))
            hidden, shared = (
                config.count("shared_expert_intermediate_size"),
                f"{theirs}.mlp.shared_expert",
            )
            model.feed_forward(ours, shared, hidden, suffix="_shexp")
            model.tensor(
                f"{ours}.ffn_gate_inp_shexp.weight", f"{shared}_gate.weight", (model.width,)
            )
        else:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model.finished()

"""Qwen3.5, text only, with or without experts: the gated delta rule, and some gated attention."""

from itertools import chain

import numpy as np

from atomic.errors import INT32_MAX
from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, Floats, WeightMap
from atomic.plan import (
    Attention,
    Linear,
    Normed,
    Plan,
    Rope,
    add_feed_forward,
    convolve,
    recur,
    split,
)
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
    plan.map(step, step, "softplus", bias=plan.vector(f"{block}.ssm_dt.bias", heads))
    plan.map(strength, strength, "sigmoid")
    decay = plan.map(step, step, "exp", scale=plan.vector(f"{block}.ssm_a", heads))
    y = recur(plan, "delta", [*split(both, keys, keys), v], heads, key_heads, decay, strength)
    return plan.map(y, gate, "silu", times=plan.norm_heads(y, f"{block}.ssm_norm", heads))


def _is_recurrent(plan: Plan, layer: int) -> bool:
    if plan.key("attention.recurrent_layers") in plan.file.keys:
        return bool(plan.per_layer("attention.recurrent_layers", layer))
    return (layer + 1) % plan.count("full_attention_interval", 4) > 0


def gated_attention(plan: Plan, attention: Attention, n: Normed, layer: int, rope: Rope) -> Buffer:
    size = attention.head_dim
    paired, k, v = attention.project(n, layer, q_parts=2)  # each head, then its gate
    q, gate, _ = split(paired, size, size, paired.width - 2 * size)
    q = plan.map("queries", q, groups=attention.heads, pitch=2 * size)
    y = attention(attention.norm([q, k, v], layer), rope)
    return plan.map(y, gate, "sigmoid", times=y, groups=attention.heads, pitch=2 * size)


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if _is_recurrent(plan, layer):
            plan.add_mixed(x, _delta_net(plan, n, block), f"{block}.ssm_out")
        else:
            y = gated_attention(plan, attention, n, layer, rope)
            plan.add_mixed(x, y, f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.post_attention_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _map_delta_net(model: Decoder, ours: str, theirs: str) -> None:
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
    parts = ("attn_gate", "z", values), ("ssm_alpha", "a", heads), ("ssm_beta", "b", heads)
    for name, source, rows in parts:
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


def _map_feed_forward(model: Decoder, ours: str, theirs: str) -> None:
    config, shared = model.config, f"{theirs}.shared_expert"
    if model.architecture == "qwen35":
        model.feed_forward(ours, theirs, config.count("intermediate_size"))
        return
    model.experts(ours, theirs, config.count("moe_intermediate_size"))
    hidden = config.count("shared_expert_intermediate_size")
    model.feed_forward(ours, shared, hidden, suffix="_shexp")
    model.tensor(f"{ours}.ffn_gate_inp_shexp.weight", f"{shared}_gate.weight", (model.width,))


def _map_draft_head(model: Decoder) -> None:
    """Fine-tuned checkpoints often lack it, whatever their config says."""
    checkpoint, ours = model.checkpoint, f"blk.{model.layer_count}"
    names = {name.removeprefix("model."): tensor for name, tensor in checkpoint.tensors.items()}
    is_made_up = checkpoint.is_random and model.config.values.get("mtp_num_hidden_layers")
    if "mtp.fc.weight" not in names and not is_made_up:
        return
    head = {name: tensor for name, tensor in names.items() if name.startswith("mtp.")}
    model.tensors.update(head)
    model.ignored += tuple(head)  # such as further layers, which nothing runs
    model.model_keys({"block_count": model.layer_count + 1, "nextn_predict_layers": 1})
    model.both_norms(ours, "mtp.layers.0", "post_attention_norm")
    model.attention(ours, "mtp.layers.0", norm="norm", q_parts=2)
    _map_feed_forward(model, ours, "mtp.layers.0.mlp")
    model.linear(f"{ours}.nextn.eh_proj", "mtp.fc", (model.width, 2 * model.width))
    model.norm(f"{ours}.nextn.enorm", "mtp.pre_fc_norm_embedding")
    model.norm(f"{ours}.nextn.hnorm", "mtp.pre_fc_norm_hidden")
    model.norm(f"{ours}.nextn.shared_head_norm", "mtp.norm")


def map_weights(checkpoint: Checkpoint) -> WeightMap:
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
    if not all(type(size) is int and 0 <= size <= INT32_MAX for size in sections):
        raise config.error("'mrope_section' is not a list of channel counts; repair it")
    model.model_keys(
        {"full_attention_interval": interval, "rope.dimension_sections": [*sections, 0][:4]}
    )

    for layer, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        if (layer + 1) % interval:
            _map_delta_net(model, ours, f"{theirs}.linear_attn")
        else:
            model.attention(ours, theirs, norm="norm", q_parts=2)
        _map_feed_forward(model, ours, f"{theirs}.mlp")
    model.norm("output_norm", "model.norm")
    _map_draft_head(model)
    return model


_SHAPE = decoder_shape(
    "qwen3_5", 24, 1024, 3584, 248_320, 8, 2, 256, linear_conv_kernel_dim=4,
    linear_num_key_heads=16, linear_num_value_heads=16,
    linear_key_head_dim=128, linear_value_head_dim=128,
)  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    shapes={"qwen3.5-0.8b": _SHAPE},
    can_rotate=True,
)

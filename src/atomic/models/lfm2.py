"""LFM2, with or without experts: gated short convolutions, and some layers of attention."""

from atomic.models.family import Family
from atomic.models.weights.config import Config
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import (
    SIGMOID,
    Attention,
    Linear,
    Normed,
    Plan,
    add_feed_forward,
    convolve,
    round_up,
    split,
)
from atomic.plan.steps import Buffer

FEED_FORWARD_NAMES = ("w1", "w3", "w2")


def short_convolution(plan: Plan, n: Normed, block: str) -> Buffer:
    """Returns what the output projection reads."""
    width = n.source.width
    (projected,) = plan.project(Linear(n, f"{block}.shortconv.in_proj", 3 * width))
    b, c, u = split(projected, width, width, width)
    taps = plan.count("shortconv.l_cache")
    y = convolve(plan, plan.map(u, u, times=b), f"{block}.shortconv.conv", taps)
    return plan.map(y, y, times=c)


def write_plan(plan: Plan) -> None:
    attention, width = Attention(plan), plan.count("embedding_length")
    window = plan.count("attention.sliding_window", 0, least=0)
    x = plan.embed(width)
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if attention.kv_heads(layer):
            qkv = attention.norm(attention.project(n, layer), layer)
            plan.add_mixed(x, attention(qkv, rope, window=window), f"{block}.attn_output")
        else:
            plan.add_mixed(x, short_convolution(plan, n, block), f"{block}.shortconv.out_proj")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "token_embd_norm"))


def _dense_width(config: Config, adjusts: bool) -> int:
    hidden = config.count(
        "block_ff_dim" if "block_ff_dim" in config.values else "intermediate_size"
    )
    if not config.get("block_auto_adjust_ff_dim", bool, adjusts):
        return hidden
    hidden = int(config.positive("block_ffn_dim_multiplier", 1.0) * (2 * hidden // 3))
    return round_up(hidden, config.count("block_multiple_of", 256))


def map_short_convolution(model: Decoder, ours: str, source: str, taps: int) -> None:
    width = model.width
    model.linear(f"{ours}.shortconv.in_proj", f"{source}.in_proj", (3 * width, width))
    model.linear(f"{ours}.shortconv.conv", f"{source}.conv", (width, taps), least="F32")
    model.linear(f"{ours}.shortconv.out_proj", f"{source}.out_proj", (width, width))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    given = checkpoint.config
    has_experts = given.get("model_type", str) == "lfm2_moe"
    model = Decoder(
        checkpoint,
        "lfm2" + "moe" * has_experts,
        rms_norm_eps=given.positive("norm_eps", 1e-5),
        tie_word_embeddings=given.get("tie_embedding", bool, True),
        rope_theta=given.positive("theta", 1e6),
        max_position_embeddings=128_000,
    )
    config = model.config
    listed = config.get("full_attn_idxs", list, list(range(model.layer_count)))
    attends = model.layers_of_type("full_attention", others=("conv",)) or [
        i in listed for i in range(model.layer_count)
    ]
    model.use_attention(attends)
    taps, hidden = config.count("conv_L_cache", 3), _dense_width(config, adjusts=not has_experts)
    model.model_keys({"shortconv.l_cache": taps, "feed_forward_length": hidden})
    dense = config.get("num_dense_layers", int, 2) if has_experts else model.layer_count
    if has_experts:
        model.model_keys(
            {"leading_dense_block_count": max(0, dense), "expert_gating_func": SIGMOID}
        )
        model.model_keys({"expert_weights_scale": config.positive("routed_scaling_factor", 1.0)})

    for layer, ours, theirs in model.layers():
        model.norm(f"{ours}.attn_norm", f"{theirs}.operator_norm")
        model.norm(f"{ours}.ffn_norm", f"{theirs}.ffn_norm")
        if attends[layer]:
            model.attention(ours, theirs, norm="layernorm", output="out_proj")
        else:
            map_short_convolution(model, ours, f"{theirs}.conv", taps)
        source = f"{theirs}.feed_forward"
        if layer < dense:
            model.feed_forward(ours, source, hidden, FEED_FORWARD_NAMES)
            continue
        model.experts(ours, source, config.count("moe_intermediate_size"), FEED_FORWARD_NAMES)
        if config.get("use_expert_bias", bool, True):
            model.tensor(
                f"{ours}.exp_probs_b.bias", f"{source}.expert_bias", (config.count("num_experts"),)
            )
    model.norm("token_embd_norm", "model.embedding_norm")
    return model


_SHAPE = decoder_shape("lfm2", 16, 1024, 6656, 65536, 16, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("lfm2", "lfm2_moe"),
    shapes={"lfm2-350m": _SHAPE},
    can_rotate=True,
)

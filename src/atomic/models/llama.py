"""Llama, Mistral and Mixtral: attention with rotary positions, and a gated feed-forward."""

from typing import Any

from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Plan, add_feed_forward

_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
}


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=False)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        plan.add_mixed(x, attention(qkv, rope), f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    kind = checkpoint.config.get("model_type", str)
    model = Decoder(checkpoint, "llama", **_DEFAULTS.get(kind, {}))
    model.use_attention()
    hidden, context = map(model.config.count, ("intermediate_size", "max_position_embeddings"))
    if kind != "llama":
        # The file has no key for Mistral's sliding window, so it ends where that would slide.
        context = min(context, model.config.count("sliding_window", context))
        model.model_keys({"context_length": context})
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        model.attention(ours, theirs, paired=True)
        if kind == "mixtral":
            part = "mlp" if f"{theirs}.mlp.gate.weight" in model.tensors else "block_sparse_moe"
            model.experts(ours, f"{theirs}.{part}", hidden, ("w1", "w3", "w2"))
        else:
            model.feed_forward(ours, f"{theirs}.mlp", hidden)
    model.norm("output_norm", "model.norm")
    return model


FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("llama", "mistral", "mixtral"),
    shapes={
        "smollm2-135m": decoder_shape("llama", 30, 576, 1536, 49152, 9, 3),
        "smollm2-360m": decoder_shape("llama", 32, 960, 2560, 49152, 15, 5),
        "llama-3.2-1b": decoder_shape("llama", 16, 2048, 8192, 128_256, 32, 8),
        "llama-3.2-3b": decoder_shape("llama", 28, 3072, 8192, 128_256, 24, 8),
    },
    can_rotate=True,
)

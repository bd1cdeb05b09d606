"""Llama, Mistral and Mixtral: attention with rotary positions, and a gated feed-forward.

SmolLM3 leaves the positions out of every fourth layer. Ministral 3 sharpens its attention far into
a text.
"""

from typing import Any

from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Plan, Temperature, add_feed_forward

_UNROTATED_PERIOD = 4  # of SmolLM3's layers; its files have no key for it
_MINISTRAL_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_ARCHITECTURES = {"smollm3": "smollm3", "mistral3": "mistral3", "ministral3": "mistral3"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "smollm3": {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    "ministral3": {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _MINISTRAL_ROPE,
    },
}


def write_plan(plan: Plan) -> None:
    attention, architecture = Attention(plan), plan.file.architecture
    if architecture == "mistral3":
        attention.temperature = Temperature(
            plan.optional("attention.temperature_scale"),
            plan.count("rope.scaling.original_context_length", plan.context),
        )
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=False)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        turns = architecture != "smollm3" or (layer + 1) % _UNROTATED_PERIOD
        plan.add_mixed(x, attention(qkv, rope if turns else None), f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _check_smollm3(model: Decoder) -> None:
    config = model.config
    config.refuse_unless(use_sliding_window=False)
    if any(model.layers_of_type("sliding_attention") or ()):
        raise config.error("its sliding layers are not supported; use a model without them")
    period = config.count("no_rope_layer_interval", _UNROTATED_PERIOD)
    layers = range(1, model.layer_count + 1)
    turning = config.get("no_rope_layers", list, [i % period > 0 for i in layers])
    if turning[: len(layers)] != [i % _UNROTATED_PERIOD > 0 for i in layers]:
        raise config.error(
            "'no_rope_layers' other than every fourth are not supported; use a published model"
        )


def _add_temperature(model: Decoder) -> None:
    config = model.config
    rope = config.section("rope_scaling" if "rope_scaling" in config.values else "rope_parameters")
    if rope.values.get("llama_4_scaling_beta"):
        period = rope.count("original_max_position_embeddings")
        model.model_keys(
            {
                "attention.temperature_scale": rope.positive("llama_4_scaling_beta"),
                "rope.scaling.original_context_length": period,
            }
        )


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    kind = outer = checkpoint.config.get("model_type", str)
    if outer == "mistral3":  # a vision tower, and one of several language models
        text = checkpoint.config.section("text_config")
        text.refuse_unless(model_type=("ministral3", "mistral"), is_causal=True)
        kind = text.get("model_type", str, "mistral")
    model = Decoder(checkpoint, _ARCHITECTURES.get(outer, "llama"), **_DEFAULTS.get(kind, {}))
    model.use_attention()
    if outer == "mistral3" and checkpoint.config.get("tie_word_embeddings", bool, True):
        model.config.values["tie_word_embeddings"] = True
    if kind == "smollm3":
        _check_smollm3(model)
    elif kind == "ministral3":
        _add_temperature(model)
    hidden, context = map(model.config.count, ("intermediate_size", "max_position_embeddings"))
    if kind not in ("llama", "smollm3"):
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
    model_types=("llama", "mistral", "mixtral", *_ARCHITECTURES),
    shapes={
        "smollm2-135m": decoder_shape("llama", 30, 576, 1536, 49152, 9, 3),
        "smollm2-360m": decoder_shape("llama", 32, 960, 2560, 49152, 15, 5),
        "llama-3.2-1b": decoder_shape("llama", 16, 2048, 8192, 128_256, 32, 8),
        "llama-3.2-3b": decoder_shape("llama", 28, 3072, 8192, 128_256, 24, 8),
        "smollm3-3b": decoder_shape("smollm3", 36, 2048, 11008, 128_256, 16, 4),
        "ministral-3-3b": decoder_shape("ministral3", 26, 3072, 9216, 131_072, 32, 8, 128),
    },
    can_rotate=True,
)

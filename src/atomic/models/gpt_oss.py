"""gpt-oss: attention with learned sinks, which slides in every other layer, and biased experts."""

from collections.abc import Callable
from functools import partial

import numpy as np

from atomic._kernels.native import BLOCK
from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder
from atomic.models.weights.weight_map import Bytes, Checkpoint, Entry, Floats, WeightMap
from atomic.plan import Attention, FeedForward, Plan, add_feed_forward

_FEED_FORWARD = FeedForward("clamped_silu")
_NAN = 255  # as an MXFP4 scale
_DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}


def write_plan(plan: Plan) -> None:
    # The published models do not round YaRN's ramp, and most of their files have no key for that.
    plan.file.keys.setdefault(plan.key("rope.scaling.yarn_truncate"), False)
    base = plan.positive("rope.freq_base", 10000.0)
    if plan.positive("rope.freq_base_swa", base) != base:
        raise plan.file.error("a RoPE base for sliding layers is not supported; use a plain model")
    attention, window = Attention(plan), plan.count("attention.sliding_window")
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        sinks = plan.vector(f"{block}.attn_sinks.weight", attention.heads)
        attended = attention(
            qkv, rope, window=window * attention.slides(layer, 2), sink_logits=sinks
        )
        plan.add_mixed(x, attended, f"{block}.attn_output")
        n = plan.rmsnorm(x, f"{block}.post_attention_norm")
        add_feed_forward(plan, x, n, layer, kind=_FEED_FORWARD)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def _as_gguf_blocks(pairs: Bytes, scales: Bytes) -> Bytes:
    """A checkpoint's byte i has codes 2i and 2i + 1; GGUF's has i and i + 16, after the scale."""
    first, second = np.split(pairs, 2, axis=-1)
    blocks = np.empty((*scales.shape, 1 + BLOCK // 2), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2] = first & 15 | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks


def _decoded(read_blocks: Callable[[], Bytes]) -> Floats:
    import gguf

    return gguf.dequantize(read_blocks(), gguf.GGMLQuantizationType.MXFP4)


def _map_matrices(
    model: Decoder, name: str, source: str, shape: tuple[int, int, int], way: int, ways: int
) -> None:
    """A matrix and a bias for each expert, from tensors in which the rows of `ways` take turns."""
    (count, rows, cols), own = shape, np.s_[:, way::ways]
    is_random_mxfp4 = model.checkpoint.is_random and "quantization_config" in model.config.values
    if f"{source}_blocks" in model.tensors or is_random_mxfp4:
        pairs = model.take_bytes(f"{source}_blocks", count, ways * rows, cols // BLOCK, BLOCK // 2)
        scales = model.take_bytes(f"{source}_scales", count, ways * rows, cols // BLOCK)

        def blocks() -> Bytes:
            if scales().max() == _NAN:
                raise model.config.error(f"tensor '{source}_scales' holds NaN; download it again")
            return _as_gguf_blocks(pairs()[own], scales()[own]).reshape(count, rows, -1)

        weights = Entry(f"{name}.weight", source, shape, partial(_decoded, blocks), mxfp4=blocks)
    else:
        floats = model.take(source, count, cols, ways * rows)
        weights = Entry(f"{name}.weight", source, shape, lambda: floats().swapaxes(1, 2)[own])
    biases = model.take(f"{source}_bias", count, ways * rows)
    bias = Entry(f"{name}.bias", f"{source}_bias", (count, rows), lambda: biases()[own], "F32")
    model.entries += weights, bias


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    model = Decoder(checkpoint, "gpt-oss", **_DEFAULTS)
    config, width = model.config, model.width
    config.refuse_unless(swiglu_limit=7, swiglu_alpha=1.702)
    model.use_attention()
    model.keys.setdefault("gpt-oss.rope.scaling.yarn_truncate", True)
    hidden = config.count("intermediate_size")
    model.model_keys(
        {
            "attention.sliding_window": config.count("sliding_window", 128),
            "feed_forward_length": hidden,
            "expert_feed_forward_length": hidden,
        }
    )
    slides = model.layers_of_type("sliding_attention", others=("full_attention",))
    if slides and slides != [layer % 2 == 0 for layer in range(model.layer_count)]:
        model.model_keys({"attention.sliding_window_pattern": list[int](slides)})
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        model.attention(ours, theirs)
        model.tensor(f"{ours}.attn_sinks.weight", f"{theirs}.self_attn.sinks", (model.heads,))
        count = model.router(ours, f"{theirs}.mlp.router")
        model.tensor(f"{ours}.ffn_gate_inp.bias", f"{theirs}.mlp.router.bias", (count,))
        gate, up, down = (f"{ours}.ffn_{part}_exps" for part in ("gate", "up", "down"))
        experts = f"{theirs}.mlp.experts"
        for way, name in enumerate((gate, up)):
            _map_matrices(model, name, f"{experts}.gate_up_proj", (count, hidden, width), way, 2)
        _map_matrices(model, down, f"{experts}.down_proj", (count, width, hidden), 0, 1)
    model.norm("output_norm", "model.norm")
    return model


_SHAPE = {
    "model_type": "gpt_oss",
    **_DEFAULTS,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("gpt_oss",),
    shapes={"gpt-oss-20b": _SHAPE},
    can_rotate=True,
    trained_type="MXFP4",
)

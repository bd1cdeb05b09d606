"""LFM3: LFM2's short convolutions, gated attention that may slide, and norms after sublayers."""

from atomic.models import lfm2
from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder
from atomic.models.weights.rope import add_sliding_rope
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Linear, Normed, Plan, hidden_units
from atomic.plan.steps import Buffer

_DEFAULTS = {
    "vocab_size": 128_000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 128_000,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    },
}


def _gate_heads(plan: Plan, attended: Buffer, n: Normed, name: str, heads: int) -> None:
    """Multiplies each head by its gate g, by adding (g - 1) times the head."""
    (gates,) = plan.project(Linear(n, name, heads, "sigmoid"))
    plan.map(gates, gates, bias=plan.constant([-1] * heads))
    plan.add_weighted(attended, attended, gates, plan.constant([1] * heads), heads)


def write_plan(plan: Plan) -> None:
    attention, width = Attention(plan), plan.count("embedding_length")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    norms_outputs = "blk.0.post_ffw_norm.weight" in plan.file.tensors
    has_gates = any(name.endswith(".attn_gate.weight") for name in plan.file.tensors)

    def add(inner: Buffer, matrix: str, norm: str) -> None:
        if norms_outputs:
            (update,) = plan.project(Linear(inner, matrix, width))
            plan.map(x, plan.computed(plan.rmsnorm(update, norm)), plus=x)
        else:
            plan.add_projection(x, inner, matrix)

    x = plan.embed(width)
    far, near = attention.rope(halves=True), attention.sliding_rope(halves=True)
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if attention.kv_heads(layer):
            qkv = attention.norm(attention.project(n, layer), layer)
            if plan.per_layer("attention.sliding_window_pattern", layer):
                mixed = attention(qkv, near, window=plan.count("attention.sliding_window"))
            else:
                mixed = attention(qkv, far)
            if has_gates:
                _gate_heads(plan, mixed, n, f"{block}.attn_gate", attention.heads)
            output = "attn_output"
        else:
            mixed, output = lfm2.short_convolution(plan, n, block), "shortconv.out_proj"
        plan.narrow(x, mixed)
        add(mixed, f"{block}.{output}", f"{block}.post_attention_norm")
        n = plan.rmsnorm(x, f"{block}.ffn_norm")
        units = hidden_units(plan, n, f"{block}.ffn_{{}}", hidden)
        add(units, f"{block}.ffn_down", f"{block}.post_ffw_norm")
    plan.logits(plan.rmsnorm(x, "output_norm"))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    epsilon = checkpoint.config.positive("norm_eps", 1e-5)
    model = Decoder(checkpoint, "lfm3", rms_norm_eps=epsilon, **_DEFAULTS)
    config, layers = model.config, range(model.layer_count)
    attends = model.layers_of_type("full_attention", "sliding_attention", others=("conv",))
    attends = attends or [i % 2 == 0 and i > 0 for i in layers]
    slides = model.layers_of_type("sliding_attention") or [i % 4 == 0 and i > 0 for i in layers]
    model.use_attention(attends)
    add_sliding_rope(model, config)
    taps = config.count("conv_L_cache", 7)
    model.model_keys(
        {
            "shortconv.l_cache": taps,
            "attention.sliding_window": config.count("sliding_window", 256),
            "attention.sliding_window_pattern": list[int](slides),
        }
    )
    for layer, ours, theirs in model.layers():
        model.norm(f"{ours}.attn_norm", f"{theirs}.operator_norm")
        model.norm(f"{ours}.ffn_norm", f"{theirs}.ffn_norm")
        if config.get("use_sandwich_norm", bool, True):
            model.norm(f"{ours}.post_attention_norm", f"{theirs}.post_operator_norm")
            model.norm(f"{ours}.post_ffw_norm", f"{theirs}.post_ffn_norm")
        if not attends[layer]:
            lfm2.map_short_convolution(model, ours, f"{theirs}.conv", taps)
        else:
            model.attention(ours, theirs, norm="norm")
            if config.get("use_attention_gate", bool, True):
                gate = f"{theirs}.self_attn.gate_proj"
                if f"{gate}.weight" not in model.tensors:  # its name in transformers' own code
                    gate = f"{theirs}.self_attn.g_proj"
                model.linear(f"{ours}.attn_gate", gate, (model.heads, model.width))
        hidden = config.count("intermediate_size")
        model.feed_forward(ours, f"{theirs}.feed_forward", hidden, lfm2.FEED_FORWARD_NAMES)
    model.norm("output_norm", "model.embedding_norm")
    return model


FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("lfm3",),
    shapes={"lfm3-1.7b": {"model_type": "lfm3", **_DEFAULTS}},
)

"""Granite: llama with four multipliers. Its hybrids have Mamba-2 in most layers."""

from atomic.models import mamba
from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Plan, add_feed_forward

_ARCHITECTURES = {
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granitehybrid",
}
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_MAMBA = {"expand": 2, "n_heads": 128, "n_groups": 1, "d_state": 256, "d_conv": 4}


def write_plan(plan: Plan) -> None:
    attention, scale = Attention(plan), plan.positive("residual_scale", 1.0)
    score_scale = plan.positive("attention.scale", attention.head_dim**-0.5)
    x = plan.embed(plan.count("embedding_length"), plan.positive("embedding_scale", 1.0))
    rotates = plan.file.get(plan.key("rope.scaling.finetuned"), bool, True)
    rope = attention.rope(halves=False) if rotates else None
    for layer, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        if attention.kv_heads(layer):
            attended = attention(attention.project(n, layer), rope, score_scale)
            plan.add_mixed(x, attended, f"{block}.attn_output", scale)
        else:
            plan.add_mixed(x, mamba.mixer_2(plan, n, block), f"{block}.ssm_out", scale)
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer, scale)
    plan.logits(plan.rmsnorm(x, "output_norm"), 1 / plan.positive("logit_scale", 1.0))


def _map_experts(model: Decoder, ours: str, source: str) -> None:
    hidden = model.config.count("intermediate_size")
    model.model_keys({"feed_forward_length": hidden})
    if f"{source}.experts.gate_up_proj" in model.tensors:
        router, gate_up, down = "router", "experts.gate_up_proj", "experts.down_proj"
    else:
        router, gate_up, down = "router.layer", "input_linear.weight", "output_linear.weight"
    count = model.router(ours, f"{source}.{router}")
    model.joined_experts(ours, f"{source}.{gate_up}", f"{source}.{down}", count, hidden)


def _map_shared(model: Decoder, ours: str, source: str, suffix: str) -> None:
    hidden = model.config.count("shared_intermediate_size", 1024)
    model.model_keys({"expert_shared_" * bool(suffix) + "feed_forward_length": hidden})
    gate, up, down = (f"{ours}.ffn_{part}{suffix}.weight" for part in ("gate", "up", "down"))
    model.halves((gate, up), f"{source}.input_linear.weight", (hidden, model.width))
    model.tensor(down, f"{source}.output_linear.weight", (model.width, hidden))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    kind = checkpoint.config.get("model_type", str)
    model, hybrid = Decoder(checkpoint, _ARCHITECTURES[kind]), kind == "granitemoehybrid"
    config, attends = model.config, None
    if hybrid:
        recurrent = "mamba", "linear_attention"
        attends = model.layers_of_type("attention", "full_attention", others=recurrent)
        attends = attends or [False] * model.layer_count
        model.model_keys(
            {"rope.scaling.finetuned": config.values.get("position_embedding_type") == "rope"}
        )
    has_experts = kind != "granite" and config.get("num_local_experts", int, 8) > 0
    if attends and all(attends):
        model.rename("granitemoe" if has_experts else "granite")
        attends = None
    model.use_attention(attends)
    model.model_keys({ours: config.positive(theirs, 1.0) for ours, theirs in _MULTIPLIERS.items()})

    for layer, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        if not attends or attends[layer]:
            model.attention(ours, theirs, paired=True)
        else:
            expansion, *rest = (config.count(f"mamba_{key}", n) for key, n in _MAMBA.items())
            sizes = mamba.Sizes(expansion * model.width, *rest)
            mamba.map_mixer_2(model, ours, f"{theirs}.mamba", sizes)
        if has_experts:
            _map_experts(model, ours, f"{theirs}.block_sparse_moe")
        if hybrid:
            _map_shared(model, ours, f"{theirs}.shared_mlp", "_shexp" * has_experts)
        elif not has_experts:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model


_SHAPE = decoder_shape(
    "granitemoehybrid", 32, 768, 2048, 100_352, 12, 4, num_local_experts=0,
    shared_intermediate_size=2048, mamba_n_heads=48, mamba_d_state=128,
    layer_types=["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
)  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=tuple(_ARCHITECTURES),
    shapes={"granite-4.0-h-350m": _SHAPE},
    can_rotate=True,
)

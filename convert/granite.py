"""Granite checkpoints: dense, with experts, and hybrid."""

from atomic.convert import mamba
from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe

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


def _experts(model: Decoder, ours: str, source: str) -> None:
    hidden = model.config.count("intermediate_size")
    model.model_keys({"feed_forward_length": hidden})
    if f"{source}.experts.gate_up_proj" in model.tensors:
        router, gate_up, down = "router", "experts.gate_up_proj", "experts.down_proj"
    else:
        router, gate_up, down = "router.layer", "input_linear.weight", "output_linear.weight"
    count = model.router(ours, f"{source}.{router}")
    model.joined_experts(ours, f"{source}.{gate_up}", f"{source}.{down}", count, hidden)


def _shared(model: Decoder, ours: str, source: str, suffix: str) -> None:
    hidden = model.config.count("shared_intermediate_size", 1024)
    model.model_keys({"expert_shared_" * bool(suffix) + "feed_forward_length": hidden})
    gate, up, down = (f"{ours}.ffn_{part}{suffix}.weight" for part in ("gate", "up", "down"))
    model.halves((gate, up), f"{source}.input_linear.weight", (hidden, model.width))
    model.tensor(down, f"{source}.output_linear.weight", (model.width, hidden))


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    kind = checkpoint.config.get("model_type", str)
    model, hybrid = Decoder(checkpoint, _ARCHITECTURES[kind]), kind == "granitemoehybrid"
    config, attends = model.config, None
    if hybrid:
        attends = model.layers_of_type("attention", "full_attention") or [False] * model.layer_count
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
            sizes = tuple(config.count(f"mamba_{key}", usual) for key, usual in _MAMBA.items())
            mamba.mixer_2(model, ours, f"{theirs}.mamba", sizes)
        if has_experts:
            _experts(model, ours, f"{theirs}.block_sparse_moe")
        if hybrid:
            _shared(model, ours, f"{theirs}.shared_mlp", "_shexp" * has_experts)
        elif not has_experts:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model.finished()

"""Qwen2 and Qwen3 checkpoints, with or without experts."""

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    name = checkpoint.config.get("model_type", str).replace("_", "")
    defaults = {"head_dim": 128} if name == "qwen3" else {}
    model = Decoder(
        checkpoint, name, max_position_embeddings=32768, norm_topk_prob=False, **defaults
    )
    config = model.config
    if config.get("use_sliding_window", bool, False):
        raise config.error("Qwen with a sliding window is not supported; use a published model")
    model.use_attention()
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        model.attention(ours, theirs, norm="" if name == "qwen2" else "norm")
        if name == "qwen3moe":
            model.experts(ours, f"{theirs}.mlp", config.count("moe_intermediate_size"))
        else:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model.finished()

"""Llama, Mistral and Mixtral checkpoints."""

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    model = Decoder(checkpoint, "llama")
    model.use_attention()
    hidden, context = (
        model.config.count(key) for key in ("intermediate_size", "max_position_embeddings")
    )
    if model.config.get("model_type", str) != "llama":
        # The file has no key for Mistral's sliding window, so it ends where that would slide.
        context = min(context, model.config.count("sliding_window", context))
        model.model_keys({"context_length": context})
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        model.attention(ours, theirs, paired=True)
        if model.config.get("model_type", str) == "mixtral":
            part = "mlp" if f"{theirs}.mlp.gate.weight" in model.tensors else "block_sparse_moe"
            model.experts(ours, f"{theirs}.{part}", hidden, ("w1", "w3", "w2"))
        else:
            model.feed_forward(ours, f"{theirs}.mlp", hidden)
    model.norm("output_norm", "model.norm")
    return model.finished()

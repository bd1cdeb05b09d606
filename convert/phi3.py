"""Phi-3 and Phi-4 checkpoints."""

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    model = Decoder(checkpoint, "phi3", rms_norm_eps=1e-5, max_position_embeddings=4096)
    model.use_attention(partial_rope=True)
    width, hidden = model.width, model.config.count("intermediate_size")
    window = model.config.count("sliding_window") if "sliding_window" in model.config.values else 0
    model.model_keys({"feed_forward_length": hidden, "attention.sliding_window": window})
    inner = model.heads * model.head_dim
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        rows = inner + 2 * model.kv_heads * model.head_dim
        model.linear(f"{ours}.attn_qkv", f"{theirs}.self_attn.qkv_proj", (rows, width))
        model.linear(f"{ours}.attn_output", f"{theirs}.self_attn.o_proj", (width, inner))
        model.linear(f"{ours}.ffn_up", f"{theirs}.mlp.gate_up_proj", (2 * hidden, width))
        model.linear(f"{ours}.ffn_down", f"{theirs}.mlp.down_proj", (width, hidden))
    model.norm("output_norm", "model.norm")
    return model.finished()

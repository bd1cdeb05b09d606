"""Phi-3 and Phi-4: llama with its matrices joined, and perhaps a sliding window."""

from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Linear, Plan


def write_plan(plan: Plan) -> None:
    attention, window = Attention(plan), plan.count("attention.sliding_window", 0, least=0)
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        plan.add_mixed(x, attention(qkv, rope, window=window), f"{block}.attn_output")

        n, both = plan.rmsnorm(x, f"{block}.ffn_norm"), f"{block}.ffn_up"
        gated = plan.gated(Linear(n, both, hidden, "silu", half=0), Linear(n, both, hidden, half=1))
        plan.add_projection(x, gated, f"{block}.ffn_down")
    plan.logits(plan.rmsnorm(x, "output_norm"))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    model = Decoder(checkpoint, "phi3", rms_norm_eps=1e-5, max_position_embeddings=4096)
    model.use_attention(partial_rope=True, long_rope=True)
    width, hidden = model.width, model.config.count("intermediate_size")
    window = (
        model.config.count("sliding_window") if model.config.values.get("sliding_window") else 0
    )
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
    return model


_SHAPE = decoder_shape("phi3", 32, 3072, 8192, 32064, 32, 32, tie_word_embeddings=False)

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("phi3",),
    shapes={"phi-3-mini": _SHAPE},
    can_rotate=True,
)

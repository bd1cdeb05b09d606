"""Qwen2, which is llama with biases, and Qwen3, which norms its heads and may have experts."""

from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Plan, add_feed_forward


def write_plan(plan: Plan) -> None:
    attention = Attention(plan)
    x = plan.embed(plan.count("embedding_length"))
    rope = attention.rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer)
        if plan.file.architecture != "qwen2":
            attention.norm(qkv, layer)
        plan.add_mixed(x, attention(qkv, rope), f"{block}.attn_output")
        add_feed_forward(plan, x, plan.rmsnorm(x, f"{block}.ffn_norm"), layer)
    plan.logits(plan.rmsnorm(x, "output_norm"))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    name = checkpoint.config.get("model_type", str).replace("_", "")
    defaults = {"head_dim": 128} if name == "qwen3" else {}
    model = Decoder(
        checkpoint, name, max_position_embeddings=32768, norm_topk_prob=False, **defaults
    )
    config = model.config
    config.refuse_unless(use_sliding_window=False)
    model.use_attention()
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs)
        model.attention(ours, theirs, norm="norm" * (name != "qwen2"), qkv_bias=name == "qwen2")
        if name == "qwen3moe":
            model.experts(ours, f"{theirs}.mlp", config.count("moe_intermediate_size"))
        else:
            model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
    model.norm("output_norm", "model.norm")
    return model


_SHAPES = {
    "qwen2.5-0.5b": decoder_shape("qwen2", 24, 896, 4864, 151_936, 14, 2),
    "qwen3-0.6b": decoder_shape("qwen3", 28, 1024, 3072, 151_936, 16, 8, 128),
    "qwen3-30b-a3b": decoder_shape(
        "qwen3_moe", 48, 2048, 6144, 151_936, 32, 4, 128, tie_word_embeddings=False,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
}  # fmt: skip

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("qwen2", "qwen3", "qwen3_moe"),
    shapes=_SHAPES,
    can_rotate=True,
)

"""Gemma 3, text only: mostly sliding-window attention, and a norm after each sublayer too."""

from atomic.models.family import Family
from atomic.models.weights.decoder import Decoder, decoder_shape
from atomic.models.weights.rope import add_sliding_rope
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, Linear, Plan
from atomic.plan.steps import Buffer

_LAYERS_OF_27B = 62  # it scales its scores otherwise, and no key says so
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def write_plan(plan: Plan) -> None:
    if plan.file.single(plan.key("final_logit_softcapping")):
        raise plan.file.error("capped logits are not supported; use a published Gemma 3 model")
    attention, width = Attention(plan), plan.count("embedding_length")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    window = plan.count("attention.sliding_window", 0, least=0)
    scale = (width / attention.heads) ** -0.5 if plan.block_count == _LAYERS_OF_27B else 0

    def add_normed(x: Buffer, inner: Buffer, matrix: str, norm: str) -> None:
        (update,) = plan.project(Linear(inner, matrix, width))
        plan.map(x, plan.computed(plan.rmsnorm(update, norm)), plus=x)

    x = plan.embed(width, scale=width**0.5)
    far, near = attention.rope(halves=True), attention.sliding_rope(halves=True)
    for layer, block in plan.layers():
        qkv = attention.norm(attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer), layer)
        local = window and attention.slides(layer, 6)
        attended = attention(qkv, near, scale, window) if local else attention(qkv, far, scale)
        plan.narrow(x, attended)
        add_normed(x, attended, f"{block}.attn_output", f"{block}.post_attention_norm")

        n = plan.rmsnorm(x, f"{block}.ffn_norm")
        gate = Linear(n, f"{block}.ffn_gate", hidden, "gelu")
        up = Linear(n, f"{block}.ffn_up", hidden)
        add_normed(x, plan.gated(gate, up), f"{block}.ffn_down", f"{block}.post_ffw_norm")
    plan.logits(plan.rmsnorm(x, "output_norm"))


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    model = Decoder(checkpoint, "gemma3", **_DEFAULTS)
    config = model.config
    model.norm_transform = lambda weight: weight + 1
    model.use_attention()
    scale = model.width // model.heads if model.layer_count == _LAYERS_OF_27B else model.head_dim
    config.refuse_unless(
        query_pre_attn_scalar=scale,
        hidden_activation="gelu_pytorch_tanh",
        final_logit_softcapping=0,
        attn_logit_softcapping=0,
        use_bidirectional_attention=False,
    )
    slides = model.layers_of_type("sliding_attention") or []
    period = (
        slides.index(False) + 1 if False in slides else config.count("sliding_window_pattern", 6)
    )
    if slides and slides != [(layer + 1) % period > 0 for layer in range(len(slides))]:
        raise config.error("its global layers are not evenly spaced; use a published model")
    add_sliding_rope(model, config)
    model.model_keys(
        {
            "attention.sliding_window": config.count("sliding_window", 4096),
            "attention.sliding_window_pattern": period,
        }
    )
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        model.attention(ours, theirs, norm="norm")
        model.norm(f"{ours}.ffn_norm", f"{theirs}.pre_feedforward_layernorm")
        model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
        model.norm(f"{ours}.post_ffw_norm", f"{theirs}.post_feedforward_layernorm")
    model.norm("output_norm", "model.norm")
    return model


_SHAPE = decoder_shape("gemma3_text", 26, 1152, 6912, 262_144, 4, 1, 256, sliding_window=512)

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("gemma3", "gemma3_text"),
    shapes={"gemma-3-1b": _SHAPE},
)

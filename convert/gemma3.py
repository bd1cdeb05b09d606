"""Gemma 3 checkpoints, text only."""

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.decoder import Decoder
from atomic.convert.recipe import Recipe
from atomic.models.gemma3 import LAYERS_OF_27B

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_UNUSUAL = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    model = Decoder(checkpoint, "gemma3", **_DEFAULTS)
    config = model.config
    model.norm_transform = lambda weight: weight + 1
    model.use_attention()
    scale = model.width // model.heads if model.layer_count == LAYERS_OF_27B else model.head_dim
    if (
        any(map(config.values.get, _UNUSUAL))
        or config.positive("query_pre_attn_scalar", 256.0) != scale
        or config.get("hidden_activation", str, "gelu_pytorch_tanh") != "gelu_pytorch_tanh"
    ):
        raise config.error("its caps, scale or activation are not Gemma 3's; use a published model")
    slides = model.layers_of_type("sliding_attention") or []
    period = (
        slides.index(False) + 1 if False in slides else config.count("sliding_window_pattern", 6)
    )
    if slides and slides != [(layer + 1) % period > 0 for layer in range(len(slides))]:
        raise config.error("its global layers are not evenly spaced; use a published model")
    near = config.section("rope_parameters").section("sliding_attention")
    model.model_keys(
        {
            "attention.sliding_window": config.count("sliding_window", 4096),
            "attention.sliding_window_pattern": period,
            "rope.freq_base_swa": near.positive(
                "rope_theta", config.positive("rope_local_base_freq", 1e4)
            ),
        }
    )
    for _, ours, theirs in model.layers():
        model.both_norms(ours, theirs, "post_attention_norm")
        model.attention(ours, theirs, norm="norm")
        model.norm(f"{ours}.ffn_norm", f"{theirs}.pre_feedforward_layernorm")
        model.feed_forward(ours, f"{theirs}.mlp", config.count("intermediate_size"))
        model.norm(f"{ours}.post_ffw_norm", f"{theirs}.post_feedforward_layernorm")
    model.norm("output_norm", "model.norm")
    return model.finished()

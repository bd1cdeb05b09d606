"""Nomic's BERT: rotary positions and SwiGLU, with a layer norm after each sublayer."""

from atomic.models.family import Family
from atomic.models.weights import modules, rope
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, EncoderPlan
from atomic.store import limits

# transformers' names for the settings of Nomic's own code.
_SETTINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_DEFAULTS = {"max_position_embeddings": 2048, "rope_theta": 1000.0, "layer_norm_eps": 1e-12}


def write_encoder(plan: EncoderPlan) -> None:
    plan.read_pooling(of_scores="first")
    attention = Attention(plan)
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    x = plan.embed(plan.count("embedding_length"))
    plan.add_token_types(x)
    plan.normalize(x, "token_embd_norm")
    turns = attention.rope(halves=True)
    for layer, block in plan.layers():
        attended = plan.attend(x, attention.project(x, layer), attention.heads, turns)
        plan.add_projection(x, attended, f"{block}.attn_output")
        plan.normalize(x, f"{block}.attn_output_norm")

        gated = plan.swiglu(x, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")
        plan.normalize(x, f"{block}.layer_output_norm")
    plan.pool(x)


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    given = {_SETTINGS.get(k, k): v for k, v in checkpoint.config.values.items() if v is not None}
    config = Config(_DEFAULTS | given, checkpoint.config.path)
    config.refuse_unless(
        activation_function="swiglu",
        hidden_act="silu",
        causal=False,
        prenorm=False,
        parallel_block=False,
        use_rms_norm=False,
        moe_every_n_layers=0,
        rotary_emb_fraction=1,
        rotary_emb_interleaved=False,
        rotary_emb_scale_base=None,
    )
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    layers = config.count("num_hidden_layers", most=limits.LAYERS)
    heads, types = config.count("num_attention_heads"), config.count("type_vocab_size", 2)
    config.refuse_unless(head_dim=width // heads)
    weights = WeightMap(checkpoint, "nomic-bert")
    weights.vocabulary = config.count("vocab_size")
    weights.keys["tokenizer.ggml.token_type_count"] = types
    weights.model_keys(
        {
            "block_count": layers,
            "context_length": config.count("max_position_embeddings"),
            "embedding_length": width,
            "feed_forward_length": hidden,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": config.positive("layer_norm_eps"),
            "attention.causal": False,
        }
    )
    rope.add_rope(weights, config, width // heads, may_be_partial=False, may_be_long=False)
    table = "embeddings.{}_embeddings.weight".format
    weights.tensor("token_embd.weight", table("word"), (weights.vocabulary, width))
    weights.tensor("token_types.weight", table("token_type"), (types, width), least="F32")
    weights.layer_norm("token_embd_norm", "emb_ln", width)
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"encoder.layers.{layer}"
        for name, source, shape in (
            ("attn_qkv", "attn.Wqkv", (3 * width, width)),
            ("attn_output", "attn.out_proj", (width, width)),
            ("ffn_up", "mlp.fc11", (hidden, width)),
            ("ffn_gate", "mlp.fc12", (hidden, width)),
            ("ffn_down", "mlp.fc2", (width, hidden)),
        ):
            weights.linear(f"{ours}.{name}", f"{theirs}.{source}", shape)
        weights.layer_norm(f"{ours}.attn_output_norm", f"{theirs}.norm1", width)
        weights.layer_norm(f"{ours}.layer_output_norm", f"{theirs}.norm2", width)
    modules.add_modules(weights)
    return weights


FAMILY = Family(None, map_weights, model_types=("nomic_bert",), write_encoder=write_encoder)

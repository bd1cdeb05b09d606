"""EmbeddingGemma: Gemma 3's layers, looking both ways, and two dense layers after the pooling."""

import warnings

import numpy as np

from atomic.errors import Notice
from atomic.models import gemma3
from atomic.models.family import Family
from atomic.models.weights import modules
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, WeightMap
from atomic.plan import Attention, EncoderPlan, Linear, frequencies_of, turning
from atomic.plan.steps import Buffer

_PATTERN = "attention.sliding_window_pattern"


def write_encoder(plan: EncoderPlan) -> None:
    is_ours = plan.key("max_sequence_length") in plan.file.keys  # so it has every module
    if not is_ours and "dense_2.weight" not in plan.file.tensors:
        warning = (
            f"{plan.file.path} was converted without EmbeddingGemma's dense layers, "
            "so its vectors are not the published model's"
        )
        warnings.warn(warning, Notice, stacklevel=2)
    plan.read_pooling(of_scores="first")
    attention, width = Attention(plan), plan.count("embedding_length")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    reach = plan.count("attention.sliding_window") // 2
    is_listed = isinstance(plan.file.keys.get(plan.key(_PATTERN)), np.ndarray)

    def add_normed(x: Buffer, inner: Buffer, matrix: str, norm: str) -> None:
        (update,) = plan.project(Linear(inner, matrix, width))
        plan.map(x, plan.normed(update, norm), plus=x)

    x = plan.embed(width, scale=width**0.5)
    far = attention.rope(halves=True)
    base = plan.positive("rope.freq_base_swa", 10000.0)
    near = turning(plan, frequencies_of(plan, attention.head_dim, base), halves=True, role="near")
    for layer, block in plan.layers():
        qkv = attention.norm(attention.project(plan.normed(x, f"{block}.attn_norm"), layer), layer)
        if plan.per_layer(_PATTERN, layer) if is_listed else (layer + 1) % plan.count(_PATTERN, 6):
            attended = plan.attend(x, qkv, attention.heads, near, reach)
        else:
            attended = plan.attend(x, qkv, attention.heads, far)
        add_normed(x, attended, f"{block}.attn_output", f"{block}.post_attention_norm")

        n = plan.normed(x, f"{block}.ffn_norm")
        gate = Linear(n, f"{block}.ffn_gate", hidden, "gelu")
        up = Linear(n, f"{block}.ffn_up", hidden)
        add_normed(x, plan.gated(gate, up), f"{block}.ffn_down", f"{block}.post_ffw_norm")
    plan.pool(plan.normed(x, "output_norm"))


def claims(config: Config) -> bool:
    is_gemma = config.values.get("model_type") == "gemma3_text"
    return is_gemma and config.get("use_bidirectional_attention", bool, False)


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    weights = gemma3.map_weights(modules.Backbone(checkpoint, use_bidirectional_attention=False))
    weights.rename("gemma-embedding")
    weights.model_keys({"attention.causal": False})
    modules.add_modules(weights)
    return weights


FAMILY = Family(None, map_weights, claims=claims, write_encoder=write_encoder)

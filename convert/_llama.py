"""Hugging Face llama checkpoints, written as llama.cpp writes them."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from atomic.convert import _vocabulary
from atomic.convert._checkpoint import Checkpoint
from atomic.convert._recipe import Entry, Recipe
from atomic.convert._settings import Settings
from atomic.convert._weights import Floats

if TYPE_CHECKING:
    from atomic.convert._verify import Reference


def _pair_up(rows: Floats, heads: int) -> Floats:
    """Hugging Face rotates channel i with i + d/2; GGUF's llama rotates neighbours."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _llama_3_divisors(rope: Settings, base: float, head_dim: int) -> Floats:
    factor = rope.positive("factor", 8.0)
    low, high = rope.positive("low_freq_factor", 1.0), rope.positive("high_freq_factor", 4.0)
    trained = rope.count("original_max_position_embeddings", 8192)
    turns = trained * base ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    divisors: Floats = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    return divisors


def _add_rope(recipe: Recipe, config: Settings, head_dim: int) -> None:
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
    if head_dim % 2 or share != 1:
        raise config.error("rotating part of a head is not supported; use a plain llama model")
    recipe.model_keys({"rope.freq_base": base, "rope.dimension_count": head_dim})
    if kind == "linear":
        recipe.model_keys(
            {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        )
    elif kind == "llama3":
        divisors = partial(_llama_3_divisors, rope, base, head_dim)
        recipe.entries.append(
            Entry("rope_freqs.weight", "rope_scaling", (head_dim // 2,), divisors)
        )
    elif kind != "default":
        raise config.error(
            f"RoPE scaling {kind!r} is not supported; use a model with none, linear or Llama 3's"
        )


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    config = checkpoint.config
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.error(f"activation {activation!r} is not supported; use a model with silu")
    layers, vocabulary = config.count("num_hidden_layers"), config.count("vocab_size")
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", width // heads)

    recipe = Recipe(checkpoint, "llama")
    recipe.model_keys(
        {
            "block_count": layers,
            "context_length": config.count("max_position_embeddings", 2048),
            "embedding_length": width,
            "feed_forward_length": hidden,
            "vocab_size": vocabulary,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
        }
    )
    _add_rope(recipe, config, head_dim)
    tokenizer = _vocabulary.HuggingFaceTokenizer(checkpoint)  # refused before weights are fetched

    tied = config.get("tie_word_embeddings", bool, False)
    recipe.embeddings("model.embed_tokens.weight", (vocabulary, width), tied)
    attention_bias, mlp_bias = (config.get(k, bool, False) for k in ("attention_bias", "mlp_bias"))
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"model.layers.{layer}"
        recipe.tensor(f"{ours}.attn_norm.weight", f"{theirs}.input_layernorm.weight", (width,))
        for letter, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            recipe.linear(
                f"{ours}.attn_{letter}",
                f"{theirs}.self_attn.{letter}_proj",
                (count * head_dim, width),
                attention_bias,
                None if letter == "v" else partial(_pair_up, heads=count),
            )
        shape = (width, heads * head_dim)
        recipe.linear(f"{ours}.attn_output", f"{theirs}.self_attn.o_proj", shape, attention_bias)
        norm = f"{theirs}.post_attention_layernorm.weight"
        recipe.tensor(f"{ours}.ffn_norm.weight", norm, (width,))
        recipe.linear(f"{ours}.ffn_gate", f"{theirs}.mlp.gate_proj", (hidden, width), mlp_bias)
        recipe.linear(f"{ours}.ffn_up", f"{theirs}.mlp.up_proj", (hidden, width), mlp_bias)
        recipe.linear(f"{ours}.ffn_down", f"{theirs}.mlp.down_proj", (width, hidden), mlp_bias)
    recipe.tensor("output_norm.weight", "model.norm.weight", (width,))
    recipe.refuse_leftovers(ignoring=("rotary_emb.inv_freq",))
    recipe.keys |= tokenizer.keys(vocabulary)
    return recipe


def reference_for(checkpoint: Checkpoint) -> "Reference":
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = LlamaForCausalLM.from_pretrained(
        None,
        config=LlamaConfig.from_dict(dict(checkpoint.config.values)),
        state_dict={name: torch.tensor(t.read()) for name, t in checkpoint.tensors.items()},
        dtype=torch.float32,
    )
    return lambda ids: model(ids).logits

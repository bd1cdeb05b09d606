"""A checkpoint's rotary settings, as GGUF keys and tensors."""

import math

import numpy as np

from atomic.convert.recipe import Entry, Recipe
from atomic.convert.settings import Settings
from atomic.convert.weights import Floats

_UNUSUAL_YARN = ("attention_factor", "mscale", "mscale_all_dim")


def pair_up(rows: Floats, heads: int) -> Floats:
    """Hugging Face rotates channel i with i + d/2; GGUF's llama rotates neighbours."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _llama_3_divisors(rope: Settings, base: float, rotated: int) -> Floats:
    factor = rope.positive("factor", 8.0)
    low, high = rope.positive("low_freq_factor", 1.0), rope.positive("high_freq_factor", 4.0)
    trained = rope.count("original_max_position_embeddings", 8192)
    turns = trained * base ** (-np.arange(0, rotated, 2) / rotated) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    divisors: Floats = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    return divisors


def _add_table(recipe: Recipe, name: str, values: Floats) -> None:
    recipe.entries.append(Entry(f"{name}.weight", "rope_scaling", values.shape, lambda: values))


def _add_long_rope(recipe: Recipe, rope: Settings, pairs: int, trained: int, context: int) -> None:
    for length in ("long", "short"):
        factors = rope.get(f"{length}_factor", list)
        if len(factors) != pairs or not all(
            type(x) in (int, float) and 0 < x < 1e9 for x in factors
        ):
            raise rope.error(f"'{length}_factor' is not {pairs} positive numbers; repair it")
        _add_table(recipe, f"rope_factors_{length}", np.array(factors, np.float32))
    stretch = max(1, rope.positive("factor", context / trained))
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(2, trained)))
    recipe.model_keys({"rope.scaling.attn_factor": rope.positive("attention_factor", usual)})


def add_rope(recipe: Recipe, config: Settings, head_dim: int, may_be_partial: bool) -> None:
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    if "full_attention" in rope.values:
        rope = rope.section("full_attention")
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
    rotated = int(head_dim * share)
    if rotated % 2 or share > 1 or (share < 1 and not may_be_partial):
        raise config.error("rotating part of a head is not supported here; use a plain model")
    recipe.model_keys({"rope.freq_base": base, "rope.dimension_count": rotated})

    context, original = config.count("max_position_embeddings"), "original_max_position_embeddings"
    trained = config.count(original, rope.count(original, context))
    if kind in ("yarn", "longrope", "su"):
        recipe.model_keys({"rope.scaling.original_context_length": trained})
    if kind in ("linear", "yarn"):
        recipe.model_keys(
            {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        )
    if kind == "yarn":
        if any(map(rope.values.get, _UNUSUAL_YARN)) or not rope.get("truncate", bool, True):
            raise config.error("YaRN with its own scale or ramp is not supported; use plain YaRN")
        betas = (name for name in ("beta_fast", "beta_slow") if rope.values.get(name))
        recipe.model_keys({f"rope.scaling.yarn_{name}": rope.positive(name) for name in betas})
    elif kind == "llama3":
        _add_table(recipe, "rope_freqs", _llama_3_divisors(rope, base, rotated))
    elif kind in ("longrope", "su") and recipe.architecture == "phi3":
        _add_long_rope(recipe, rope, rotated // 2, trained, context)
    elif kind not in ("default", "linear"):
        raise config.error(
            f"RoPE scaling {kind!r} is not supported; "
            "use a model with none, linear, YaRN or Llama 3's"
        )

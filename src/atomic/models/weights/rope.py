"""A checkpoint's rotary settings, as GGUF keys and tensors."""

import math

import numpy as np

from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Entry, Floats, WeightMap
from atomic.plan import yarn_mscale


def pair_up(rows: Floats, heads: int) -> Floats:
    """Hugging Face rotates channel i with i + d/2; GGUF's llama rotates neighbours."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _llama_3_divisors(rope: Config, base: float, rotated: int) -> Floats:
    factor = rope.positive("factor", 8.0)
    low, high = rope.positive("low_freq_factor", 1.0), rope.positive("high_freq_factor", 4.0)
    trained = rope.count("original_max_position_embeddings", 8192)
    turns = trained * base ** (-np.arange(0, rotated, 2) / rotated) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    divisors: Floats = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    return divisors


def _add_table(weights: WeightMap, name: str, values: Floats) -> None:
    weights.entries.append(Entry(f"{name}.weight", "rope_scaling", values.shape, lambda: values))


def _add_long_rope(
    weights: WeightMap, rope: Config, pairs: int, trained: int, context: int
) -> None:
    for length in ("long", "short"):
        factors = rope.get(f"{length}_factor", list)
        if len(factors) != pairs or not all(
            type(x) in (int, float) and 0 < x < 1e9 for x in factors
        ):
            raise rope.error(f"'{length}_factor' is not {pairs} positive numbers; repair it")
        _add_table(weights, f"rope_factors_{length}", np.array(factors, np.float32))
    stretch = max(1, rope.positive("factor", context / trained))
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(2, trained)))
    weights.model_keys({"rope.scaling.attn_factor": rope.positive("attention_factor", usual)})


def _add_yarn(weights: WeightMap, rope: Config) -> None:
    if not rope.get("truncate", bool, True):
        weights.model_keys({"rope.scaling.yarn_truncate": False})
    betas = (name for name in ("beta_fast", "beta_slow") if rope.values.get(name))
    weights.model_keys({f"rope.scaling.yarn_{name}": rope.positive(name) for name in betas})
    factor = rope.positive("factor")
    magnitude = usual = yarn_mscale(factor)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = yarn_mscale(factor, rope.positive("mscale"))
        magnitude /= yarn_mscale(factor, rope.positive("mscale_all_dim"))
    # llama.cpp reads this key for every architecture, and `yarn_attn_factor` for hardly any.
    if (more := rope.positive("attention_factor", magnitude) / usual) != 1:
        weights.model_keys({"rope.scaling.attn_factor": more})


def add_sliding_rope(weights: WeightMap, config: Config) -> None:
    near = config.section("rope_parameters").section("sliding_attention")
    near.refuse_unless(rope_type="default", type="default", partial_rotary_factor=1)
    base = near.positive("rope_theta", config.positive("rope_local_base_freq", 1e4))
    weights.model_keys({"rope.freq_base_swa": base})


def add_rope(
    weights: WeightMap, config: Config, head_dim: int, may_be_partial: bool, may_be_long: bool
) -> None:
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    if "full_attention" in rope.values:
        rope = rope.section("full_attention")
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if may_be_long and kind in ("su", "yarn") and "short_factor" in rope.values:  # its old names
        kind = "longrope"
    share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
    if kind == "proportional" and share <= 1:  # pairs span the whole head, and the last stand still
        turns = np.arange(head_dim // 2) < int(share * head_dim // 2)
        divisors = np.where(turns, rope.positive("factor", 1.0), 1e30)
        _add_table(weights, "rope_freqs", divisors.astype(np.float32))
        kind, share = "default", 1
    rotated = int(head_dim * share)
    if rotated % 2 or share > 1 or (share < 1 and not may_be_partial):
        raise config.error(f"partial_rotary_factor = {share} is not supported; use a plain model")
    weights.model_keys({"rope.freq_base": base, "rope.dimension_count": rotated})

    context, original = config.count("max_position_embeddings"), "original_max_position_embeddings"
    trained = config.count(original, rope.count(original, context))
    if kind in ("yarn", "longrope"):
        weights.model_keys({"rope.scaling.original_context_length": trained})
    if kind in ("linear", "yarn"):
        weights.model_keys(
            {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        )
    if kind == "yarn":
        _add_yarn(weights, rope)
    elif kind == "llama3":
        _add_table(weights, "rope_freqs", _llama_3_divisors(rope, base, rotated))
    elif kind == "longrope" and may_be_long:
        _add_long_rope(weights, rope, rotated // 2, trained, context)
    elif kind not in ("default", "linear"):
        raise config.error(
            f"RoPE scaling {kind!r} is not supported; "
            "use a model with none, linear, YaRN or Llama 3's"
        )

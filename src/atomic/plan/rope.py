"""Rotary positions."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic._kernels import native
from atomic.errors import INT32_MAX
from atomic.plan import steps
from atomic.plan.kv import SINKS
from atomic.plan.plan import Plan
from atomic.plan.steps import NO_BUFFER, Buffer


class Rope(NamedTuple):
    """Each row's turns, and those with which it looks at a window's sinks."""

    turns: Buffer = NO_BUFFER
    sink_turns: Buffer = NO_BUFFER
    halves: bool = False  # channel i pairs with i + n/2, not with its neighbour


def turning(
    plan: Plan,
    frequencies: NDArray[np.floating],
    halves: bool,
    magnitude: float = 1,
    role: str = "",
    long_frequencies: NDArray[np.floating] | None = None,
) -> Rope:
    table = plan.arena.constant(frequencies)
    if long_frequencies is not None:
        plan.long_frequencies[table] = plan.arena.constant(long_frequencies)

    def turns(last: int) -> Buffer:
        out = plan.buffer(f"{role} turns to {last}", 2 * len(frequencies))
        plan.add(steps.Turns(frequencies=table, out=out, magnitude=magnitude, last=last))
        return out

    window = plan.kv.window
    return Rope(turns(INT32_MAX), turns(SINKS + window - 1) if window else NO_BUFFER, halves)


def frequencies_of(plan: Plan, head_dim: int, base: float, suffix: str = "") -> NDArray[np.float64]:
    rotated = plan.count(f"rope.dimension_count{suffix}", head_dim)
    if rotated % 2 or rotated > native.MAX_HEAD_DIM:
        raise plan.file.error(
            f"rotating {rotated} channels of a head is not supported; "
            f"use a model that rotates an even number, up to {native.MAX_HEAD_DIM}"
        )
    return base ** (-np.arange(0, rotated, 2, dtype=np.float64) / rotated)


def _yarn_divisors(plan: Plan, pairs: int, base: float, factor: float) -> NDArray[np.float64]:
    if plan.positive("rope.scaling.yarn_ext_factor", 1.0) != 1:
        raise plan.file.error("YaRN with yarn_ext_factor is not supported; use a model without it")
    plan.require(base > 1, "RoPE base and YaRN")
    trained = plan.count("rope.scaling.original_context_length", plan.count("context_length"))
    fast, slow = (
        pairs
        * math.log(trained / (2 * math.pi * plan.positive(f"rope.scaling.{name}", usual)))
        / math.log(base)
        for name, usual in (("yarn_beta_fast", 32.0), ("yarn_beta_slow", 1.0))
    )
    if plan.file.get(plan.key("rope.scaling.yarn_truncate"), bool, True):
        fast, slow = math.floor(fast), math.ceil(slow)
    low, high = max(0, fast), min(2 * pairs - 1, slow)
    ramp = np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1)
    divisors: NDArray[np.float64] = 1 / (1 - ramp + ramp / factor)
    return divisors


def yarn_mscale(factor: float, strength: float = 1) -> float:
    """YaRN's usual factor on cosines and sines."""
    return 1 + 0.1 * strength * math.log(max(1, factor))


def _yarn_magnitude(plan: Plan, factor: float) -> float:
    """As transformers has it for the config that llama.cpp's converter took the keys from."""
    usual = yarn_mscale(factor)
    given = plan.positive("rope.scaling.yarn_attn_factor", 1 / usual)
    # The key holds `attention_factor`, the magnitude itself, or else vLLM's `attn_factor`, which
    # transformers ignores. The published use of that one is to cancel the usual magnitude.
    if not math.isclose(given * usual, 1, rel_tol=1e-6):
        return given
    return usual / yarn_mscale(factor, plan.optional("rope.scaling.yarn_log_multiplier"))


def _stored_divisors(plan: Plan, pairs: int) -> list[NDArray[np.float32]]:
    """Returns Llama 3's divisors, or LongRoPE's short ones and then its long ones."""
    names = [f"{name}.weight" for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")]
    tables = [plan.arena.values(name, pairs) for name in names if name in plan.file.tensors]
    if any(table.min() < 1e-6 for table in tables):
        raise plan.file.damaged("its RoPE factors are not positive")
    if len(tables) < 2:
        return tables or [np.ones(pairs, np.float32)]
    original = plan.count("rope.scaling.original_context_length")
    if plan.kv.window and SINKS + plan.kv.window <= original:  # no distance grows past it
        return [tables[-2]]
    plan.short_context = original
    return tables[-2:]


def rope_of(plan: Plan, head_dim: int, halves: bool) -> Rope:
    """As the file's keys describe it."""
    base = plan.positive("rope.freq_base", 10000.0)
    plain = frequencies_of(plan, head_dim, base)
    frequencies = plain / np.array(_stored_divisors(plan, len(plain)))
    magnitude = plan.positive("rope.scaling.attn_factor", 1.0)
    factor = plan.positive("rope.scaling.factor", plan.positive("rope.scale_linear", 1.0))
    scaling = plan.file.get(plan.key("rope.scaling.type"), str, "linear")
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        frequencies /= _yarn_divisors(plan, len(plain), base, factor)
        magnitude *= _yarn_magnitude(plan, factor)
    elif scaling not in ("none", "longrope"):
        raise plan.file.error(
            f"RoPE scaling {scaling!r} is not supported; "
            "use a model with none, linear, YaRN, LongRoPE or Llama 3's"
        )
    long = frequencies[1] if plan.short_context else None
    return turning(plan, frequencies[0], halves, magnitude, long_frequencies=long)

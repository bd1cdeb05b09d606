"""Llama: grouped-query attention with rotary positions, and a gated feed-forward layer."""

import numpy as np
from numpy.typing import NDArray

from atomic._gguf import GGUF
from atomic._kernels import native
from atomic.models._plan import Linear, Plan


def _frequencies(file: GGUF, plan: Plan, head_dim: int) -> NDArray[np.float64]:
    rotated = file.count("llama.rope.dimension_count", head_dim)
    if rotated % 2 or rotated > native.MAX_HEAD_DIM:
        raise file.error(
            f"rotating {rotated} channels of a head is not supported; "
            f"use a model that rotates an even number, up to {native.MAX_HEAD_DIM}"
        )
    base = file.positive("llama.rope.freq_base", 10000.0)
    frequencies = base ** (-np.arange(0, rotated, 2, dtype=np.float64) / rotated)

    scaling = file.get("llama.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise file.error(
            f"RoPE scaling {scaling!r} is not supported; use a model with none, linear or Llama 3's"
        )
    for key in ("llama.rope.scaling.factor", "llama.rope.scale_linear"):
        if scaling == "linear" and file.get(key, float, 0.0):
            frequencies /= file.positive(key)
            break
    if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling
        divisors = plan.arena.vector("rope_freqs.weight", rotated // 2)
        if divisors.min() < 1e-6:
            raise file.damaged("tensor 'rope_freqs.weight' is not positive")
        frequencies /= divisors
    return frequencies


def write_plan(file: GGUF, plan: Plan) -> None:
    if file.count("llama.expert_count", 0, least=0):
        raise file.error("a mixture of experts is not supported; use a dense llama model")
    layers = file.count("llama.block_count")
    width = file.count("llama.embedding_length")
    hidden = file.count("llama.feed_forward_length")
    heads = file.count("llama.attention.head_count")
    kv_heads = file.count("llama.attention.head_count_kv", heads)
    head_dim = file.count("llama.attention.key_length", width // heads)
    epsilon = file.positive("llama.attention.layer_norm_rms_epsilon")
    plan.context = file.count("llama.context_length")
    plan.shape = {
        "layers": layers,
        "width": width,
        "feed_forward": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
    }

    x = plan.embed(width)
    turns = plan.turns(_frequencies(file, plan, head_dim))
    for layer in range(layers):
        block = f"blk.{layer}"

        n = plan.rmsnorm(x, f"{block}.attn_norm", epsilon)
        q, k, v = plan.project(
            Linear(n, f"{block}.attn_q", heads * head_dim),
            Linear(n, f"{block}.attn_k", kv_heads * head_dim),
            Linear(n, f"{block}.attn_v", kv_heads * head_dim),
        )
        attended = plan.attention(q, k, v, turns, heads)
        if layer == layers - 1:
            plan.narrow(x, attended)
        plan.add_projection(x, attended, f"{block}.attn_output")

        n = plan.rmsnorm(x, f"{block}.ffn_norm", epsilon)
        gated = plan.swiglu(n, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")

    plan.logits(plan.rmsnorm(x, "output_norm", epsilon))

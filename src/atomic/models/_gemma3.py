"""Gemma 3, text only: mostly sliding-window attention, and a norm after each sublayer too."""

import numpy as np

from atomic.models._arena import Buffer
from atomic.models._attention import Attention
from atomic.models._plan import Linear, Plan
from atomic.models._rope import frequencies_of, turning

LAYERS_OF_27B = 62  # it scales its scores otherwise, and no key says so
_PATTERN = "attention.sliding_window_pattern"


def _slides(plan: Plan, layer: int) -> bool:
    if isinstance(plan.file.keys.get(plan.key(_PATTERN)), np.ndarray):
        return bool(plan.per_layer(_PATTERN, layer))
    return (layer + 1) % plan.count(_PATTERN, 6) > 0


def write_plan(plan: Plan) -> None:
    if plan.file.keys.get(plan.key("final_logit_softcapping")):
        raise plan.file.error("capped logits are not supported; use a published Gemma 3 model")
    attention, width = Attention(plan), plan.count("embedding_length")
    plan.shape["feed_forward"] = hidden = plan.count("feed_forward_length")
    window = plan.count("attention.sliding_window", 0, least=0)
    scale = (width / attention.heads) ** -0.5 if plan.count("block_count") == LAYERS_OF_27B else 0
    plan.arena.leave_out("v.", "mm.")  # Ollama's files hold the vision tower

    def add_normed(x: Buffer, inner: Buffer, matrix: str, norm: str) -> None:
        (update,) = plan.project(Linear(inner, matrix, width))
        plan.map(x, plan.computed(plan.rmsnorm(update, norm)), plus=x)

    x = plan.embed(width, scale=width**0.5)
    far = attention.rope(halves=True)
    base = plan.positive("rope.freq_base_swa", 10000.0)
    near = turning(plan, frequencies_of(plan, attention.head_dim, base), halves=True, role="near")
    for layer, block in plan.layers():
        qkv = attention.norm(attention.project(plan.rmsnorm(x, f"{block}.attn_norm"), layer), layer)
        local = window and _slides(plan, layer)
        attended = attention(qkv, near, scale, window) if local else attention(qkv, far, scale)
        plan.narrow(x, attended)
        add_normed(x, attended, f"{block}.attn_output", f"{block}.post_attention_norm")

        n = plan.rmsnorm(x, f"{block}.ffn_norm")
        gate, up = (
            Linear(n, f"{block}.ffn_gate", hidden, "gelu"),
            Linear(n, f"{block}.ffn_up", hidden),
        )
        add_normed(x, plan.gated(gate, up), f"{block}.ffn_down", f"{block}.post_ffw_norm")
    plan.logits(plan.rmsnorm(x, "output_norm"))

"""Grouped-query attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atomic._kernels import native
from atomic.errors import INT32_MAX
from atomic.plan import steps
from atomic.plan.kv import FAR, SINKS, SLIDING, KVHeads
from atomic.plan.plan import Linear, Normed, Plan, split
from atomic.plan.rope import Rope, frequencies_of, rope_of, turning
from atomic.plan.steps import NO_BUFFER, Buffer

_PATTERN = "attention.sliding_window_pattern"


class Temperature(NamedTuple):
    """Scores grow by the factor 1 + strength * log(1 + position // period)."""

    strength: float = 0
    period: int = 1


def _place_kv(plan: Plan, heads: int, head_dim: int, window: int) -> KVHeads:
    """`window` is a sliding one that the layer was trained with."""
    bound, sinks = plan.kv.window, 0
    if bound and not 0 < window <= bound:
        window, sinks = bound, SINKS
    kind = SLIDING if not sinks and 0 < window < (plan.context or INT32_MAX) else FAR
    offset = plan.kv_layout.page_bytes[kind]
    kv = KVHeads(kind, offset, heads, head_dim, plan.kv.type == "q8_0", window, sinks)
    plan.kv_layout.add(kv)
    return kv


def attend(
    plan: Plan,
    qkv: Sequence[Buffer],
    heads: int,
    rope: Rope,
    scale: float = 0,
    window: int = 0,
    sink_logits: Buffer = NO_BUFFER,
    temperature: Temperature | None = None,
    shared: KVHeads | None = None,
) -> Buffer:
    """Stores the keys and values, and attends to them.

    With `shared`, `qkv` holds only queries, which see what the layer that stored those heads sees.
    """
    q, k, v = (*qkv, NO_BUFFER, NO_BUFFER) if shared else qkv
    head_dim, temperature = plan.head_dim(q, heads), temperature or Temperature()
    kv = shared or _place_kv(plan, k.width // head_dim, head_dim, window)
    fits = kv.heads and heads % kv.heads == 0 and rope.turns.width <= head_dim == kv.head_dim
    plan.require(fits, "head counts or rotary dimensions")
    plan.position_work += 2 * q.width
    plan.shape |= {"heads": heads, "kv_heads": kv.heads, "head_dim": head_dim}
    out = plan.buffer("attention", q.width)
    plan.add(
        steps.Attention(
            q=q,
            k=k,
            v=v,
            out=out,
            turns=rope.turns,
            sink_turns=rope.sink_turns,
            halves=rope.halves,
            page_kind=kv.page_kind,
            page_offset=kv.offset,
            head_bytes=kv.head_bytes,
            bytes=kv.in_bytes,
            partials=plan.arena.workspace("partials", native.PARTIALS_BYTES),
            heads=heads,
            kv_heads=kv.heads,
            head_dim=head_dim,
            window=kv.window,
            sinks=kv.sinks,
            sink_logits=sink_logits.offset,
            scale=scale or head_dim**-0.5,
            temperature=temperature.strength,
            period=temperature.period,
        )
    )
    return out


class Attention:
    """The attention layers of one model, by the usual keys and tensor names."""

    def __init__(self, plan: Plan, suffix: str = "") -> None:
        """`suffix` ends the keys of a second head size: "_swa" for that of sliding layers."""
        self._plan, self._suffix = plan, suffix
        plan.context = plan.count("context_length")
        counts = (plan.per_layer("attention.head_count", i) for i in range(plan.block_count))
        self.heads = max(counts) or plan.count("attention.head_count")
        self.head_dim = plan.count(
            f"attention.key_length{suffix}", plan.count("embedding_length") // self.heads
        )
        self.temperature = Temperature()

    def rope(self, halves: bool) -> Rope:
        return rope_of(self._plan, self.head_dim, halves)

    def sliding_rope(self, halves: bool) -> Rope:
        """That of the sliding layers, which has a base of its own and no scaling."""
        base = self._plan.positive("rope.freq_base_swa", 10000.0)
        frequencies = frequencies_of(self._plan, self.head_dim, base, self._suffix)
        return turning(self._plan, frequencies, halves, role="near")

    def slides(self, layer: int, period: int) -> bool:
        """The file lists the sliding layers, or all but the last of each period slide."""
        plan = self._plan
        if isinstance(plan.file.keys.get(plan.key(_PATTERN)), np.ndarray):
            return bool(plan.per_layer(_PATTERN, layer))
        return (layer + 1) % plan.count(_PATTERN, period) > 0

    def kv_heads(self, layer: int) -> int:
        """0 marks a layer of a hybrid that has no attention."""
        return self._plan.per_layer("attention.head_count_kv", layer, self.heads)

    def project(
        self, n: Buffer | Normed, layer: int, q_parts: int = 1, count: int = 3
    ) -> list[Buffer]:
        """Queries, keys and values, from three matrices or from one: the first `count` of them."""
        plan, block, kv_width = self._plan, f"blk.{layer}", self.kv_heads(layer) * self.head_dim
        widths = q_parts * self.heads * self.head_dim, kv_width, kv_width
        if f"{block}.attn_qkv.weight" in plan.file.tensors:
            return split(plan.project(Linear(n, f"{block}.attn_qkv", sum(widths)))[0], *widths)[
                :count
            ]
        return plan.project(
            *(
                Linear(n, f"{block}.attn_{x}", w)
                for x, w in zip("qkv"[:count], widths, strict=False)
            )
        )

    def norm(self, qkv: list[Buffer], layer: int) -> list[Buffer]:
        """An RMS norm on each head of the queries and the keys."""
        self._plan.norm_heads(qkv[0], f"blk.{layer}.attn_q_norm", self.heads)
        self._plan.norm_heads(qkv[1], f"blk.{layer}.attn_k_norm", self.kv_heads(layer))
        return qkv

    def __call__(
        self,
        qkv: Sequence[Buffer],
        rope: Rope | None = None,
        scale: float = 0,
        window: int = 0,
        sink_logits: Buffer = NO_BUFFER,
        shared: KVHeads | None = None,
    ) -> Buffer:
        """See `attend`. `sink_logits` has a score for each head, which only takes weight away."""
        options = scale, window, sink_logits, self.temperature, shared
        return attend(self._plan, qkv, self.heads, rope or Rope(), *options)

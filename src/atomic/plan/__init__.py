"""The steps that a model is written in, and the arena that they work in."""

from atomic.plan.arena import round_up
from atomic.plan.attention import Attention, Temperature
from atomic.plan.encoder import POOLING_TYPES, EncoderPlan
from atomic.plan.feed_forward import (
    SIGMOID,
    FeedForward,
    add_experts,
    add_feed_forward,
    hidden_units,
)
from atomic.plan.grids import grid_address
from atomic.plan.hidden import (
    embedding_of,
    given,
    plan_beside,
    reveal,
    reveal_layers,
    reveal_with_scores,
)
from atomic.plan.kv import FAR, KV_TYPES, SINKS, SLIDING, KVHeads, KVOptions
from atomic.plan.plan import Linear, Normed, Plan, split
from atomic.plan.recurrence import convolve, glra, recur
from atomic.plan.rope import Rope, frequencies_of, rope_of, turning, yarn_mscale

__all__ = [
    "FAR",
    "KV_TYPES",
    "POOLING_TYPES",
    "SIGMOID",
    "SINKS",
    "SLIDING",
    "Attention",
    "EncoderPlan",
    "FeedForward",
    "KVHeads",
    "KVOptions",
    "Linear",
    "Normed",
    "Plan",
    "Rope",
    "Temperature",
    "add_experts",
    "add_feed_forward",
    "convolve",
    "embedding_of",
    "frequencies_of",
    "given",
    "glra",
    "grid_address",
    "hidden_units",
    "lora",
    "plan_beside",
    "recur",
    "reveal",
    "reveal_layers",
    "reveal_with_scores",
    "rope_of",
    "round_up",
    "split",
    "steps",
    "turning",
    "yarn_mscale",
]

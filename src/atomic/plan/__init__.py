"""The steps that a model is written in, and the arena that they work in."""

from atomic.plan.arena import round_up
from atomic.plan.attention import Attention
from atomic.plan.feed_forward import add_feed_forward
from atomic.plan.kv import KV_TYPES, SINKS, KVOptions
from atomic.plan.plan import Linear, Normed, Plan, split
from atomic.plan.recurrence import convolve, glra, recur
from atomic.plan.rope import frequencies_of, turning

__all__ = [
    "KV_TYPES",
    "SINKS",
    "Attention",
    "KVOptions",
    "Linear",
    "Normed",
    "Plan",
    "add_feed_forward",
    "convolve",
    "frequencies_of",
    "glra",
    "recur",
    "round_up",
    "split",
    "steps",
    "turning",
]

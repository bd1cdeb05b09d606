"""Runs a plan: the engine, sequences with their KV cache, and saved sessions."""

from atomic.runtime.encoding import Text, TextRunner
from atomic.runtime.engine import Engine, Feed, Workers
from atomic.runtime.fitting import context_of, plan_that_fits
from atomic.runtime.packing import on_packing
from atomic.runtime.sequence import Sequence

__all__ = [
    "Engine",
    "Feed",
    "Sequence",
    "Text",
    "TextRunner",
    "Workers",
    "context_of",
    "on_packing",
    "plan_that_fits",
    "session_file",
]

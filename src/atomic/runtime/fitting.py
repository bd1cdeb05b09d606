"""Fits a model to this machine's memory, and a context to the model."""

import warnings

from atomic import platform
from atomic.errors import InputError, Notice, StorageError
from atomic.models import plan_for
from atomic.plan import SINKS, EncoderPlan, KVOptions, Plan
from atomic.store.gguf import GGUF

_HEADROOM = 200 << 20  # bytes, for the tokenizer and the first sessions


def plan_that_fits(file: GGUF, pack: bool, kv: KVOptions) -> Plan:
    """Returns the plan, with unpacked weights if memory is short for packed ones."""
    plan, room = plan_for(file, pack, kv), platform.available_memory()
    if (needed := plan.arena.size + _HEADROOM) <= room or plan.arena.size < _HEADROOM:
        return plan
    problem = f"{file.path} needs {needed / 1e6:,.0f} MB of memory and {room / 1e6:,.0f} MB is free"
    mapped = plan_for(file, False, kv) if pack else plan
    if mapped.arena.size > room:
        raise StorageError(f"{problem}; free some, or use a smaller model")
    if pack:
        warnings.warn(f"{problem}, so it runs from the file, more slowly", Notice, stacklevel=3)
    return mapped


def context_of(plan: Plan, asked: int | None) -> int | None:
    """Returns the most tokens that a sequence may hold; None for no limit."""
    trained = plan.context
    if plan.context_is_hard and (plan.window or (asked or 0) > (trained or 0)):
        if plan.window:
            raise InputError(
                "this model's positions are learnt, so no window can slide; leave it out"
            )
        raise InputError(
            f"this model has positions for {trained:,} tokens; ask for no more context"
        )
    if isinstance(plan, EncoderPlan):
        asked = asked or plan.usual_context
    reach = SINKS + plan.window if plan.window else asked
    if reach and trained and reach > trained:
        warning = f"the model was trained on {trained:,} tokens and will degrade beyond them"
        warnings.warn(warning, Notice, stacklevel=3)
    return asked or (None if plan.window else trained)

"""Finds the architecture that a file names."""

from collections.abc import Callable

from atomic._gguf import GGUF
from atomic.models import (
    _atomic,
    _gemma3,
    _gpt2,
    _granite,
    _lfm2,
    _llama,
    _mamba,
    _mamba2,
    _phi3,
    _qwen3,
    _qwen35,
    _rwkv7,
)
from atomic.models._kv import KVOptions
from atomic.models._plan import Plan

ARCHITECTURES: dict[str, Callable[[Plan], None]] = {
    "atomic": _atomic.write_plan,
    "gemma3": _gemma3.write_plan,
    "gpt2": _gpt2.write_plan,
    "granite": _granite.write_plan,
    "granitehybrid": _granite.write_plan,
    "granitemoe": _granite.write_plan,
    "lfm2": _lfm2.write_plan,
    "lfm2moe": _lfm2.write_plan,
    "llama": _llama.write_plan,
    "mamba": _mamba.write_plan,
    "mamba2": _mamba2.write_plan,
    "phi3": _phi3.write_plan,
    "qwen2": _llama.write_plan,
    "qwen3": _qwen3.write_plan,
    "qwen35": _qwen35.write_plan,
    "qwen35moe": _qwen35.write_plan,
    "qwen3moe": _qwen3.write_plan,
    "rwkv7": _rwkv7.write_plan,
}


def plan_for(
    file: GGUF, pack: bool, context: int | None = None, kv: KVOptions | None = None
) -> Plan:
    kind = file.get("general.type", str, "model")
    if kind == "adapter":
        raise file.error("this is a LoRA adapter, not a model; use a file with it merged in")
    if kind in ("mmproj", "clip-vision") or file.architecture == "clip":
        raise file.error(
            "this is a vision or audio projector; name the text model's file beside it"
        )
    if file.architecture not in ARCHITECTURES:
        raise file.error(
            f"architecture {file.architecture!r} is not supported; "
            f"use a model of one of these: {', '.join(ARCHITECTURES)}"
        )
    if file.keys.get(f"{file.architecture}.attention.causal") is False:
        raise file.error("this is an encoder, which writes no text; use a chat or base model")
    plan = Plan(file, pack, context, kv)
    ARCHITECTURES[file.architecture](plan)
    plan.arena.refuse_unused_tensors()
    return plan

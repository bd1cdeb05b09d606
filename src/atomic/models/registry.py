"""Finds the architecture that a file names."""

from collections.abc import Callable

from atomic.models import (
    gemma3,
    gpt2,
    granite,
    lfm2,
    llama,
    mamba,
    mamba2,
    phi3,
    qwen3,
    qwen35,
    rwkv7,
)
from atomic.models.atomic import write_plan
from atomic.plan.kv import KVOptions
from atomic.plan.plan import Plan
from atomic.store.gguf import GGUF

ARCHITECTURES: dict[str, Callable[[Plan], None]] = {
    "atomic": write_plan,
    "gemma3": gemma3.write_plan,
    "gpt2": gpt2.write_plan,
    "granite": granite.write_plan,
    "granitehybrid": granite.write_plan,
    "granitemoe": granite.write_plan,
    "lfm2": lfm2.write_plan,
    "lfm2moe": lfm2.write_plan,
    "llama": llama.write_plan,
    "mamba": mamba.write_plan,
    "mamba2": mamba2.write_plan,
    "phi3": phi3.write_plan,
    "qwen2": llama.write_plan,
    "qwen3": qwen3.write_plan,
    "qwen35": qwen35.write_plan,
    "qwen35moe": qwen35.write_plan,
    "qwen3moe": qwen3.write_plan,
    "rwkv7": rwkv7.write_plan,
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
    plan = Plan(file, pack, kv)
    ARCHITECTURES[file.architecture](plan)
    plan.refuse_unused()
    return plan

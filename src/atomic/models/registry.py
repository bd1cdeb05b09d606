"""The model families. Each one's file is imported when it is first needed."""

from importlib import import_module

from atomic.models import ollama
from atomic.models.family import Family
from atomic.plan import KVOptions, Plan
from atomic.platform.locks import importing
from atomic.store.gguf import GGUF

# Each family's file, and the values of a GGUF file's `general.architecture` that it runs.
FAMILIES = {
    "atomic": ["atomic"],
    "falcon_h1": ["falcon-h1"],
    "gemma3": ["gemma3"],
    "gemma4": ["gemma4"],
    "gpt2": ["gpt2"],
    "gpt_oss": ["gpt-oss"],
    "granite": ["granite", "granitehybrid", "granitemoe"],
    "lfm2": ["lfm2", "lfm2moe"],
    "lfm3": ["lfm3"],
    "llama": ["llama", "mistral3", "smollm3"],
    "mamba": ["mamba", "mamba2"],
    "nemotron_h": ["nemotron_h", "nemotron_h_moe"],
    "phi3": ["phi3"],
    "qwen": ["qwen2", "qwen3", "qwen3moe"],
    "qwen35": ["qwen35", "qwen35moe"],
    "rwkv7": ["rwkv7"],
}


def _imported(name: str) -> Family:
    with importing:
        family: Family = import_module(f"atomic.models.{name}").FAMILY
    return family


def all_families() -> list[Family]:
    return [_imported(name) for name in FAMILIES]


def family_of(file: GGUF) -> Family:
    """Also translates the header, if the file is one of Ollama's."""
    ollama.translate(file)
    names = {architecture: name for name, each in FAMILIES.items() for architecture in each}
    if file.architecture not in names:
        raise file.error(
            f"architecture {file.architecture!r} is not supported; "
            f"use a model of one of these: {', '.join(names)}"
        )
    return _imported(names[file.architecture])


def plan_for(file: GGUF, pack: bool, kv: KVOptions | None = None) -> Plan:
    kind = file.get("general.type", str, "model")
    if kind == "adapter":
        raise file.error(
            "this is a LoRA adapter, not a model; give it to --lora, with its base as MODEL"
        )
    if kind in ("mmproj", "clip-vision") or file.architecture == "clip":
        raise file.error(
            "this is a vision or audio projector; name the text model's file beside it"
        )
    family = family_of(file)
    if file.keys.get(f"{file.architecture}.attention.causal") is False:
        raise file.error("this is an encoder, which writes no text; use a chat or base model")
    plan = Plan(file, pack, kv)
    family.write_plan(plan)
    plan.arena.leave_out(*ollama.NOT_FOR_TEXT)
    plan.refuse_unused()
    return plan

"""The model families. Each one's file is imported when it is first needed."""

from importlib import import_module

from atomic.errors import InputError
from atomic.models import ollama
from atomic.models.family import Family
from atomic.plan import POOLING_TYPES, EncoderPlan, KVOptions, Plan
from atomic.platform.locks import importing
from atomic.store.gguf import GGUF

# Each family's file, and the values of a GGUF file's `general.architecture` that it runs.
FAMILIES = {
    "atomic": ["atomic"],
    "bert": ["bert"],
    "falcon_h1": ["falcon-h1"],
    "gemma3": ["gemma3"],
    "gemma4": ["gemma4"],
    "gemma4_assistant": ["gemma4-assistant"],
    "gemma_embedding": ["gemma-embedding"],
    "gpt2": ["gpt2"],
    "gpt_oss": ["gpt-oss"],
    "granite": ["granite", "granitehybrid", "granitemoe"],
    "lfm2": ["lfm2", "lfm2moe"],
    "lfm3": ["lfm3"],
    "llama": ["llama", "mistral3", "smollm3"],
    "mamba": ["mamba", "mamba2"],
    "nemotron_h": ["nemotron_h", "nemotron_h_moe"],
    "nomic_bert": ["nomic-bert"],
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


def task_of(file: GGUF) -> str:
    """Tells from the header what a model is for: "generate", "embed" or "rerank"."""
    family = family_of(file)
    pooling = file.single(f"{file.architecture}.pooling_type")
    if pooling == POOLING_TYPES["rank"] or "cls.output.weight" in file.tensors:
        return "rerank"
    looks_both_ways = file.keys.get(f"{file.architecture}.attention.causal") is False
    return "embed" if pooling or looks_both_ways or not family.write_plan else "generate"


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
    if file.architecture == "atomic-drafter":
        raise file.error("this is a drafter, not a model; give it to -md, with its model as MODEL")
    family = family_of(file)
    if (task := task_of(file)) == "generate":
        assert family.write_plan
        family.write_plan(plan := Plan(file, pack, kv))
    elif family.write_encoder:
        if kv not in (None, KVOptions()):
            raise InputError("an encoder has no KV cache; leave out its type and the window")
        family.write_encoder(plan := EncoderPlan(file, pack, task))
    else:
        raise file.error(
            f"this is an encoder, and those of architecture {file.architecture!r} are not "
            "supported; use a BERT, Nomic, EmbeddingGemma or Qwen3 one"
        )
    plan.arena.leave_out(*ollama.NOT_FOR_TEXT)
    plan.refuse_unused()
    return plan

"""Reads the folder that PEFT's `save_pretrained` writes."""

import math
import re
from pathlib import Path

from atomic.errors import ModelError
from atomic.models.lora.adapter import Adapter, low_rank
from atomic.models.tensor_files import open_weights
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import NOT_FOR_TEXT, Stored, text_name
from atomic.plan.lora import LowRank
from atomic.store import files

# Settings that are applied, that only steer training, or whose effect is all in the tensors.
_KNOWN = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "fan_in_fan_out", "init_lora_weights", "lora_dropout", "eva_config"),
    *("velora_config", "runtime_config", "megatron_core", "qalora_group_size", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("bias", "lora_bias", "use_dora", "modules_to_save", "modules_to_tie"),
    *("ensure_weight_tying", "target_modules_to_tie"),
}
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|(embedding_)[AB])")
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
_EXPERT_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order that PEFT wraps them


def _find(folder: Path, *names: str) -> Path | None:
    try:
        present = {path.name.lower(): path for path in folder.iterdir()}
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}; check it") from None
    return next((present[name] for name in names if name in present), None)


def _settings(folder: Path) -> Config:
    if not (path := _find(folder, "adapter_config.json")):
        raise ModelError(
            f"{folder} has no adapter_config.json; name the folder that PEFT saved, or a GGUF file"
        )
    config = Config.read(path)
    config.refuse_unless(peft_type="LORA", task_type=("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS"))
    if (start := config.values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise config.error(
            f"init_lora_weights = {start!r:.40} may change the base's weights too; "
            "save a plain LoRA with PEFT's path_initial_model_for_weight_conversion"
        )
    for key, value in config.values.items():
        if value and key not in _KNOWN:
            raise config.error(f"the setting {key!r:.80} is not supported; use a LoRA without it")
    return config


def _setting(config: Config, patterns: str, key: str, module: str) -> tuple[Config, str]:
    """Returns where a module's rank or alpha is: under its first pattern, or the common key."""
    section = config.section(patterns)
    for pattern in section.values:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return section, pattern
        except (re.error, RecursionError, OverflowError):
            raise config.error(f"{pattern!r:.80} is not a regular expression; repair it") from None
    return config, key


def _parameter(config: Config, module: str) -> str:
    """Returns the name that PEFT knows a target by: a module's, or a parameter's of its own."""
    targets = [name for name in config.get("target_parameters", list, []) if isinstance(name, str)]

    def is_target(name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in targets)

    if not (wrapped := _EXPERTS.fullmatch(module)):
        return f"{module}.weight" if is_target(f"{module}.weight") else module
    stacks = list(filter(is_target, (f"{wrapped[1]}.{name}" for name in _EXPERT_STACKS)))
    if (depth := wrapped[2].count(".")) >= len(stacks):
        raise config.error(f"'target_parameters' does not account for {module!r:.200}; repair it")
    return stacks[-1 - depth]


def _term(
    config: Config, name: str, factors: list[Stored], is_table: bool, scale: float
) -> LowRank:
    where, key = _setting(config, "rank_pattern", "r", name)
    rank = where.count(key, 8 if where is config else None)
    where, key = _setting(config, "alpha_pattern", "lora_alpha", name)
    scale *= where.get(key, float, 8.0 if where is config else None)
    scale /= math.sqrt(rank) if config.get("use_rslora", bool, False) else rank
    if any(len(factor.shape) != 2 for factor in factors):
        raise config.error(
            f"{name!r:.200} is a convolution, which cannot be adapted; train without it"
        )
    a, b = (factor.read() for factor in factors)
    experts = len(a) // rank if ".experts." in name and name.endswith(_EXPERT_STACKS) else 1
    if not (a.size and b.size and len(a) == b.shape[1] == experts * rank):
        raise config.error(
            f"{name!r:.200} does not have rank {rank}; check that this file belongs to the weights"
        )
    if is_table:
        a, b = b.T, a.T
    a, b = a.reshape(experts, rank, -1), b.reshape(-1, rank, experts).transpose(2, 0, 1)
    return low_rank(config.path.parent, name, a, b, scale)


def _is_in_every_layer(config: Config) -> bool:
    targets = config.values.get("target_modules")
    plain = isinstance(targets, list) and not re.search(r"(?<![a-z])\d", str(targets))
    some = config.values.get("layers_to_transform") is not None
    return plain and not (some or config.values.get("exclude_modules"))


def _template(folder: Path) -> str | None:
    """The tokenizer that was saved with an adapter has the template that it was trained on."""
    if path := _find(folder, "chat_template.jinja"):
        return files.read_text(path, "utf-8") or None
    path = _find(folder, "tokenizer_config.json")
    template = Config.read(path).values.get("chat_template") if path else None
    return template if template and isinstance(template, str) else None


def read_peft(folder: Path, scale: float, may_unpickle: bool) -> Adapter:
    config = _settings(folder)
    if not (path := _find(folder, "adapter_model.safetensors", "adapter_model.bin")):
        raise ModelError(f"{folder} has no adapter_model.safetensors; put it beside its settings")
    if path.suffix.lower() == ".bin" and not may_unpickle:
        raise ModelError(
            f"{path} is pickled, which takes PyTorch to read; save it as safetensors, "
            "or merge it with `atomic convert BASE --lora ADAPTER`"
        )
    tensors = {name.removeprefix("base_model.model."): t for name, t in open_weights(path).items()}
    terms, whole, frozen = {}, dict[str, Stored](), dict[str, Stored]()
    for stored, tensor in tensors.items():
        if NOT_FOR_TEXT.match(stored):
            continue
        if not (found := _FACTOR.fullmatch(stored)):
            kept = frozen if stored.endswith(".base_layer.weight") else whole
            kept[text_name(stored.replace(".base_layer.", "."))] = tensor
            continue
        module, is_table = found[1], bool(found[2])
        pair = [f"{module}.lora_" + (f"embedding_{x}" if is_table else f"{x}.weight") for x in "AB"]
        if missing := [name for name in pair if name not in tensors]:
            raise ModelError(f"{path}: tensor {missing[0]!r:.200} is missing; save it again")
        if stored == pair[0]:
            name = _parameter(config, module)
            term = _term(config, name, [tensors[each] for each in pair], is_table, scale)
            terms[text_name(name.removesuffix(".weight"))] = term
    base = config.get("base_model_name_or_path", str, "")
    template, everywhere = _template(folder), _is_in_every_layer(config)
    return Adapter(folder, "", base, terms, whole, frozen, template, everywhere)

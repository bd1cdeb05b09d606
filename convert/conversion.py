"""From a checkpoint to a GGUF file that is known to load."""

import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atomic.convert import atomic as atomic_module
from atomic.convert import (
    gemma3,
    gpt2,
    granite,
    lfm2,
    llama,
    mamba,
    phi3,
    qwen,
    qwen35,
    random_weights,
    references,
    rwkv7,
    writer,
)
from atomic.convert.checkpoint import Checkpoint
from atomic.convert.divergence import Divergence
from atomic.convert.quantize import job
from atomic.convert.quantize.request import Request
from atomic.convert.recipe import Recipe
from atomic.convert.verify import Reference, compare
from atomic.errors import AtomicError, InputError, ModelError, Notice
from atomic.model import load
from atomic.store import files


class Family(NamedTuple):
    recipe_for: Callable[[Checkpoint], Recipe]
    reference_for: Callable[[Checkpoint], Reference] = references.in_transformers
    reference_packages: tuple[str, ...] = ("torch", "transformers")


# By config.json's `model_type`, which ATOMIC checkpoints do not have.
_FAMILIES = {
    "atomic": Family(atomic_module.recipe_for, atomic_module.reference_for, ("torch",)),
    "gemma3": Family(gemma3.recipe_for),
    "gemma3_text": Family(gemma3.recipe_for),
    "gpt2": Family(gpt2.recipe_for),
    **dict.fromkeys(["granite", "granitemoe", "granitemoehybrid"], Family(granite.recipe_for)),
    **dict.fromkeys(["lfm2", "lfm2_moe"], Family(lfm2.recipe_for)),
    **dict.fromkeys(["llama", "mistral", "mixtral"], Family(llama.recipe_for)),
    **dict.fromkeys(["mamba", "mamba2"], Family(mamba.recipe_for)),
    "phi3": Family(phi3.recipe_for),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], Family(qwen.recipe_for)),
    **dict.fromkeys(
        ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], Family(qwen35.recipe_for)
    ),
    "rwkv7": Family(rwkv7.recipe_for, references.in_rwkv, ("torch", "rwkv")),
}


def _family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if not config.values:
        config.values = (
            rwkv7.config_of(checkpoint.tensors) or checkpoint.settings("config.json").values
        )
    name = config.get("model_type", str, "atomic")
    if "ssm_cfg" in config.values and "model_type" not in config.values:
        raise config.error("this is Mamba in its makers' form; use the one for transformers (-hf)")
    if name not in _FAMILIES:
        raise config.error(
            f"model type {name!r} is not supported; use one of {', '.join(_FAMILIES)}"
        )
    if config.values.get("quantization_config"):
        raise config.error("this checkpoint is already quantized; convert the original one")
    return _FAMILIES[name]


def _try_out(path: Path, checkpoint: Checkpoint) -> None:
    try:
        model = load(path, pack=False)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), str(checkpoint.folder))) from None
    with model:
        logits = model.session().feed([0])
    if not np.isfinite(logits).all():
        raise ModelError(f"{checkpoint.folder}: the model's sums overflow; use another checkpoint")
    if "tokenizer.chat_template" in model.engine.plan.file.keys:
        try:
            model.chat_format.prompt([{"role": "user", "content": "Hello"}])
        except AtomicError as error:
            problem = str(error).replace(str(path), str(checkpoint.folder))
            warnings.warn(problem, Notice, stacklevel=2)


def _opened(source: str | Checkpoint, output: Path, verify: bool) -> tuple[Checkpoint, Family]:
    if isinstance(source, str):
        is_random = source.startswith(random_weights.PREFIX)
        source = (random_weights.RandomCheckpoint if is_random else Checkpoint)(source)
    if verify and isinstance(source, random_weights.RandomCheckpoint):
        raise InputError("random weights have no checkpoint to verify against; leave out --verify")
    family = _family_of(source)
    if missing := verify and [name for name in family.reference_packages if not find_spec(name)]:
        raise InputError(f"--verify needs more packages; run `pip install {' '.join(missing)}`")
    inputs = [*source.weight_files, *source.folder.glob("*.json")]
    if os.path.realpath(output) in map(os.path.realpath, inputs):  # `resolve` raises on a loop
        raise InputError(f"{output} is part of the checkpoint; choose another name with -o")
    return source, family


def _write(
    checkpoint: Checkpoint, family: Family, path: Path, type_name: str, progress: writer.Progress
) -> None:
    writer.write(family.recipe_for(checkpoint), path, type_name, progress)
    _try_out(path, checkpoint)


def convert(
    source: str | Checkpoint,
    output: Path,
    type_name: str,
    verify: bool = False,
    progress: writer.Progress = lambda *_: None,
) -> Divergence | None:
    """Returns the divergence from the PyTorch model, if asked to verify."""
    with files.replacing(output) as temporary:  # first, so that a bad path costs no download
        checkpoint, family = _opened(source, output, verify)
        _write(checkpoint, family, temporary, type_name, progress)
    return _verified(output, checkpoint, family) if verify else None


def convert_and_quantize(
    source: str, output: Path, request: Request, verify: bool, progress: writer.Progress
) -> tuple[Divergence | None, job.Report]:
    """By way of an F16 file beside the output."""
    with files.scratch_beside(output) as folder:
        checkpoint, family = _opened(source, output, verify)
        _write(checkpoint, family, floats := folder / "f16.gguf", "f16", progress)
        report = job.quantize(floats, output, request, progress)
    return _verified(output, checkpoint, family) if verify else None, report


def _verified(output: Path, checkpoint: Checkpoint, family: Family) -> Divergence:
    model = load(output, pack=False)
    try:
        return compare(model, family.reference_for(checkpoint))
    except Exception as error:  # transformers has checks of its own, and many kinds of error
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelError(
            f"wrote {output}, but PyTorch cannot run the checkpoint to verify it ({reason}); "
            "repair its config.json, or leave out --verify"
        ) from None

"""From a checkpoint to a GGUF file that is known to load."""

import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atomic.convert import fp8, merging, random_weights, writer
from atomic.convert.checkpoint import Checkpoint, base_of_adapter
from atomic.convert.divergence import Divergence
from atomic.convert.quantize import job
from atomic.convert.quantize.request import Request
from atomic.convert.verify import compare, in_transformers
from atomic.convert.vocabulary import TEMPLATE_KEY, HuggingFaceTokenizer, token_keys
from atomic.errors import AtomicError, InputError, ModelError, Notice
from atomic.model import load
from atomic.models import Family, WeightMap, all_families
from atomic.models.lora import Adapter, open_adapters
from atomic.store import files, gguf
from atomic.store.names import Adapters, locate_adapters
from atomic.text import checked_text


def family_for(checkpoint: Checkpoint) -> Family:
    config, families = checkpoint.config, all_families()
    if "model_type" not in config.values:
        inferred = (family.infer_config(checkpoint) for family in families if family.infer_config)
        found = [values for values in inferred if values]
        config.values = found[0] if found else checkpoint.read_json("config.json").values
    by_type = {name: family for family in families for name in family.model_types}
    if (name := config.get("model_type", str, "atomic")) not in by_type:  # ATOMIC's names none
        raise config.error(f"model type {name!r} is not supported; use one of {', '.join(by_type)}")
    quantized = config.section("quantization_config")
    method = quantized.get("quant_method", str, "") or "unknown"
    if quantized.values and method != fp8.METHOD and method.upper() != by_type[name].trained_type:
        raise config.error("this checkpoint is already quantized; convert the original one")
    config.refuse_unless(is_causal=True)
    return next((f for f in families if f.claims and f.claims(config)), by_type[name])


def _weight_map(checkpoint: Checkpoint, family: Family, adapters: list[Adapter]) -> WeightMap:
    """With the tokenizer's keys. An unsupported tokenizer is refused before weights are fetched."""
    tokenizer = None if family.tokenizer_keys else HuggingFaceTokenizer(checkpoint)
    assert family.map_weights, "a family that has model_types needs map_weights"
    weights = family.map_weights(checkpoint)
    weights.refuse_leftovers()
    if family.tokenizer_keys:
        list_tokens = partial(token_keys, size=weights.vocabulary)
        weights.keys |= family.tokenizer_keys(checkpoint, list_tokens)
    elif tokenizer:
        weights.keys |= tokenizer.keys(weights.vocabulary)
    for adapter in adapters:
        merging.merge_into_weights(weights, adapter, bool(family.write_plan))
        weights.keys |= {TEMPLATE_KEY: adapter.template} if adapter.template else {}
    for key, value in weights.keys.items():
        if key.startswith(TEMPLATE_KEY) and isinstance(value, str):
            checked_text(value, "the chat template")
    return weights


def _try_out(path: Path, checkpoint: Checkpoint) -> None:
    try:
        model = load(path, pack=False)
    except ModelError as error:
        problem = str(error).replace(str(path), str(checkpoint.folder))
        cure = "it does not load once converted; check config.json, or a new family's weight map"
        raise ModelError(problem.replace(gguf.DAMAGED, cure)) from None
    with model:
        if model.task != "generate":
            model.encoder.try_out()
            return
        logits = model.session().feed([0])
    if not np.isfinite(logits).all():
        raise ModelError(f"{checkpoint.folder}: the model's sums overflow; use another checkpoint")
    if TEMPLATE_KEY in model.engine.plan.file.keys:
        try:
            model.chat_format.prompt([{"role": "user", "content": "Hello"}])
        except AtomicError as error:
            problem = str(error).replace(str(path), str(checkpoint.folder))
            warnings.warn(problem, Notice, stacklevel=2)


class _Source(NamedTuple):
    checkpoint: Checkpoint
    family: Family
    adapters: list[Adapter]  # what is not merged into the checkpoint's own tensors


def _opened(source: str | Checkpoint, verify: bool, lora: Adapters) -> _Source:
    paths = locate_adapters(lora)
    if isinstance(source, str) and (base := base_of_adapter(source)):
        source, paths = base, [(files.as_path(source), 1.0), *paths]
    adapters = open_adapters(paths, may_unpickle=True)
    if isinstance(source, str):
        is_random = source.startswith(random_weights.PREFIX)
        source = (random_weights.RandomCheckpoint if is_random else Checkpoint)(source)
    if verify and source.is_random:
        raise InputError("random weights have no checkpoint to verify against; leave out --verify")
    family = family_for(source)
    if verify and family.is_draft_head:
        raise InputError("a draft head cannot run without its model; leave out --verify")
    if missing := verify and [name for name in family.reference_packages if not find_spec(name)]:
        raise InputError(f"--verify needs more packages; run `pip install {' '.join(missing)}`")
    adapters = merging.merge_into_checkpoint(source, adapters, bool(family.write_plan))
    if left := verify and [each.path for each in adapters if each.terms or each.whole]:
        raise InputError(
            f"{left[0]} does not name the checkpoint's own tensors, so PyTorch would run without "
            "it; leave out --verify"
        )
    return _Source(source, family, adapters)


def _write(
    source: _Source, output: Path, path: Path, type_name: str, progress: writer.Progress
) -> None:
    """Writes `path`, which is to become `output`."""
    checkpoint, weights = source.checkpoint, _weight_map(*source)
    parts = [part for each in source.adapters for part in each.files]
    if any(files.same_file(output, part) for part in (*checkpoint.files, *parts)):
        raise InputError(f"{output} is part of the checkpoint; choose another name with -o")
    writer.write(weights, path, type_name, progress)
    if not source.family.is_draft_head:
        _try_out(path, checkpoint)


def convert(
    source: str | Checkpoint,
    output: Path,
    type_name: str,
    verify: bool = False,
    progress: writer.Progress = lambda *_: None,
    lora: Adapters = None,
) -> Divergence | None:
    """Returns the divergence from the PyTorch model, if asked to verify."""
    with files.replacing(output) as temporary:  # first, so that a bad path costs no download
        opened = _opened(source, verify, lora)
        _write(opened, output, temporary, type_name, progress)
    return _verified(output, opened) if verify else None


def convert_and_quantize(
    source: str,
    output: Path,
    request: Request,
    verify: bool,
    progress: writer.Progress,
    lora: Adapters = None,
) -> tuple[Divergence | None, job.Report]:
    """By way of an F16 file beside the output."""
    with files.scratch_beside(output) as folder:
        opened = _opened(source, verify, lora)
        if opened.family.is_draft_head:
            raise InputError("a draft head can only be rounded plainly; use --type q8_0 or q4_0")
        _write(opened, output, floats := folder / "f16.gguf", "f16", progress)
        report = job.quantize(floats, output, request, progress)
    return _verified(output, opened) if verify else None, report


def _verified(output: Path, source: _Source) -> Divergence:
    model = load(output, pack=False)
    if model.task != "generate":
        raise InputError(f"wrote {output}, but an encoder has no logits; leave out --verify")
    try:
        return compare(model, (source.family.reference or in_transformers)(source.checkpoint))
    except Exception as error:  # transformers has checks of its own, and many kinds of error
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelError(
            f"wrote {output}, but PyTorch cannot run the checkpoint to verify it ({reason}); "
            "repair its config.json, or leave out --verify"
        ) from None

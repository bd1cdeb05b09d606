"""From a checkpoint to a GGUF file that is known to load."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atomic import _files
from atomic._divergence import Divergence
from atomic._errors import AtomicError, InputError, ModelError, Notice
from atomic._model import Model, load
from atomic.convert import _atomic, _llama, _verify, _writer
from atomic.convert._checkpoint import Checkpoint
from atomic.convert._recipe import Recipe


class Family(NamedTuple):
    recipe_for: Callable[[Checkpoint], Recipe]
    reference_for: Callable[[Checkpoint], _verify.Reference]
    reference_packages: tuple[str, ...]


# By config.json's `model_type`, which ATOMIC checkpoints do not have.
_FAMILIES = {
    "atomic": Family(_atomic.recipe_for, _atomic.reference_for, ("torch",)),
    "llama": Family(_llama.recipe_for, _llama.reference_for, ("torch", "transformers")),
}


def _family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    name = config.get("model_type", str, "atomic")
    if name not in _FAMILIES:
        raise config.error(f"model type {name!r} is not supported; use {' or '.join(_FAMILIES)}")
    if config.values.get("quantization_config"):
        raise config.error("this checkpoint is already quantized; convert the original one")
    return _FAMILIES[name]


def _try_out(path: Path, checkpoint: Checkpoint) -> Model:
    try:
        model = load(path, pack=False)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), str(checkpoint.folder))) from None
    if not np.isfinite(model.session().feed([0])).all():
        raise ModelError(f"{checkpoint.folder}: the model's sums overflow; use another checkpoint")
    if "tokenizer.chat_template" in model._engine.plan.file.keys:
        try:
            model._chat_format.prompt([{"role": "user", "content": "Hello"}])
        except AtomicError as error:
            problem = str(error).replace(str(path), str(checkpoint.folder))
            warnings.warn(problem, Notice, stacklevel=2)
    return model


def convert(
    source: str,
    output: Path,
    type_name: str,
    verify: bool = False,
    progress: _writer.Progress = lambda *_: None,
) -> Divergence | None:
    """Returns the divergence from the PyTorch model, if asked to verify."""
    with _files.replacing(output) as temporary:  # first, so that a bad path costs no download
        checkpoint = Checkpoint(source)
        family = _family_of(checkpoint)
        if missing := verify and [
            name for name in family.reference_packages if not find_spec(name)
        ]:
            raise InputError(f"--verify needs more packages; run `pip install {' '.join(missing)}`")
        recipe = family.recipe_for(checkpoint)
        inputs = [*checkpoint.weight_files, *checkpoint.folder.glob("*.json")]
        if output.resolve() in [path.resolve() for path in inputs]:
            raise InputError(f"{output} is part of the checkpoint; choose another name with -o")
        _writer.write(recipe, temporary, type_name, progress)
        model = _try_out(temporary, checkpoint)
    if not verify:
        return None
    try:
        return _verify.compare(model, family.reference_for(checkpoint))
    except Exception as error:  # transformers has checks of its own, and many kinds of error
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelError(
            f"wrote {output}, but PyTorch cannot run the checkpoint to verify it ({reason}); "
            "repair its config.json, or leave out --verify"
        ) from None

"""From the names of adapters to a plan that runs them."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from atomic.errors import ModelError
from atomic.models.lora import modules
from atomic.models.lora.adapter import Adapter, added, floats_of, is_decodable, read_gguf
from atomic.models.lora.fitting import Base, terms_for, warn_of_other_base
from atomic.models.lora.peft import read_peft
from atomic.plan import Plan
from atomic.plan.lora import LowRank, add_terms
from atomic.store.gguf import GGUF

RESCALED = "atomic.rescaled_channels"  # the key that calibration leaves

_MERGE = "merge it with `atomic convert BASE --lora ADAPTER`"
_ROWS_AT_ONCE = 4096
# The most of a row's length that rounding changes: to floats, and to the fewest bits.
_FLOAT_ERROR, _QUANTIZED_ERROR = 0.02, 0.6


def _open(path: Path, scale: float, may_unpickle: bool) -> Adapter:
    if path.name.lower().startswith(
        ("adapter_config.json", "adapter_model.safe", "adapter_model.bin")
    ):
        path = path.parent
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's can raise)
    if not is_folder and path.suffix.lower() == ".safetensors":
        raise ModelError(f"{path} is not a whole adapter; name the folder that PEFT saved")
    adapter = read_peft(path, scale, may_unpickle) if is_folder else read_gguf(path, scale)
    if not (adapter.terms or adapter.whole):
        raise adapter.error("this adapter changes nothing in a model of text; use another")
    return adapter


def open_adapters(found: Iterable[tuple[Path, float]], may_unpickle: bool = False) -> list[Adapter]:
    """Reads GGUF files and PEFT folders, each with its scale."""
    return [_open(path, scale, may_unpickle) for path, scale in found]


def _refuse_whole_tensors(adapter: Adapter) -> None:
    for name in adapter.whole:
        what = f"the whole tensor {name!r:.200} (PEFT's modules_to_save)"
        if "lora_magnitude_vector" in name:
            what = "DoRA's magnitudes (use_dora)"
        elif name.endswith(".bias"):
            what = f"the trained bias {name!r:.200}"
        raise adapter.error(f"it holds {what}, which cannot be added as a model runs; {_MERGE}")


def _refuse_changed_tables(adapter: Adapter, file: GGUF) -> None:
    """PEFT saves an adapted table too, and loads that in place of the base's."""
    for name, copy in adapter.frozen.items():
        names = [f"{each}.weight" for each in modules.tensors_of(name.removesuffix(".weight"))]
        if names not in (["token_embd.weight"], ["output.weight"]):
            raise adapter.error(f"it holds the whole tensor {name!r:.200}; {_MERGE}")
        tensor = file.tensors.get(names[0]) or file.tensor("token_embd.weight")
        if not is_decodable(tensor):
            raise adapter.error(
                f"its {name!r} cannot be checked against {tensor.type.name}; {_MERGE}"
            )
        most = _FLOAT_ERROR if tensor.type.block == 1 else _QUANTIZED_ERROR
        same, values = copy.shape == tensor.shape, copy.read()
        for start in range(0, len(values) * same, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            errors = np.linalg.norm(floats_of(tensor, rows) - values[rows], axis=1)
            same &= bool((errors <= most * np.linalg.norm(values[rows], axis=1) + 1e-5).all())
        if not same:
            raise adapter.error(
                f"its {name!r} is not that of {file.path}, so it is for another model or has new "
                f"tokens; use its own base, or {_MERGE}"
            )


def _with_experts_scales(file: GGUF, name: str, term: LowRank) -> LowRank:
    """Gemma 4 scales an expert's whole result. Any other `.scale` only decodes the base."""
    scales = file.tensors.get(name.removesuffix("weight") + "scale")
    if not (scales and file.architecture == "gemma4" and ".ffn_down_exps." in name):
        return term
    if file.tensors[name].type.name == "NVFP4":
        raise file.error(f"{name!r} has two scales in one, so no adapter fits it; {_MERGE}")
    return term._replace(b=term.b * floats_of(scales).reshape(-1, 1, 1))


def _is_rescaled(file: GGUF) -> bool:
    """Calibrated files with no mark show by their norms: those that were rescaled use all the bits
    of an F32, while the last one still has the few of a 16-bit checkpoint."""

    def short_share(name: str) -> float:
        return float(np.mean(file.tensors[name].stored()[::4] % 64 == 0))

    norms = [n for n, t in file.tensors.items() if "norm.weight" in n and t.type.name == "F32"]
    is_short = "output_norm.weight" in norms and short_share("output_norm.weight") > 0.9
    return RESCALED in file.keys or (is_short and any(short_share(n) < 0.1 for n in norms))


def apply(plan: Plan, paths: Iterable[tuple[Path, float]]) -> str | None:
    """Makes the plan run the sum of the adapters. Returns the chat template that they came with."""
    file, found = plan.file, dict[str, list[LowRank]]()
    if file.is_rotated or _is_rescaled(file):
        raise file.error(
            "its channels were rotated or rescaled as it was quantized, so no adapter fits it; "
            f"use a plainly quantized file, or {_MERGE} and quantize that"
        )
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    base = Base(str(file.path), file.architecture, file.keys, shapes)
    for adapter in (adapters := open_adapters(paths)):
        _refuse_whole_tensors(adapter)
        for name, term in terms_for(adapter, base).items():
            found.setdefault(name, []).append(_with_experts_scales(file, name, term))
        _refuse_changed_tables(adapter, file)
    sums = {name: added(terms) for name, terms in found.items()}
    if unread := [name for name in add_terms(plan, sums) if sums[name].b.any()]:
        which = " or ".join(str(adapter.path) for adapter in adapters)
        raise ModelError(f"{which}: {min(unread)!r} is not a matrix of any product; {_MERGE}")
    for adapter in adapters:
        warn_of_other_base(adapter, file.get("general.name", str, ""))
    return next((adapter.template for adapter in adapters[::-1] if adapter.template), None)

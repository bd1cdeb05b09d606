"""An adapter as it was read, and the reader of llama.cpp's and Ollama's."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atomic.errors import ModelError
from atomic.models.weights.weight_map import Floats, Stored
from atomic.plan.lora import LowRank
from atomic.store.gguf import GGUF, Tensor

_LAYER = re.compile(r"\.(\d{1,9})\.(.+)")


class Adapter(NamedTuple):
    path: Path
    architecture: str  # of a GGUF file; empty for PEFT's, whose names are those of transformers
    base: str  # the name of the model that it was trained on, if it says
    terms: dict[str, LowRank]  # by tensor; with all their scaling
    whole: dict[str, Stored]  # tensors that are not of low rank
    frozen: dict[str, Stored]  # copies of the base's tensors
    template: str | None = None
    in_every_layer: bool = False

    @property
    def files(self) -> list[Path]:
        if self.architecture:
            return [self.path]
        return [path for path in self.path.iterdir() if path.suffix.lower() != ".gguf"]

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: {problem}")

    def misfit(self, model: str, reason: str) -> ModelError:
        base = f"{self.base!r:.100}" if self.base else "its own base"
        return self.error(f"it is for another model than {model}: {reason}; use it with {base}")

    def check_depth(self, model: str, tensors: Iterable[str], own: Iterable[str] = ()) -> None:
        """Refuses a deeper model of the same widths. `own` are its terms by the tensors' names."""

        def by_layer(names: Iterable[str]) -> list[tuple[int, str]]:
            found = filter(None, map(_LAYER.search, names))
            return [(int(each[1]) + 1, each[2].removesuffix(".weight")) for each in found]

        ours = by_layer(own or self.terms)
        roles, depth = {role for _, role in ours}, max(ours, default=(0,))[0]
        expected = max((layer for layer, role in by_layer(tensors) if role in roles), default=0)
        if self.in_every_layer and depth < expected:
            raise self.misfit(model, f"it has {depth} layers where {expected} are expected")


def low_rank(where: Path, name: str, a: Floats, b: Floats, scale: float) -> LowRank:
    """Checks a pair of factors, [experts, rank, columns] and [experts, rows, rank]."""
    cure = "the adapter is damaged; download or save it again"
    if not (a.size and b.size and a.shape[1] == b.shape[2] and len(a) in (1, len(b))):
        raise ModelError(f"{where}: the factors of {name!r:.200} do not fit together: {cure}")
    with np.errstate(all="ignore"):
        b = b * np.float32(scale)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ModelError(
            f"{where}: {name!r:.200} holds NaN or infinity; use an adapter from before it diverged"
        )
    return LowRank(np.broadcast_to(a, (len(b), *a.shape[1:])), b)


def added(terms: Sequence[LowRank]) -> LowRank:
    """Returns the sum of terms of one shape."""
    return LowRank(np.concatenate([t.a for t in terms], 1), np.concatenate([t.b for t in terms], 2))


def floats_of(tensor: Tensor, rows: slice = slice(None)) -> Floats:
    """Decodes a tensor, as [rows, columns]."""
    stored = tensor.stored().reshape(-1, tensor.type.bytes_of(tensor.shape[-1]))[rows]
    if tensor.type.name in ("F32", "F16"):
        return stored.view(f"<f{tensor.type.block_bytes}").astype(np.float32)
    return tensor.type.decode(stored)


def is_decodable(tensor: Tensor) -> bool:
    """The `gguf` package lacks some of the types that the kernels have."""
    try:
        return bool(tensor.size and floats_of(tensor, slice(1)).size)
    except (ValueError, NotImplementedError):
        return False


def read_gguf(path: Path, scale: float) -> Adapter:
    file = GGUF(path)
    if file.get("general.type", str, "model") != "adapter":
        raise file.error("this is not an adapter; name a model as MODEL, and a LoRA with --lora")
    if (kind := file.get("adapter.type", str)) != "lora":
        raise file.error(f"adapters of type {kind!r:.80} are not supported; use a LoRA")
    if len(file.get("adapter.alora.invocation_tokens", np.ndarray, np.empty(0))):
        raise file.error("an activated LoRA (aLoRA) is not supported; use a plain LoRA")
    alpha, terms, whole = file.get("adapter.lora.alpha", float, 0.0), {}, {}

    def factor(name: str) -> Floats:
        if not is_decodable(tensor := file.tensor(name)):
            raise file.error(f"tensor {name!r} is empty or of a rare type; use an F16 adapter")
        return floats_of(tensor).reshape(-1, *(1, *tensor.shape)[-2:])

    for stored, tensor in file.tensors.items():
        name, _, part = stored.rpartition(".")
        if part not in ("lora_a", "lora_b"):
            whole[stored] = Stored(tensor.shape, factor(stored).copy)
        elif name not in terms:
            a, b = factor(f"{name}.lora_a"), factor(f"{name}.lora_b")
            if name == "token_embd.weight":  # its A is stored by token
                a, b = b.swapaxes(1, 2), a
            terms[name] = low_rank(path, name, a, b, scale * (alpha / b.shape[2] or 1))
    file.check_unchanged()
    base = file.get("general.base_model.0.name", str, "")
    return Adapter(path, file.architecture, base, terms, whole, {})

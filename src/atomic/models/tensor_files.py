"""Reads the tensors of one weights file, one at a time."""

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from atomic.errors import ModelError
from atomic.models.weights.weight_map import Bytes, Floats, Stored
from atomic.store import files

_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1"}
_WRAPPERS = ("model_state_dict", "state_dict", "model")  # where training scripts keep the weights


def _not_float(path: Path, name: str, kind: object) -> ModelError:
    return ModelError(f"{path}: tensor {name!r} is {kind}; convert the unquantized checkpoint")


def _read_bytes(path: Path, start: int, entry: dict[str, Any]) -> Bytes:
    first, end = entry["data_offsets"]
    with files.reading(path, ModelError) as file:
        file.seek(start + first)
        return np.frombuffer(file.read(end - first), np.uint8)


def _e4m3_values() -> Floats:
    """By code: a sign, four bits of exponent and three of mantissa, with no infinities."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    values = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _read_safetensor(path: Path, start: int, name: str, entry: dict[str, Any]) -> Floats:
    if entry["dtype"] not in _FLOAT_TYPES:
        raise _not_float(path, name, entry["dtype"])
    values = _read_bytes(path, start, entry).view(_FLOAT_TYPES[entry["dtype"]])
    if entry["dtype"] == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    elif entry["dtype"] == "F8_E4M3":
        values = _e4m3_values()[values]
    with np.errstate(over="ignore"):  # infinities are reported by name later
        return values.astype(np.float32, copy=False).reshape(entry["shape"])


def _read_rows(
    path: Path, start: int, name: str, entry: dict[str, Any], first: int, stop: int
) -> Floats:
    (rows, *rest), (begin, end) = entry["shape"], entry["data_offsets"]
    offsets = [begin + (end - begin) // rows * row for row in (first, stop)]
    part = entry | {"shape": [stop - first, *rest], "data_offsets": offsets}
    return _read_safetensor(path, start, name, part)


def _safetensors(path: Path) -> dict[str, Stored]:
    # The library checks the file, but cannot give BF16 to NumPy, so the bytes are read here.
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged ({error}); download it again") from None
    with files.reading(path, ModelError) as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Stored(
            tuple(entry["shape"]),
            partial(_read_safetensor, path, start, name, entry),
            partial(_read_bytes, path, start, entry) if entry["dtype"] == "U8" else None,
            partial(_read_rows, path, start, name, entry),
        )
        for name, entry in header.items()
    }


def _numpy_scalars() -> list[Any]:
    """What it takes to unpickle a NumPy number, such as a loss saved beside the weights."""
    rebuild = np.float64().__reduce__()[0]
    names = [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [*names, np.dtype, *{type(np.dtype(code)) for code in "efdilq?"}]


def _pickled(path: Path) -> dict[str, Stored]:
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"{path} is a pickled file, which takes PyTorch to read; run `pip install torch`"
        ) from None
    try:
        with torch.serialization.safe_globals(_numpy_scalars()):
            held = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # unpickling fails in many ways, with advice to turn its safety off
        raise ModelError(
            f"{path} is damaged, or holds more than tensors and plain values, which is unsafe to "
            "load; save the model's state_dict() alone, or as safetensors"
        ) from None
    if isinstance(held, dict):
        held = next((held[key] for key in _WRAPPERS if isinstance(held.get(key), dict)), held)
    if not isinstance(held, dict) or not any(map(torch.is_tensor, held.values())):
        raise ModelError(
            f"{path} holds no state_dict; save one alone, or under the key 'state_dict'"
        )

    def read(name: str) -> Floats:
        if held[name].is_meta or held[name].layout != torch.strided:
            raise ModelError(
                f"{path}: tensor {name!r} is sparse or has no data; save dense weights"
            )
        if not held[name].is_floating_point() or held[name].element_size() < 2:
            raise _not_float(path, name, held[name].dtype)
        values: Floats = held[name].detach().float().numpy()
        return values

    return {
        # DistributedDataParallel and torch.compile each add a prefix.
        str(name).removeprefix("module.").replace("_orig_mod.", ""): Stored(
            tuple(tensor.shape), partial(read, name)
        )
        for name, tensor in held.items()
        if isinstance(tensor, torch.Tensor)
    }


def open_weights(path: Path) -> dict[str, Stored]:
    with files.reading(path, ModelError) as file:
        if problem := files.impostor(file.read(256)):
            raise ModelError(f"{path} {problem}")
    return _safetensors(path) if path.suffix.lower() == ".safetensors" else _pickled(path)

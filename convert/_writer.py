"""Writes a recipe as a GGUF file, one tensor at a time."""

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from atomic._errors import ModelError
from atomic.convert._recipe import Entry, Key, Recipe
from atomic.models._arena import round_up

Progress = Callable[[str, int, int], None]  # tensor, weights written so far, weights in all

_F16_MAX = 65504


def _add_key(writer: gguf.GGUFWriter, key: str, value: Key) -> None:
    if isinstance(value, bool):
        writer.add_bool(key, value)
    elif isinstance(value, int):
        writer.add_uint32(key, value)
    elif isinstance(value, float):
        writer.add_float32(key, value)
    elif isinstance(value, str):
        writer.add_string(
            key, value.encode(errors="replace").decode()
        )  # a folder's name may be odd
    else:
        writer.add_array(key, value)


def _layout(recipe: Recipe, entry: Entry, wanted: Type) -> tuple[Type, tuple[int, ...]]:
    """A tensor's type and shape in the file. The exceptions to `wanted` are llama.cpp's."""
    if len(entry.shape) == 1 or entry.least == "F32":
        return Type.F32, entry.shape
    *rows, cols = entry.shape
    if recipe.padded_columns:
        cols = round_up(cols)
    if (block := gguf.GGML_QUANT_SIZES[wanted][0]) > 1 and (cols % block or entry.least):
        return Type.F16, (*rows, cols)
    if wanted in (Type.Q4_0, Type.Q4_1):  # the output matrix suffers most from four bits
        untied = any(other.name == "output.weight" for other in recipe.entries)
        if entry.name == ("output.weight" if untied else "token_embd.weight"):
            return Type.Q8_0, (*rows, cols)
    return wanted, (*rows, cols)


def _encode(recipe: Recipe, entry: Entry, kind: Type, shape: tuple[int, ...]) -> bytes:
    values = np.ascontiguousarray(entry.read()).reshape(entry.shape)
    where = f"{recipe.checkpoint.folder}: tensor {entry.source!r}"
    if not np.isfinite(values).all():
        raise ModelError(f"{where} holds NaN or infinity; use a checkpoint from before it diverged")
    if kind not in (Type.F32, Type.BF16) and max(values.max(), -values.min()) > _F16_MAX:
        raise ModelError(f"{where} is too large for {kind.name}; use --type bf16 or f32")
    if values.shape != shape:
        values = np.pad(values, ((0, 0), (0, shape[1] - values.shape[1])))
    with np.errstate(all="ignore"):  # a block of denormals has no inverse scale, and becomes zeros
        return gguf.quantize(values, kind).tobytes()


def write(recipe: Recipe, path: Path, type_name: str, progress: Progress) -> None:
    wanted = Type[type_name.upper()]
    layouts = [_layout(recipe, entry, wanted) for entry in recipe.entries]
    writer = gguf.GGUFWriter(path, recipe.architecture)
    mix = "ALL_F32" if wanted == Type.F32 else f"MOSTLY_{wanted.name}"
    general: dict[str, Key] = {
        "general.name": recipe.checkpoint.name,
        "general.file_type": gguf.LlamaFileType[mix].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    for key, value in (general | recipe.keys).items():
        _add_key(writer, key, value)
    for entry, (kind, shape) in zip(recipe.entries, layouts, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(entry.name, shape, np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The package writes tensors through NumPy, which does not say why a write failed.
    done, total = 0, sum(math.prod(entry.shape) for entry in recipe.entries)
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for entry, (kind, shape) in zip(recipe.entries, layouts, strict=True):
            file.write(_encode(recipe, entry, kind, shape))
            writer.write_padding(file, file.tell())
            done += math.prod(entry.shape)
            progress(entry.name, done, total)

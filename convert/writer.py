"""Writes a weight map as a GGUF file, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from atomic._kernels.native import BLOCK
from atomic.convert.quantize.formats import FORMATS, Units, overflows
from atomic.errors import ModelError
from atomic.models import Entry, Floats, Key, Table, WeightMap
from atomic.plan import round_up

Progress = Callable[[str, int, int], None]  # tensor, weights written so far, weights in all
_WEIGHTS_AT_ONCE = 1 << 24


def _add_key(writer: gguf.GGUFWriter, key: str, value: Key) -> None:
    if isinstance(value, bool):
        writer.add_bool(key, value)
    elif isinstance(value, int):
        writer.add_uint32(key, value)
    elif isinstance(value, float):
        writer.add_float32(key, value)
    elif isinstance(value, str):
        writer.add_string(key, value.encode(errors="replace").decode())  # a folder's odd name
    else:
        writer.add_array(key, value)


def _layout(weights: WeightMap, entry: Entry, wanted: Type) -> tuple[Type, tuple[int, ...]]:
    """A tensor's type and shape in the file. The exceptions to `wanted` are llama.cpp's."""
    if len(entry.shape) == 1 or entry.least == "F32":
        return Type.F32, entry.shape
    if entry.mxfp4 and wanted != Type.F32:
        return Type.MXFP4, entry.shape
    *rows, cols = entry.shape
    if weights.padded_columns:
        cols = round_up(cols)
    if gguf.GGML_QUANT_SIZES[wanted][0] > 1 and (cols % BLOCK or entry.least):
        return Type.F16, (*rows, cols)
    if wanted in (Type.Q4_0, Type.Q4_1, Type.TQ2_0):  # the output matrix suffers most from few bits
        untied = any(other.name == "output.weight" for other in weights.entries)
        if entry.name == ("output.weight" if untied else "token_embd.weight"):
            return Type.Q8_0, (*rows, cols)
    return Type.Q4_0 if cols % gguf.GGML_QUANT_SIZES[wanted][0] else wanted, (*rows, cols)


def _ternary_as_q4_0(values: Floats) -> bytes:
    blocks = values.reshape(-1, BLOCK)
    scales = np.abs(blocks).max(1, keepdims=True).astype(np.float16)
    codes = (8 + np.sign(blocks)).astype(np.uint8)
    return FORMATS["Q4_0"].encode(Units(codes, scales, np.empty(0, np.int16))).tobytes()


def _pieces(entry: Entry) -> Iterator[Entry]:
    if not isinstance(entry.read, Table):
        yield entry
        return
    rows, cols = entry.shape
    step = max(1, _WEIGHTS_AT_ONCE // cols)
    for first in range(0, rows, step):
        stop = min(rows, first + step)
        yield entry._replace(
            shape=(stop - first, cols), read=partial(entry.read.read_rows, first, stop)
        )


def _encode(
    weights: WeightMap, entry: Entry, kind: Type, shape: tuple[int, ...], wanted: Type
) -> bytes:
    if entry.mxfp4 and kind == Type.MXFP4:
        return entry.mxfp4().tobytes()
    values = np.ascontiguousarray(entry.read()).reshape(entry.shape)
    where = f"{weights.checkpoint.folder}: tensor {entry.source!r}"
    if not np.isfinite(values).all():
        raise ModelError(f"{where} holds NaN or infinity; use a checkpoint from before it diverged")
    if overflows(values, kind.name):
        raise ModelError(f"{where} is too large for {kind.name}; use --type bf16 or f32")
    if values.shape[-1] != shape[-1]:
        values = np.pad(values, ((0, 0), (0, shape[1] - values.shape[1])))
    if (wanted, kind) == (Type.TQ2_0, Type.Q4_0):
        return _ternary_as_q4_0(values)
    with np.errstate(all="ignore"):  # a block of denormals has no inverse scale, and becomes zeros
        return gguf.quantize(values, kind).tobytes()


def general_keys(mix: str) -> dict[str, int]:
    file_type = "ALL_F32" if mix.upper() == "F32" else f"MOSTLY_{mix.upper()}"
    return {
        "general.file_type": gguf.LlamaFileType[file_type].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def write(weights: WeightMap, path: Path, type_name: str, progress: Progress) -> None:
    """By plain rounding. TQ2_0 is for weights that are ternary already."""
    wanted = Type[type_name.upper()]
    layouts = [_layout(weights, entry, wanted) for entry in weights.entries]
    writer = gguf.GGUFWriter(path, weights.architecture)
    narrow = wanted == Type.TQ2_0 and all(kind != wanted for kind, _ in layouts)
    mix = "Q4_0" if narrow else wanted.name
    general: dict[str, Key] = {"general.name": weights.checkpoint.name, **general_keys(mix)}
    for key, value in (general | weights.keys).items():
        _add_key(writer, key, value)
    for entry, (kind, shape) in zip(weights.entries, layouts, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(entry.name, shape, np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The package writes tensors through NumPy, which does not say why a write failed.
    done, total = 0, sum(math.prod(entry.shape) for entry in weights.entries)
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for entry, (kind, shape) in zip(weights.entries, layouts, strict=True):
            file.writelines(_encode(weights, each, kind, shape, wanted) for each in _pieces(entry))
            writer.write_padding(file, file.tell())
            done += math.prod(entry.shape)
            progress(entry.name, done, total)

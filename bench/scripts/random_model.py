"""Writes a quantized model of a `random:` shape in seconds, for `atomic bench` and llama-bench.

Run as `python -m bench.scripts.random_model`. Each matrix repeats a few random rows. Routers are
random throughout, biases are zero and embeddings are large, so tokens spread over the experts.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from atomic.convert import conversion, random_weights, writer
from atomic.convert.quantize import files, mixes, rounding
from atomic.convert.quantize.formats import BY_NAME, Bytes
from atomic.models import Entry
from atomic.store.files import replacing, scratch_beside
from atomic.store.gguf import GGUF, TensorType

_ROWS = 257  # a prime, so that the experts differ
_EMBEDDING_SIZE = 8


def _cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Keeps the first layers, and as much of the vocabulary as keeps its share of the work."""
    every = config.get("num_hidden_layers") or len(config["hybrid_override_pattern"])
    by_layer = config.keys() & {"layer_types", "hybrid_override_pattern"}
    vocabulary = 256 * math.ceil(config["vocab_size"] * min(1, layers / every) / 256)
    cut = {"num_hidden_layers": min(layers, every), "vocab_size": vocabulary}
    return config | cut | {key: config[key][:layers] for key in by_layer}


@cache
def _random_rows(kind: TensorType, cols: int, size: float) -> Bytes:
    rows = np.random.default_rng(0).standard_normal((_ROWS, cols), np.float32) * size
    with ThreadPoolExecutor(1) as pool:
        return rounding.encode(rows, kind, pool)


def _add(out: files.Writer, entry: Entry) -> None:
    kind = out.slots[entry.name].type
    if entry.mxfp4:
        out.add(entry.name, entry.mxfp4())
    elif len(entry.shape) == 1 or entry.least:
        values = entry.read() * (not entry.name.endswith(".bias"))
        out.add(entry.name, values.astype(f"<f{kind.block_bytes}").view(np.uint8))
    else:
        *others, cols = entry.shape
        size = _EMBEDDING_SIZE if entry.name == "token_embd.weight" else cols**-0.5
        for left in range(math.prod(others), 0, -_ROWS):
            out.add(entry.name, _random_rows(kind, cols, size)[:left])


def write(config: dict[str, Any], mix: str, path: Path) -> None:
    checkpoint = random_weights.RandomCheckpoint(path.stem, config)
    family = conversion.family_for(checkpoint)
    assert family.map_weights
    weights = family.map_weights(checkpoint)
    entries, weights.entries = weights.entries, []
    weights.keys["tokenizer.ggml.model"] = "none"
    columns = {e.name: e.shape[-1] for e in entries if len(e.shape) > 1 and not e.least}
    types = mixes.types_for(mixes.MIXES[mix], columns, sharing=1)
    types |= {entry.name: "MXFP4" for entry in entries if entry.mxfp4}
    slots = {
        e.name: files.Slot(BY_NAME[types.get(e.name, e.least or "F32")], e.shape) for e in entries
    }
    with scratch_beside(path) as folder, replacing(path) as temporary:
        writer.write(weights, keys := folder / "keys.gguf", "f32", lambda *_: None)
        with files.rewriting(GGUF(keys), temporary, slots, writer.general_keys(mix)) as out:
            for entry in entries:
                _add(out, entry)


def main() -> None:
    parser, shapes = argparse.ArgumentParser(description=__doc__), random_weights.shapes()
    parser.add_argument("shape", choices=shapes)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--type", choices=mixes.MIXES, default="q4_k_m")
    parser.add_argument("--layers", type=int, help="cut the model to so many")
    arguments = parser.parse_args()
    config = shapes[arguments.shape]
    if arguments.layers is not None:
        if arguments.layers < 1 or "vocab_size" not in config:
            parser.error("it cannot be cut to so many layers; leave out --layers")
        config = _cut(config, arguments.layers)
    write(config, arguments.type, arguments.output)


if __name__ == "__main__":
    main()

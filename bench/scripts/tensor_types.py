"""Memory and speed of each tensor type, beside llama-bench.

The files have a model's shape and random blocks. Those that the folder holds are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from atomic.convert.quantize import files
from atomic.convert.quantize.formats import BY_NAME, Bytes
from atomic.store.files import replacing
from atomic.store.gguf import GGUF, TensorType

_TYPES = "MXFP4,NVFP4,TQ1_0,Q1_0,Q2_0,IQ3_S,IQ3_XXS,IQ2_S,IQ2_XS,IQ2_XXS,IQ1_M,IQ1_S"
# The bytes of a block that make its scales small and finite; elsewhere, the first F16's top one.
_SCALES = {
    "MXFP4": {0: 120},
    "NVFP4": dict.fromkeys(range(4), 2),
    "TQ1_0": {53: 0x24},
    "IQ1_M": {53: 0x80, 55: 0x10},
}


def _random_blocks(kind: TensorType, count: int) -> Bytes:
    blocks = np.random.default_rng(0).integers(256, size=(4099, kind.block_bytes), dtype=np.uint8)
    for at, value in _SCALES.get(kind.name, {1: 0x0C}).items():
        blocks[:, at] = value
    return np.resize(blocks, (count, kind.block_bytes))


def _write(source: GGUF, kind: TensorType, path: Path) -> None:
    matrices = [
        name
        for name, tensor in source.tensors.items()
        if tensor.type.name != "F32" and tensor.shape[-1] % kind.block == 0
    ]
    slots = files.slots_of(source, dict.fromkeys(matrices, kind))
    with replacing(path) as temporary, files.rewriting(source, temporary, slots, {}) as writer:
        for name in matrices:
            writer.add(name, _random_blocks(kind, int(np.prod(slots[name].shape)) // kind.block))


def _row(path: Path, flags: list[str]) -> str:
    command = [sys.executable, "-m", "atomic.cli", "bench", str(path), "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    results: list[dict[str, Any]] = json.loads(done.stdout)
    size, peak = path.stat().st_size, max(result["peak_rss_bytes"] for result in results)
    row = f"{size / 1e6:8.0f}{peak / 1e6:9.0f}{peak / size:7.2f}"
    for result in results:
        row += f"{result['tok_s']:10.1f}"
        for peer in result["peers"]:
            theirs = peer.get("tok_s", float("nan"))
            row += f"{theirs:8.1f}{result['tok_s'] / theirs:6.1f}x"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to atomic bench.")
    parser.add_argument("model", type=Path, help="an F16 or quantized GGUF file, for its shape")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--types", default=_TYPES, help=f"of {_TYPES}")
    arguments, flags = parser.parse_known_args()
    names = arguments.types.upper().split(",")
    if unknown := set(names) - set(_TYPES.split(",")):
        parser.error(f"--types takes {_TYPES}, not {unknown.pop()}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("type     file MB  peak MB  ratio   then for each test: tok/s, a peer's, and their ratio")
    for name in names:
        if not (path := arguments.folder / f"{arguments.model.stem}-{name}.gguf").exists():
            _write(GGUF(arguments.model), BY_NAME[name], path)
        print(f"{name:8}{_row(path, flags)}", flush=True)


if __name__ == "__main__":
    main()

"""Checkpoints with random weights, in the shapes of published models, for benchmarks."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from atomic.convert.checkpoint import Checkpoint
from atomic.errors import ModelError
from atomic.models import Bytes, Config, Floats, Stored, all_families

PREFIX = "random:"


def shapes() -> dict[str, dict[str, Any]]:
    return {name: config for family in all_families() for name, config in family.shapes.items()}


class RandomCheckpoint(Checkpoint):
    """Makes up whatever tensor a weight map asks for. It has no tokenizer worth the name."""

    is_random = True

    def __init__(self, name: str, config: dict[str, Any] | None = None) -> None:
        known = config or shapes().get(name.removeprefix(PREFIX).lower())
        if not known:
            raise ModelError(f"{name} is not a known shape; use one of {', '.join(shapes())}")
        self.name, self.folder = name, Path(name)
        self.config = Config(known, self.folder)
        self.tensors, self.weight_files = {}, []

    def _listing(self) -> list[Path]:
        return []

    def stand_in(self, name: str, shape: tuple[int, ...]) -> Stored:
        def read(first: int = 0, stop: int | None = None) -> Floats:
            size = shape if stop is None else (stop - first, *shape[1:])
            rng = np.random.default_rng(zlib.crc32(name.encode()) + first)
            values = rng.random(size, np.float32)
            if sum(side > 1 for side in shape) > 1:
                values -= 0.5
                values *= (12 / shape[-1]) ** 0.5
            return values + 0.5 if len(shape) == 1 and name.endswith("weight") else values

        def read_bytes() -> Bytes:
            """MXFP4's codes, or scales that make its weights as large as the others."""
            if name.endswith("scales"):
                return np.full(shape, 123 - round(math.log2(shape[-1]) / 2), np.uint8)
            return np.random.default_rng(zlib.crc32(name.encode())).integers(
                256, None, shape, np.uint8
            )

        return Stored(shape, read, read_bytes, read)

"""What a quantized file is to be."""

from pathlib import Path
from typing import Literal, NamedTuple

LEAST_CHUNKS, DEFAULT_CHUNKS = 8, 32


class Request(NamedTuple):
    """One of `mix`, `bits` and `size` is set. The last two calibrate even without a text."""

    mix: str | None = None
    bits: float | None = None  # of tensors, for each weight
    size: int | None = None  # of the file
    text: Path | Literal["self"] | None = None
    chunks: int = DEFAULT_CHUNKS
    rotate: bool = False
    threads: int | None = None
    encoding: str | None = None  # of the text

"""What a model's header says about it, for the routes that list models."""

import hashlib
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from atomic.errors import AtomicError
from atomic.models import task_of
from atomic.serve.body import Json
from atomic.store.gguf import GGUF


class Details(NamedTuple):
    size: int = 0  # in bytes, with all its parts
    modified: float = 0  # Unix time
    digest: str = "0" * 64  # of the file's place, size and time; hashing its content takes seconds
    architecture: str = ""
    parameters: int = 0
    quantization: str = ""  # the type that holds the most weights
    context: int = 0  # as trained
    embeds: bool = False  # or reranks
    template: str = ""
    keys: Json = {}  # noqa: RUF012 (those of the header that are not lists)


def _is_json_scalar(value: object) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def details_of(path: Path) -> Details:
    """Returns empty fields for a file that cannot be read; a request for it says why."""
    with suppress(AtomicError, OSError):
        file, status = GGUF(path), path.stat()
        weights = Counter[str]()
        for tensor in file.tensors.values():
            weights[tensor.type.name] += math.prod(tensor.shape)
        return Details(
            sum(len(part.data) for part in (file, *file.parts)),
            status.st_mtime,
            hashlib.sha256(ascii((path, status.st_size, status.st_mtime_ns)).encode()).hexdigest(),
            file.architecture,
            weights.total(),
            max(weights, key=weights.__getitem__, default=""),
            file.count(f"{file.architecture}.context_length", 0, least=0),
            task_of(file) != "generate",
            file.get("tokenizer.chat_template", str, ""),
            {key: value for key, value in file.keys.items() if _is_json_scalar(value)},
        )
    return Details()

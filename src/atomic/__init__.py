"""Atomic: a fast, exact CPU inference engine for small language models.

The names in `__all__` are the public interface; everything else may change.
"""

import importlib as _importlib
import typing as _typing

from atomic.errors import AtomicError, ContextError, InputError, ModelError, StorageError
from atomic.platform.locks import importing as _importing

if _typing.TYPE_CHECKING:
    from atomic.generation import Logprob, Reply, ToolCall, Usage
    from atomic.model import Model, load
    from atomic.session import Session
    from atomic.text import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "AtomicError",
    "ContextError",
    "InputError",
    "Logprob",
    "Model",
    "ModelError",
    "Reply",
    "Session",
    "StorageError",
    "Tokenizer",
    "ToolCall",
    "Usage",
    "load",
]

# Imported on first use, so that the command line can answer --help, and set up NumPy, before that.
_HOMES = {
    "load": "model",
    "Model": "model",
    "Session": "session",
    "Logprob": "generation.events",
    "Reply": "generation.reply",
    "ToolCall": "generation.reply",
    "Usage": "generation.events",
    "Tokenizer": "text.tokenizer",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'atomic' has no attribute {name!r}")
    with _importing:
        return getattr(_importlib.import_module(f"atomic.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

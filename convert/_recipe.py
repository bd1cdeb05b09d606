"""What a GGUF file is to hold, and where in the checkpoint each tensor comes from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from atomic._errors import ModelError
from atomic.convert._checkpoint import Checkpoint
from atomic.convert._weights import Floats

Key = str | bool | int | float | list[str] | list[int]
Transform = Callable[[Floats], Floats]


class Entry(NamedTuple):
    name: str
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]
    read: Callable[[], Floats]


class Recipe:
    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture
        self.keys: dict[str, Key] = {}
        self.entries: list[Entry] = []
        self.padded_columns = False  # zero-pad every matrix to whole blocks
        self._taken: set[str] = set()

    def _error(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.checkpoint.folder}: {problem}; check that config.json belongs to these weights"
        )

    def model_keys(self, keys: dict[str, Key]) -> None:
        self.keys |= {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def tensor(
        self, name: str, source: str, shape: tuple[int, ...], transform: Transform | None = None
    ) -> None:
        """Leading axes of size 1 are accepted, and dropped."""
        stored = self.checkpoint.tensors.get(source)
        if stored is None:
            raise self._error(f"tensor {source!r} is missing")
        if stored.shape != (1,) * (len(stored.shape) - len(shape)) + shape:
            raise self._error(
                f"tensor {source!r} has shape {list(stored.shape)} where {list(shape)} is expected"
            )

        def read() -> Floats:
            values = stored.read().reshape(shape)
            return transform(values) if transform else values

        self._taken.add(source)
        self.entries.append(Entry(name, source, shape, read))

    def linear(
        self,
        name: str,
        source: str,
        shape: tuple[int, int],
        needs_bias: bool = False,
        transform: Transform | None = None,
    ) -> None:
        """A weight, and its bias if there is one."""
        self.tensor(f"{name}.weight", f"{source}.weight", shape, transform)
        if needs_bias or f"{source}.bias" in self.checkpoint.tensors:
            self.tensor(f"{name}.bias", f"{source}.bias", shape[:1], transform)

    def embeddings(self, table: str, shape: tuple[int, int], tied: bool) -> None:
        """A tied checkpoint may hold its table under either name, or under both."""
        tensors, head = self.checkpoint.tensors, "lm_head.weight"
        if tied and table not in tensors and head in tensors:
            table = head
        self.tensor("token_embd.weight", table, shape)
        if tied and (
            head not in tensors or np.array_equal(tensors[head].read(), tensors[table].read())
        ):
            self._taken.add(head)
        else:
            self.tensor("output.weight", head, shape)

    def refuse_leftovers(self, ignoring: tuple[str, ...] = ()) -> None:
        for source in self.checkpoint.tensors:
            if source not in self._taken and not source.endswith(ignoring):
                raise self._error(f"tensor {source!r} has no place in this model")

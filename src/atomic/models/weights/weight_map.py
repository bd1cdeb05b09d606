"""What a GGUF file is to hold, and where in the checkpoint each tensor comes from."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from atomic.errors import ModelError
from atomic.models.weights.config import Config

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Key = str | bool | int | float | list[str] | list[bool] | list[int] | list[float]
Transform = Callable[[Floats], Floats]
Read = Callable[[], Floats]
ReadRows = Callable[[int, int], Floats]  # from one row up to another

# Multimodal checkpoints nest the language model beside parts that text does not need.
_NESTED = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
NOT_FOR_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder"
    r"|multi_modal_projector|mtp)\."
)


def text_name(name: str) -> str:
    """Returns a name in a multimodal model as its text model alone would have it."""
    return _NESTED.sub("", name)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Read
    read_bytes: Callable[[], Bytes] | None = None  # if it is U8, which `read` refuses
    read_rows: ReadRows | None = None


class Checkpoint(Protocol):
    """A model as it was published. The converter finds and reads its files."""

    name: str
    folder: Path
    config: Config
    is_random: bool

    @property
    def weight_files(self) -> list[Path]: ...

    @property
    def tensors(self) -> dict[str, Stored]: ...

    def find(self, *names: str) -> Path | None: ...

    def part(self, folder: str) -> "Checkpoint": ...

    def read_json(self, name: str, required: bool = True) -> Config: ...

    def stand_in(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        """Makes up a tensor that is not stored, if the checkpoint is random."""


class Table:
    """The `read` of a matrix that is too large to be held whole."""

    def __init__(self, rows: int, read_rows: ReadRows) -> None:
        self.rows, self.read_rows = rows, read_rows

    def __call__(self) -> Floats:
        return self.read_rows(0, self.rows)


class Entry(NamedTuple):
    name: str
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]
    read: Read
    least: str = ""  # "F32" or "F16": what a matrix that is not to be quantized is kept in
    mxfp4: Callable[[], Bytes] | None = None  # its blocks, if it was published so


class WeightMap:
    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture
        self.keys: dict[str, Key] = {}
        self.entries: list[Entry] = []
        self.padded_columns = False  # zero-pad every matrix to whole blocks
        self.ignored: tuple[str, ...] = ()  # how the names of needless tensors end
        self.vocabulary = 0
        self._taken: set[str] = set()

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        stored = self.checkpoint.tensors.items()
        return {text_name(name): t for name, t in stored if not NOT_FOR_TEXT.match(name)}

    def _error(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.checkpoint.folder}: {problem}; check that config.json belongs to these weights"
        )

    def model_keys(self, keys: dict[str, Key]) -> None:
        self.keys |= {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def rename(self, architecture: str) -> None:
        self.keys = {
            key.replace(self.architecture, architecture, 1): v for key, v in self.keys.items()
        }
        self.architecture = architecture

    def _stored(self, source: str, shape: tuple[int, ...]) -> Stored:
        stored = self.tensors.get(source) or self.checkpoint.stand_in(source, shape)
        if stored is None:
            raise self._error(f"tensor {source!r} is missing")
        if [side for side in stored.shape if side != 1] != [side for side in shape if side != 1]:
            raise self._error(
                f"tensor {source!r} has shape {list(stored.shape)} where {list(shape)} is expected"
            )
        self._taken.add(source)
        return stored

    def take(self, source: str, *shape: int) -> Read:
        """A tensor of the checkpoint. Axes of size 1 do not count."""
        stored = self._stored(source, shape)
        return lambda: stored.read().reshape(shape)

    def take_bytes(self, source: str, *shape: int) -> Callable[[], Bytes]:
        if not (read := self._stored(source, shape).read_bytes):
            raise self._error(f"tensor {source!r} does not hold bytes")
        return lambda: read().reshape(shape)

    def tensor(
        self,
        name: str,
        source: str,
        shape: tuple[int, ...],
        transform: Transform | None = None,
        least: str = "",
    ) -> None:
        read = self.take(source, *shape)
        changed = (lambda: transform(read())) if transform else read
        self.entries.append(Entry(name, source, shape, changed, least))

    def table(self, name: str, source: str, shape: tuple[int, int]) -> None:
        """A matrix that is converted a few rows at a time."""
        stored = self._stored(source, shape)
        in_rows = stored.shape == shape and stored.read_rows
        read: Read = Table(shape[0], in_rows) if in_rows else stored.read
        self.entries.append(Entry(name, source, shape, read))

    def linear(
        self,
        name: str,
        source: str,
        shape: tuple[int, int],
        needs_bias: bool = False,
        transform: Transform | None = None,
        least: str = "",
    ) -> None:
        """A weight, and its bias if there is one."""
        self.tensor(f"{name}.weight", f"{source}.weight", shape, transform, least)
        if needs_bias or f"{source}.bias" in self.tensors:
            self.tensor(f"{name}.bias", f"{source}.bias", shape[:1], transform)

    def layer_norm(self, name: str, source: str, width: int) -> None:
        for part in ("weight", "bias"):
            self.tensor(f"{name}.{part}", f"{source}.{part}", (width,))

    def transposed(self, name: str, source: str, shape: tuple[int, int], least: str = "") -> None:
        read = self.take(source, *shape[::-1])
        self.entries.append(Entry(name, source, shape, lambda: read().T, least))

    def reshape_last(self, *shape: int) -> None:
        self.entries[-1] = self.entries[-1]._replace(shape=shape)

    def halves(self, names: tuple[str, str], source: str, shape: tuple[int, ...]) -> None:
        """Two matrices, or stacks of them, of this shape, from one that has the rows of both."""
        read = self.take(source, *shape[:-2], 2 * shape[-2], shape[-1])
        self.entries.append(Entry(names[0], source, shape, lambda: read()[..., : shape[-2], :]))
        self.entries.append(Entry(names[1], source, shape, lambda: read()[..., shape[-2] :, :]))

    def stack(self, name: str, sources: list[str], shape: tuple[int, ...], least: str = "") -> None:
        """`shape` is that of the whole."""
        reads = [self.take(source, *shape[1:]) for source in sources]
        self.entries.append(
            Entry(name, sources[0], shape, lambda: np.stack([r() for r in reads]), least)
        )

    def embeddings(
        self, table: str, shape: tuple[int, int], tied: bool, head: str = "lm_head.weight"
    ) -> None:
        """A tied checkpoint may hold its table under either name, or under both."""
        tensors, self.vocabulary = self.tensors, shape[0]
        if tied and table not in tensors and head in tensors:
            table = head
        self.tensor("token_embd.weight", table, shape)
        if tied and (
            head not in tensors or np.array_equal(tensors[head].read(), tensors[table].read())
        ):
            self._taken.add(head)
        else:
            self.tensor("output.weight", head, shape)

    def refuse_leftovers(self) -> None:
        for source in self.tensors:
            if source not in self._taken and not source.endswith(self.ignored):
                raise self._error(f"tensor {source!r} has no place in this model")

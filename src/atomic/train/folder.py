"""A run's folder: the state that it resumes from, and the checkpoint and GGUF that it ends with."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from atomic.convert.conversion import convert
from atomic.errors import InputError, StorageError
from atomic.models.atomic import AtomicConfig
from atomic.store import files
from atomic.train.parameters import INITIAL_DEVIATION, INITIAL_FORGETTING, by_checkpoint_name

STATE, GGUF = "training.state", "model.gguf"
FORMAT_VERSION = 2


class State(NamedTuple):
    """Stored as safetensors, with all but the tensors as JSON in its metadata."""

    identity: dict[str, Any]  # what a run that resumes this one must share with it
    tokenizer: dict[str, Any]
    step: int
    tokens: int
    seconds: float
    tensors: dict[str, Tensor]  # the parameters, and the optimizer's averages
    furthest: float = 1  # the most progress at any step, which a new budget does not take back
    lowest_held_out: tuple[float, int] | None = None  # the loss, and its step


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot use {folder}: {error.strerror}; name another with -o") from None
    with files.locked(folder / STATE):
        outputs = ("config.json", "tokenizer.json", "generation_config.json", "model.safetensors")
        for name in (*outputs, GGUF):
            if (folder / name).exists() and not (folder / STATE).exists():
                raise InputError(f"{folder} holds a {name} of no run; name another folder with -o")
        yield


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(description.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].detach().numpy().data, total)
    return f"{total:08x}"


def _write(path: Path, content: bytes) -> None:
    with files.replacing(path) as temporary:
        temporary.write_bytes(content)


def save_state(folder: Path, state: State) -> None:
    description = json.dumps(state._replace(tensors={})._asdict())
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "state": description,
        "checksum": _checksum(description, state.tensors),
    }
    _write(folder / STATE, safetensors.torch.save(state.tensors, metadata))


def load_state(folder: Path) -> State | None:
    if not (path := folder / STATE).exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(metadata["format_version"])
        if version <= FORMAT_VERSION:
            if metadata["checksum"] != _checksum(metadata["state"], tensors):
                raise ValueError
            return State(**json.loads(metadata["state"]))._replace(tensors=tensors)
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{path} is damaged; restore it, or start afresh in another folder"
        ) from None
    raise InputError(f"{path} has format version {version}, newer than this release; upgrade it")


def export(
    folder: Path,
    config: AtomicConfig,
    parameters: dict[str, Tensor],
    tokenizer: dict[str, Any],
    context: int,
    greedy: bool,
    type_name: str,
    normalizes_questions: bool = False,
    decline_below: float = 0,
) -> Path:
    """Writes a checkpoint in UnikAI Lab's layout, and converts it. Returns the GGUF file."""
    training = {
        "max_seq_len": context,
        "dropout": 0.0,
        "decay_min": 1 - INITIAL_FORGETTING[0],
        "decay_max": 1 - INITIAL_FORGETTING[1],
        "initializer_range": INITIAL_DEVIATION,
    }
    generation: dict[str, Any] = {"do_sample": not greedy}
    if decline_below > 0:
        generation["decline_below"] = decline_below
    if normalizes_questions:
        tokenizer = tokenizer | {"normalizes_questions": True}
    for name, content in (
        ("config.json", asdict(config) | training),
        ("tokenizer.json", tokenizer),
        ("generation_config.json", generation),
    ):
        _write(folder / name, (json.dumps(content, indent=1) + "\n").encode())
    tensors = {
        name: view.contiguous().clone()
        for name, view in by_checkpoint_name(parameters, config).items()
    }
    _write(folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
    convert(str(folder), folder / GGUF, type_name)
    return folder / GGUF

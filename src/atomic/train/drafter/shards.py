"""The model's replies on disk, in files of about 8,000 tokens, with hidden states in 8 bits."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from atomic.errors import InputError
from atomic.store import files
from atomic.train.drafter.writing import Reply

TOKENS = 8192
FORMAT_VERSION = 1

_SHUFFLED_BYTES = 300 << 20  # of shards in memory at once

Shard = dict[str, NDArray[Any]]


def paths_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"replies-{'[0-9]' * 5}.safetensors"))


def _checksum(shard: Shard) -> str:
    total = 0
    for name in sorted(shard):
        total = zlib.crc32(shard[name].data, total)
    return f"{total:08x}"


def write(folder: Path, replies: Sequence[Reply]) -> None:
    low = np.min([reply.hidden.min(0) for reply in replies], 0)
    step = (np.max([reply.hidden.max(0) for reply in replies], 0) - low) / 255 + 1e-20
    codes = (np.rint((reply.hidden - low) / step).astype(np.uint8) for reply in replies)
    shard: Shard = {
        "text": np.concatenate([reply.text for reply in replies]),
        "lengths": np.array([(len(reply.text), len(reply.hidden)) for reply in replies], np.int32),
        "hidden": np.concatenate(list(codes)),
        "low": low,
        "step": step,
        "likeliest": np.concatenate([reply.likeliest for reply in replies]),
        "logits": np.concatenate([reply.logits for reply in replies]).astype(np.float16),
    }
    metadata = {"format_version": str(FORMAT_VERSION), "checksum": _checksum(shard)}
    number = max((int(path.stem.partition("-")[2]) for path in paths_in(folder)), default=0) + 1
    with files.replacing(folder / f"replies-{number:05}.safetensors") as temporary:
        temporary.write_bytes(safetensors.numpy.save(shard, metadata))


def read(path: Path) -> Shard:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            shard = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (version := int(metadata["format_version"])) <= FORMAT_VERSION:
            if metadata["checksum"] != _checksum(shard):
                raise ValueError
            return shard
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged; remove it, and repeat the command") from None
    raise InputError(f"{path} has format version {version}, newer than this release; upgrade it")


def check(paths: Sequence[Path], hidden_width: int, vocabulary: int) -> None:
    """Refuses a file that is damaged, or that a model of another shape wrote."""
    for path in paths:
        shard = read(path)
        highest = max(shard["text"].max(), shard["likeliest"].max())
        if len(shard["low"]) != hidden_width or highest >= vocabulary:
            raise InputError(f"{path} holds another model's replies; remove it")


def reply_of(shard: Shard, index: int) -> Reply:
    length, count = shard["lengths"][index]
    text, row = shard["lengths"][:index].sum(0)
    rows = slice(row, row + count)
    return Reply(
        shard["text"][text : text + length],
        shard["hidden"][rows] * shard["step"] + shard["low"],
        shard["likeliest"][rows],
        shard["logits"][rows].astype(np.float32),
    )


def shuffled(paths: Sequence[Path], random: Random) -> Iterator[Reply]:
    """Yields every reply once, and then again in another order, for ever."""
    together = max(1, _SHUFFLED_BYTES // max(path.stat().st_size for path in paths))
    while True:
        order = random.sample(paths, len(paths))
        for start in range(0, len(order), together):
            shards = [read(path) for path in order[start : start + together]]
            places = [(shard, i) for shard in shards for i in range(len(shard["lengths"]))]
            random.shuffle(places)
            del shards
            while places:
                yield reply_of(*places.pop())

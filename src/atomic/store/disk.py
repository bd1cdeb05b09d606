"""The disk space that downloaded models take, and their removal.

A repository's files that belong to no model, such as the checkpoint that was converted, count with
its first model and go with its last.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from atomic.errors import InputError, ModelError, StorageError
from atomic.store import downloads, drafters, hub, names, ollama, tags
from atomic.store.catalog import LocalModel


def _size(paths: Iterable[Path]) -> int:
    """Counts a file once, however many links lead to it."""
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if path.is_file():
                sizes[os.path.realpath(path)] = path.stat().st_size
    return sum(sizes.values())


def _folders(repository: str) -> list[Path]:
    """Returns its folders in our cache and in the hub's, in any letter case."""
    every = hub.own_folders() + downloads.cached_repositories()
    return [folder for name, folder in every if name.lower() == repository.lower()]


def _repository_bytes(repository: str) -> int:
    return _size(path for folder in _folders(repository) for path in folder.rglob("*"))


def bytes_of(models: Sequence[LocalModel]) -> Iterator[int]:
    """Takes the catalog's list. Ollama's models count their layers, which they may share."""
    for repository, group in groupby(models, lambda m: not m.manifest and m.name.partition(":")[0]):
        if not repository:
            yield from (_size(model.manifest.blobs()) for model in group if model.manifest)
            continue
        _, *others = (model.size for model in group)
        yield from (max(0, _repository_bytes(repository) - sum(others)), *others)


def unfinished() -> Iterator[tuple[str, int]]:
    """Lists the repositories that hold a broken-off download and no model, with its bytes."""
    for name, folder in downloads.cached_repositories():
        size = _size(folder.glob("blobs/*.incomplete"))
        if size and not hub.open_repository(name).models():
            yield name, size


class Target(NamedTuple):
    name: str
    repository: str  # empty for a drafter
    file: Path | None  # the first part of a model; None for a repository that has no whole one


def target_of(name: str) -> Target:
    if drafter := drafters.by_name().get(name):
        return Target(name, "", drafter)
    if not os.path.lexists(name) and (manifest := ollama.manifests().get(ollama.key(name))):
        raise InputError(
            f"{manifest.name} is in Ollama's store, which Atomic never changes; "
            f"run `ollama rm {manifest.name}`"
        )
    repository, tag = names.on_the_hub(name, cure="use a name from `atomic list`")
    models = hub.open_repository(repository).models()
    paths = {own.lower(): parts[0] for own, _, parts in models}
    fitting = [model for model in models if not tag or tags.fits(model[2][0].name, tag)]
    if exact := [
        model for model in models if model[2][0] == paths.get(f"{repository}:{tag}".lower())
    ]:
        fitting = exact
    if len(fitting) == 1:
        return Target(fitting[0][0], repository.lower(), fitting[0][2][0])
    if models:
        raise ModelError(f"{name} is not one model here; name {' or '.join(m[0] for m in models)}")
    if not _folders(repository):
        raise ModelError(f"{name} is not on this machine; use a name from `atomic list`")
    if tag:
        raise ModelError(
            f"{name} is not a model here; to remove all the repository's files, name {repository}"
        )
    return Target(repository, repository.lower(), None)


def _remove_model(target: Target) -> None:
    listed = hub.open_repository(target.repository).models()
    models = {parts[0]: (source, parts) for _, source, parts in listed}
    if target.file in models:
        source, parts = models.pop(target.file)
        if source == "converted":
            for path in (parts[0], parts[0].with_suffix(hub.REVISION)):
                path.unlink(missing_ok=True)
        else:
            files = {downloads.name_in_snapshot(part) for part in parts}
            downloads.remove(target.repository, lambda _, file: file in files)
    if not models:
        downloads.remove(target.repository, lambda *_: True)
        for folder in _folders(target.repository):
            shutil.rmtree(folder)


def remove(target: Target) -> int:
    """Returns the bytes freed."""
    try:
        if target.file and not target.repository:
            size = _size([target.file])
            target.file.unlink()
            return size
        before = _repository_bytes(target.repository)
        _remove_model(target)
    except OSError as error:
        where, why = error.filename or target.name, error.strerror or error
        raise StorageError(f"cannot remove {where}: {why}; check who owns or uses it") from None
    return before - _repository_bytes(target.repository)

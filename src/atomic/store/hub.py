"""From a name on the Hugging Face hub to a GGUF file, downloaded or converted only once.

Downloads are in the hub client's cache, shared with other programs. Our own cache has:

atomic/OWNER/REPO/TYPE.gguf       conversions
atomic/OWNER/REPO/TYPE.revision   the commit that each was made from
atomic/OWNER/REPO/files.txt       what the repository was last seen to offer
"""

import json
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from atomic.errors import InputError, ModelError, Notice, StorageError
from atomic.store import downloads, tags
from atomic.store.files import cache_folder, replacing, same_file

_log = logging.getLogger(__name__)

REVISION = ".revision"

_CONVERTED_TYPE = "Q8_0"
_CONVERTED_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1")
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TOKENIZER_FILES = ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json")
_ERRORS = {kind.__name__: kind for kind in (InputError, ModelError, StorageError)}


def own_folders() -> list[tuple[str, Path]]:
    """Lists the name and the folder of each repository in our own cache."""
    with suppress(OSError):
        return [("/".join(path.parts[-2:]), path) for path in cache_folder().glob("*/*/")]
    return []


def _run_converter(name: str, output: Path, kind: str) -> None:
    """Converts in another process, so that this one takes none of its memory and imports.

    That process ends, and cleans up, when its stdin closes: also if this one is killed.
    """
    command = [sys.executable, "-P", "-m", "atomic.cli.hub_converter", name, str(output), kind]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if _log.isEnabledFor(logging.INFO) else subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # or Ctrl-C would interrupt it twice
    ) as process:
        assert process.stdin and process.stdout
        try:
            reports = process.stdout.readlines()
        finally:
            process.stdin.close()
            process.wait()
    for report, message in map(json.loads, reports):
        if report != Notice.__name__:
            raise _ERRORS.get(report, ModelError)(message)
        warnings.warn(message, Notice, stacklevel=2)
    if process.returncode or not output.exists():
        raise StorageError(
            f"converting {name} ended with status {process.returncode}; "
            f"free some memory, or run `atomic convert {name}` to see why"
        )


class Pulled(NamedTuple):
    name: str  # to type
    path: Path
    was_current: bool


class Repository:
    """What this machine has of one. Nothing but `fetch` and `pull` uses the network."""

    def __init__(self, name: str, folders: list[tuple[str, Path]]) -> None:
        self.name = name
        self._folder = cache_folder() / name
        self._cached: dict[str, list[Path]] = {}  # a whole model's parts, by the first's name
        self._offered: set[str] = set()
        for other, folder in folders:
            if other.lower() == name.lower():
                with suppress(OSError):
                    self._read(folder)

    def _read(self, folder: Path) -> None:
        found_files = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        for file in tags.ggufs([file for file in found_files if not file.startswith(".")]):
            parts = [folder / part for part in tags.parts(file)]
            if all(part.is_file() for part in parts):
                self._cached.setdefault(file, parts)
        if folder.parent.parent == cache_folder():
            self._folder, name = folder, "/".join(folder.parts[-2:])
            self._offered = tags.ggufs(
                (folder / "files.txt").read_text("utf-8", "replace").split("\n")
            )
            for file in self._offered:
                found = [downloads.cached_file(name, part) for part in tags.parts(file)]
                if all(found):
                    self._cached[file] = list(filter(None, found))

    def models(self) -> list[tuple[str, str, list[Path]]]:
        """The name to type, the source and the parts of each."""
        known = self._offered | self._cached.keys()
        return [
            (
                f"{self.name}:{tags.tag_of(file, known)}",
                "converted" if parts[0].parent == self._folder else "hub",
                parts,
            )
            for file, parts in sorted(self._cached.items())
            if tags.is_model(file)
        ]

    def find(self, tag: str) -> Path | None:
        """A cached file, if the hub would be expected to give that same one."""
        if not (tag or self._offered):  # the hub may have more, so only its first choice will do
            converted = [self._folder / f"{_CONVERTED_TYPE}.gguf"] in self._cached.values()
            tag = _CONVERTED_TYPE if converted else tags.PREFERRED[0]
        file = tags.choose(self._offered | self._cached.keys(), tag)
        return self._cached[file][0] if file in self._cached else None

    def fetch(self, tag: str) -> Path:
        try:
            self.name, files = downloads.hub_listing(self.name)
        except ModelError as error:
            return self._make_do(tag, error)
        file = self._offer(files, tag)
        return self._download(file, files) if file else self._convert(tag)

    def pull(self, tag: str) -> Pulled:
        """Fetches the latest version, and only then removes the one that it replaces."""
        self.name, files = downloads.hub_listing(self.name)
        if _PEFT_FILES[0] in files and "config.json" not in files:
            before = downloads.cached_file(self.name, _PEFT_FILES[1])
            path = _download_adapter(self.name, files, tag)
            return Pulled(self.name, path.parent, bool(before and before.parent == path.parent))
        if not (file := self._offer(files, tag)):
            return self._pull_checkpoint(tag)
        old, path = self._cached.get(file, []), self._download(file, files)
        new = [downloads.cached_file(self.name, part) or path for part in tags.parts(file)]
        if not (was_current := bool(old) and all(map(same_file, old, new))):
            latest = dict(zip(tags.parts(file), new, strict=True))
            downloads.remove(
                self.name, lambda copy, its: not same_file(copy, latest.get(its, copy))
            )
        return Pulled(f"{self.name}:{tags.tag_of(file, tags.ggufs(files))}", path, was_current)

    def _pull_checkpoint(self, tag: str) -> Pulled:
        output, made_from = self._conversion(tag), ""
        with suppress(OSError):
            made_from = output.with_suffix(REVISION).read_text("utf-8", "replace")
        latest = downloads.hub_revision(self.name, "config.json")
        if not (was_current := made_from == latest and output.exists()):
            self._convert(tag)
            if made_from not in ("", latest):
                downloads.remove(self.name, lambda copy, _: made_from in copy.parts)
        return Pulled(f"{self.name}:{output.stem}", output, was_current)

    def _offer(self, files: Collection[str], tag: str) -> str | None:
        """Returns the GGUF file to download, or None if there is a checkpoint to convert."""
        offered = tags.ggufs(files)
        if file := tags.choose(offered, tag):
            return file
        if known := sorted(tags.tag_of(file, offered) for file in offered if tags.is_model(file)):
            raise ModelError(f"{self.name} has no {tag}; use one of the tags {', '.join(known)}")
        if "config.json" not in map(str.lower, files):
            kind = "GGUF files that are only projectors or adapters" if offered else "no GGUF file"
            raise ModelError(
                f"{self.name} has {kind}, and no config.json; "
                "name a whole model, and give an adapter to --lora"
            )
        return None

    def _make_do(self, tag: str, error: ModelError) -> Path:
        if file := tags.choose(self._cached, tag):
            name = f"{self.name}:{tags.tag_of(file, self._cached)}"
            warning = f"using {name} from the cache, as the hub is not available"
            warnings.warn(warning, Notice, stacklevel=2)
            return self._cached[file][0]
        if downloads.cached_checkpoint(self.name):
            return self._convert(tag)
        if names := [name for name, *_ in self.models()]:
            raise ModelError(f"{error}, or use {' or '.join(names)} from the cache")
        raise error

    def _download(self, file: str, files: Collection[str]) -> Path:
        if missing := [part for part in tags.parts(file) if part not in files]:
            raise ModelError(f"{self.name} lacks the part {missing[0]}; use another tag")
        paths = []
        for part in tags.parts(file):
            _log.info("downloading %s/%s", self.name, part)
            paths.append(downloads.hub_file(self.name, part))
        with suppress(OSError, StorageError):  # it only saves asking again
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / "files.txt") as temporary:
                temporary.write_text("\n".join(sorted(tags.ggufs(files))), "utf-8")
        return paths[0]

    def _conversion(self, tag: str) -> Path:
        kind = tag.upper() or _CONVERTED_TYPE
        if kind not in _CONVERTED_TYPES:
            raise ModelError(
                f"{self.name} has no GGUF files, and cannot be converted to {tag}; "
                f"use one of the tags {', '.join(_CONVERTED_TYPES)}, or a GGUF repository"
            )
        return self._folder / f"{kind}.gguf"

    def _convert(self, tag: str) -> Path:
        output = self._conversion(tag)
        kind = output.stem
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"cannot write {self._folder}: {error.strerror}; set XDG_CACHE_HOME elsewhere"
            ) from None
        _log.info("converting %s to %s, into %s", self.name, kind, output)
        _run_converter(f"hf.co/{self.name}", output, kind.lower())
        if config := downloads.cached_file(self.name, "config.json"):
            with suppress(OSError):  # it only saves converting again
                output.with_suffix(REVISION).write_text(config.parent.name, "utf-8")
        return output


def open_repository(name: str) -> Repository:
    return Repository(name, own_folders() + downloads.cached_snapshots())


def path_of(name: str, tag: str) -> Path:
    """Finds a repository's GGUF file on this machine, or else downloads or converts it."""
    if path := Repository(name, own_folders()).find(tag):  # scanning the hub's can take seconds
        return path
    repository = open_repository(name)
    return repository.find(tag) or repository.fetch(tag)


def _adapter_files(name: str, files: Collection[str], tag: str) -> list[str]:
    """The first is a GGUF adapter, or PEFT's settings."""
    if not tag and set(_PEFT_FILES) <= set(files):
        return [*_PEFT_FILES, *(file for file in _TOKENIZER_FILES if file in files)]
    ggufs = sorted(tags.ggufs(files))
    fitting = [file for file in ggufs if tag.upper() in ("", file.upper(), tags.type_of(file))]
    fitting = [file for file in fitting if not tags.is_model(file)] or fitting
    if len(fitting) == 1:
        return fitting
    if ggufs:
        raise ModelError(f"{name} has {', '.join(ggufs)}; name the adapter as {name}:FILE")
    raise ModelError(f"{name} has no GGUF file, and no {' with '.join(_PEFT_FILES)}; check it")


def adapter_path(name: str, tag: str) -> Path:
    """Finds a repository's adapter on this machine, or else downloads it."""
    for other, folder in downloads.cached_snapshots():
        with suppress(ModelError):
            if other.lower() == name.lower():
                cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
                found = _adapter_files(name, cached, tag)[0]
                if found in _PEFT_FILES or tag or tags.ACCESSORY.search(f"{name} {found}"):
                    return folder / found
    return _download_adapter(*downloads.hub_listing(name), tag)


def _download_adapter(name: str, files: Collection[str], tag: str) -> Path:
    wanted = _adapter_files(name, files, tag)
    # The weights come last, since they mark the folder as whole.
    last = sorted(wanted, key=lambda file: file == _PEFT_FILES[1])
    return {file: downloads.hub_file(name, file) for file in last}[wanted[0]]


def repositories() -> list[Repository]:
    folders = own_folders() + downloads.cached_snapshots()
    names = {name.lower(): name for name, _ in folders}
    return [Repository(names[key], folders) for key in sorted(names)]

"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import re
from functools import cached_property
from pathlib import Path

from atomic.convert.settings import Settings
from atomic.convert.weights import Stored, open_weights
from atomic.errors import ModelError
from atomic.store.downloads import (
    PICKLE_SUFFIXES,
    SETTINGS_SUFFIXES,
    cached_checkpoint,
    hub_file,
    hub_listing,
)
from atomic.store.files import as_path

_USUAL_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_USUAL_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "best_model.pt")


class Checkpoint:
    def __init__(self, source: str) -> None:
        path = as_path(source)
        self._hub_name = ""
        self._hub_files: list[str] = []
        self._named_weights: Path | None = None
        try:
            is_folder, is_file = path.is_dir(), path.is_file()
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None
        if is_folder:
            self.folder = path
        elif is_file and re.search(r"-\d+-of-\d+\.\w+$|\.index\.json$", path.name):
            self.folder = path.parent  # one shard, or their index, stands for them all
        elif is_file:
            if path.suffix.lower() not in (".safetensors", *PICKLE_SUFFIXES):
                raise ModelError(
                    f"{path} is not a checkpoint; name a folder, a .safetensors or .pt file, "
                    "or a model on huggingface.co"
                )
            self.folder, self._named_weights = path.parent, path
        elif re.fullmatch(r"(hf\.co/)?\w[\w.-]*/\w[\w.-]*", source) and not path.parent.is_dir():
            self._open_on_hub(source.removeprefix("hf.co/"))
        else:
            raise ModelError(f"{path} does not exist; name a checkpoint or a hub model, owner/name")
        self.name = (self._hub_name or self.folder.resolve().name).rpartition("/")[2]
        by_shapes = self._named_weights and path.suffix.lower() == ".pth"  # perhaps RWKV's
        self.config = self.settings("config.json", required=not by_shapes)

    def stand_in(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        """For a tensor that is not stored. Only a random checkpoint has any."""
        return None

    def _open_on_hub(self, name: str) -> None:
        try:
            self._hub_name, files = hub_listing(name)
        except ModelError:
            if not (cached := cached_checkpoint(name)):
                raise
            self._hub_name, self.folder = name, cached
            return
        self._hub_files = [file for file in files if "/" not in file]
        if "config.json" not in map(str.lower, files):
            raise ModelError(f"{name} has no config.json; if it holds GGUF files, run it as it is")
        # The weights wait until these show that the model can be converted.
        self._download(SETTINGS_SUFFIXES)

    def _download(self, suffixes: tuple[str, ...]) -> None:
        for file in self._hub_files:
            twice = file.startswith("consolidated") and _USUAL_SAFETENSORS[1] in self._hub_files
            if file.lower().endswith(suffixes) and not twice:  # Mistral publishes two forms
                self.folder = hub_file(self._hub_name, file).parent

    def _listing(self) -> list[Path]:
        try:
            return sorted(path for path in self.folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise ModelError(f"cannot read {self.folder}: {error.strerror}; check it") from None

    def find(self, *names: str) -> Path | None:
        """The first of these files that is there, in any letter case."""
        present = {path.name.lower(): path for path in self._listing()}
        return next((present[name.lower()] for name in names if name.lower() in present), None)

    def settings(self, name: str, required: bool = True) -> Settings:
        if path := self.find(name):
            return Settings.read(path)
        if required:
            raise ModelError(
                f"{self.folder} has no {name}; put the checkpoint's beside its weights"
            )
        return Settings({}, self.folder / name)

    def _find_weights(self, usual: tuple[str, ...], suffixes: tuple[str, ...]) -> Path | None:
        self._download(suffixes)
        others = [path for path in self._listing() if path.suffix.lower() in suffixes]
        if (found := self.find(*usual)) or len(others) < 2:
            return found or next(iter(others), None)
        names = ", ".join(path.name for path in others)
        raise ModelError(f"{self.folder} has several weights files ({names}); name the one to use")

    @cached_property
    def weight_files(self) -> list[Path]:
        path = (
            self._named_weights
            or self._find_weights(_USUAL_SAFETENSORS, (".safetensors",))
            or self._find_weights(_USUAL_PICKLES, PICKLE_SUFFIXES)
        )
        if path is None:
            raise ModelError(f"{self.folder} has no weights; add its .safetensors or .pt file")
        if path.suffix.lower() != ".json":
            return [path]
        shards = Settings.read(path).section("weight_map")
        names = sorted({Path(shards.get(tensor, str)).name for tensor in shards.values})
        return [self._shard(path, name) for name in names]

    def _shard(self, index: Path, name: str) -> Path:
        if shard := self.find(name):
            return shard
        raise ModelError(f"{index} lists {name!r:.200}, which is not beside it; add that file")

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {name: t for path in self.weight_files for name, t in open_weights(path).items()}

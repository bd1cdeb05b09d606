"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import re
from functools import cached_property
from pathlib import Path

from atomic import _files
from atomic._errors import ModelError
from atomic.convert._settings import Settings
from atomic.convert._weights import Stored, open_weights

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin")
_USUAL_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_USUAL_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "best_model.pt")


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "is neither a path nor a model on huggingface.co; check it, or set HF_TOKEN"
    except Exception as error:  # the hub's client raises its transport's errors too
        reason = str(error).strip().partition("\n")[0]
        problem = f"is not a path, and downloading it failed ({reason}); check the name and network"
    raise ModelError(f"{name} {problem}")


class Checkpoint:
    def __init__(self, source: str) -> None:
        path = _files.as_path(source)
        self._hub_name = ""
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
            if path.suffix.lower() not in (".safetensors", *_PICKLE_SUFFIXES):
                raise ModelError(
                    f"{path} is not a checkpoint; name a folder, a .safetensors or .pt file, "
                    "or a model on huggingface.co"
                )
            self.folder, self._named_weights = path.parent, path
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.is_dir():
            # The weights wait until these show that the model can be converted.
            self._hub_name = source
            self.folder = _download(source, ["*.json", "*.jinja", "tokenizer.model", "merges.txt"])
        else:
            raise ModelError(f"{path} does not exist; name a checkpoint or a hub model, owner/name")
        self.name = (self._hub_name or self.folder.resolve().name).rpartition("/")[2]
        self.config = self.settings("config.json")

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
        if self._hub_name:
            self.folder = _download(self._hub_name, [f"*{suffix}" for suffix in suffixes])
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
            or self._find_weights(_USUAL_PICKLES, _PICKLE_SUFFIXES)
        )
        if path is None:
            raise ModelError(f"{self.folder} has no weights; add its .safetensors or .pt file")
        if path.suffix.lower() != ".json":
            return [path]
        shards = Settings.read(path).section("weight_map")
        names = sorted({Path(shards.get(tensor, str)).name for tensor in shards.values})
        return [self.find(name) or self.folder / name for name in names]

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {name: t for path in self.weight_files for name, t in open_weights(path).items()}

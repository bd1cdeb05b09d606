"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from atomic.convert import fp8
from atomic.errors import ModelError
from atomic.models import Config, Stored
from atomic.models.tensor_files import open_weights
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
_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja
_TOKENIZER = re.compile(r"tokenizer|added_tokens|vocab\.|merges\.", re.IGNORECASE)
_ADAPTER = re.compile(r"adapter_config\.json|(adapter_model|adapters)\.\w+", re.IGNORECASE)


def _adapter_error(where: object, part: str) -> ModelError:
    return ModelError(
        f"{where} holds a LoRA adapter ({part}); name the base model or its weights file, "
        "and to merge the adapter, give the folder that PEFT saved to --lora"
    )


def _refuse_adapter(where: object, names: Iterable[str]) -> None:
    if found := next(filter(_ADAPTER.fullmatch, names), None):
        raise _adapter_error(where, found)


def base_of_adapter(source: str) -> str | None:
    """Returns the model that a PEFT folder names as its base, unless it has a model of its own."""
    folder = as_path(source)
    with suppress(OSError):
        names = {path.name.lower(): path for path in folder.iterdir()}
        if "adapter_config.json" in names and "config.json" not in names:
            config = Config.read(names["adapter_config.json"])
            return config.get("base_model_name_or_path", str, "") or None
    return None


class Checkpoint:
    is_random = False
    tokenizer_folders: tuple[Path, ...] = ()  # of adapters, which may have added tokens

    def __init__(self, source: str) -> None:
        path = as_path(source)
        self._hub_name = ""
        self._hub_files: list[str] = []
        self._hub_parts: list[str] = []  # those in folders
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
        _refuse_adapter(self.folder, [p.name for p in ([path] if is_file else self._listing())])
        by_shapes = self._named_weights and path.suffix.lower() == ".pth"  # see `infer_config`
        self.config = self.read_json("config.json", required=not by_shapes)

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
        self._hub_parts = [file for file in files if "/" in file]
        _refuse_adapter(name, self._hub_files)
        if "config.json" not in map(str.lower, files):
            raise ModelError(f"{name} has no config.json; if it holds GGUF files, run it as it is")
        # The weights wait until these show that the model can be converted.
        self._download(SETTINGS_SUFFIXES)
        for file in files:
            if re.fullmatch(rf"{_TEMPLATES}/[^/]+\.jinja", file):
                hub_file(self._hub_name, file)

    def _download(self, suffixes: tuple[str, ...]) -> None:
        has_usual = any(name in self._hub_files for name in _USUAL_SAFETENSORS)
        for file in self._hub_files:
            twice = has_usual and file.startswith("consolidated")
            if file.lower().endswith(suffixes) and not twice:  # Mistral publishes two forms
                self.folder = hub_file(self._hub_name, file).parent

    def _listing(self) -> list[Path]:
        try:
            return sorted(path for path in self.folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise ModelError(f"cannot read {self.folder}: {error.strerror}; check it") from None

    def find(self, *names: str) -> Path | None:
        """The first of these files that is there, in any letter case."""
        newer = (path for folder in self.tokenizer_folders[::-1] for path in folder.iterdir())
        paths = [*self._listing(), *(path for path in newer if _TOKENIZER.match(path.name))]
        present = {path.name.lower(): path for path in paths}
        return next((present[name.lower()] for name in names if name.lower() in present), None)

    def part(self, folder: str) -> "Checkpoint":
        """A folder within it that has a config.json, and perhaps weights, of its own."""
        if not re.fullmatch(r"\w[\w.-]*", folder):
            raise ModelError(f"{self.folder} names the module {folder!r:.200}; repair modules.json")
        for file in self._hub_parts:
            if re.fullmatch(rf"{re.escape(folder)}/[^/]+\.(json|safetensors|bin)", file):
                hub_file(self._hub_name, file)
        if not (self.folder / folder).is_dir():
            raise ModelError(f"{self.folder} lacks the folder {folder}; add it")
        return Checkpoint(str(self.folder / folder))

    @property
    def named_templates(self) -> list[Path]:
        return sorted((self.folder / _TEMPLATES).glob("*.jinja"))

    @property
    def files(self) -> list[Path]:
        """All that belong to the checkpoint, whether or not a conversion reads them."""
        suffixes = (*SETTINGS_SUFFIXES, ".safetensors", *_USUAL_PICKLES)
        beside = [path for path in self._listing() if path.name.lower().endswith(suffixes)]
        return [*beside, *self.named_templates, *self.weight_files]

    def read_json(self, name: str, required: bool = True) -> Config:
        if path := self.find(name):
            return Config.read(path)
        if required:
            raise ModelError(
                f"{self.folder} has no {name}; put the checkpoint's beside its weights"
            )
        return Config({}, self.folder / name)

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
        shards = Config.read(path).section("weight_map")
        names = sorted({Path(shards.get(tensor, str)).name for tensor in shards.values})
        return [self._shard(path, name) for name in names]

    def _shard(self, index: Path, name: str) -> Path:
        if shard := self.find(name):
            return shard
        raise ModelError(f"{index} lists {name!r:.200}, which is not beside it; add that file")

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        tensors = {name: t for path in self.weight_files for name, t in open_weights(path).items()}
        if low_rank := next(filter(re.compile(r"\.lora_[AaBb]\b").search, tensors), None):
            raise _adapter_error(self.folder, f"{low_rank!r:.200}")
        settings = self.config.section("quantization_config")
        is_fp8 = settings.values.get("quant_method") == fp8.METHOD
        return fp8.dequantized(tensors, settings) if is_fp8 else tensors

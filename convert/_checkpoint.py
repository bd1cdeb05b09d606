"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import errno
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from atomic import _files
from atomic._errors import ModelError, StorageError
from atomic.convert._settings import Settings
from atomic.convert._weights import Stored, open_weights

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin")
_USUAL_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_USUAL_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "best_model.pt")
_SETTINGS_SUFFIXES = (".json", ".jinja", "tokenizer.model", "merges.txt", "v20230424.txt")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
        return
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on huggingface.co and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a path nor a model on huggingface.co; check it, or set HF_TOKEN"
    except errors.OfflineModeIsEnabled:
        problem = "needs a download, and the hub is switched off; unset HF_HUB_OFFLINE"
    except Exception as error:  # the hub's client raises its transport's errors too
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise StorageError(
                f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}; "
                "free some disk space, or set HF_HUB_CACHE to another folder"
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        status = getattr(getattr(error, "response", None), "status_code", None)
        suspect = "HF_TOKEN" if status in (401, 403) else "network"
        problem = (
            f"is not a path, and downloading it failed ({reason}); check the name and {suspect}"
        )
    raise ModelError(f"{name} {problem}")


def hub_listing(name: str) -> tuple[str, list[str]]:
    """A repository's name in its own letter case, and its files."""
    from huggingface_hub import HfApi, constants

    with _asking_hub(name):
        info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = [file.rfilename for file in info.siblings or []]
    return info.id if info.id.lower() == name.lower() else name, files


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download_blob(name: str, file: str) -> None:
    """Into the hub's cache. Its client would throw away what an interrupted run had received."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get, repo_folder_name
    from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

    about = get_hf_file_metadata(hf_hub_url(name, file), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    digest, size = about.etag or "", about.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return  # not stored by its SHA-256, so small; or too large for plain HTTP
    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=name, repo_type="model")
    blob, lock = cache / folder / "blobs" / digest, cache / ".locks" / folder / f"{digest}.lock"
    if blob.exists() or (cache / folder / "snapshots" / str(about.commit_hash) / file).exists():
        return
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = blob.with_suffix(".incomplete")
    with WeakFileLock(lock):
        while not blob.exists():
            with partial.open("ab") as output:
                if (kept := output.tell()) < size:
                    http_get(
                        hf_hub_url(name, file, revision=about.commit_hash),
                        output,
                        resume_size=kept,
                        headers=build_hf_headers(),
                        expected_size=size,
                        displayed_filename=file,
                    )
            if kept and _sha256(partial) != digest:  # a crash can leave the kept bytes wrong
                partial.unlink()
            else:
                partial.replace(blob)


def hub_file(name: str, file: str) -> Path:
    """Its path in the hub's cache, under its own name and beside the repository's other files."""
    from huggingface_hub import hf_hub_download

    with _asking_hub(name):
        if not file.endswith(_SETTINGS_SUFFIXES):
            _download_blob(name, file)
        return Path(hf_hub_download(name, file))


def cached_checkpoint(name: str) -> Path | None:
    """Its folder in the hub's cache, if that has weights."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except (errors.HFValidationError, OSError):
        return None
    if not isinstance(config, str):
        return None
    folder, suffixes = Path(config).parent, (".safetensors", *_PICKLE_SUFFIXES)
    return folder if any(path.suffix in suffixes for path in folder.iterdir()) else None


class Checkpoint:
    def __init__(self, source: str) -> None:
        path = _files.as_path(source)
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
            if path.suffix.lower() not in (".safetensors", *_PICKLE_SUFFIXES):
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
        self._download(_SETTINGS_SUFFIXES)

    def _download(self, suffixes: tuple[str, ...]) -> None:
        for file in self._hub_files:
            if file.lower().endswith(suffixes):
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

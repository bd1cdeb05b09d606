"""Files from the Hugging Face hub, through its cache."""

import errno
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from atomic.errors import ModelError, StorageError

PICKLE_SUFFIXES = (".pt", ".pth", ".bin")
SETTINGS_SUFFIXES = (".json", ".jinja", "tokenizer.model", "merges.txt", "v20230424.txt")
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
        if not file.endswith(SETTINGS_SUFFIXES):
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
    folder, suffixes = Path(config).parent, (".safetensors", *PICKLE_SUFFIXES)
    return folder if any(path.suffix in suffixes for path in folder.iterdir()) else None

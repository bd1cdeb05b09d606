"""Files from the Hugging Face hub, through its cache."""

import errno
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from atomic.errors import ModelError, StorageError
from atomic.store import files

PICKLE_SUFFIXES = (".pt", ".pth", ".bin")
SETTINGS_SUFFIXES = (
    ".json",
    ".jinja",
    "tokenizer.model",
    "merges.txt",
    "vocab.txt",
    "v20230424.txt",
)
_TIMEOUT_SECONDS = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
        return
    except StorageError:
        raise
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
    from huggingface_hub import HfApi

    with _asking_hub(name):
        info = HfApi().model_info(name, timeout=_TIMEOUT_SECONDS)
    listed = [file.rfilename for file in info.siblings or []]
    return info.id if info.id.lower() == name.lower() else name, listed


def hub_revision(name: str, file: str) -> str:
    """Returns the latest commit of a repository that has this file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _asking_hub(name):
        about = get_hf_file_metadata(hf_hub_url(name, file), timeout=_TIMEOUT_SECONDS)
    return str(about.commit_hash)


def _append_rest(url: str, partial: Path, size: int, label: str) -> None:
    from huggingface_hub import get_session, get_token, hf_raise_for_status
    from tqdm import tqdm

    with partial.open("ab") as output:
        headers = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
        headers |= {"Range": f"bytes={kept}-"} if (kept := output.tell()) else {}
        options = {"headers": headers, "timeout": _TIMEOUT_SECONDS, "follow_redirects": True}
        with get_session().stream("GET", url, **options) as response:  # type: ignore[arg-type]
            hf_raise_for_status(response)
            output.truncate(kept := kept if response.status_code == 206 else 0)
            with tqdm(
                None, label, size, disable=None, unit="B", unit_scale=True, initial=kept
            ) as bar:
                for piece in response.iter_bytes():
                    bar.update(output.write(piece))


def _complete(url: str, partial: Path, size: int, label: str) -> None:
    """Appends what is missing. Connects again for as long as each connection brings more."""
    while (kept := partial.stat().st_size) < size:
        try:
            _append_rest(url, partial, size, label)
            return
        except Exception:
            if partial.stat().st_size <= kept:
                raise


def _download_blob(name: str, file: str) -> None:
    """Resumes a download, which the hub's client cannot, into its cache's documented `blobs`."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    about = get_hf_file_metadata(hf_hub_url(name, file), timeout=_TIMEOUT_SECONDS)
    digest, size = about.etag or "", about.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or cached_file(name, file, about.commit_hash):
        return  # not stored by its SHA-256, so small; or there already
    blob = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "blobs", digest)
    blob.parent.mkdir(parents=True, exist_ok=True)
    partial = blob.with_suffix(".incomplete")
    with files.locked(blob, wait=-1):
        while not blob.exists():
            from_earlier_run = partial.exists()
            partial.touch()
            _complete(hf_hub_url(name, file, revision=about.commit_hash), partial, size, repr(file))
            with partial.open("rb") as whole:
                intact = hashlib.file_digest(whole, "sha256").hexdigest() == digest
            if intact:
                partial.replace(blob)
            else:
                partial.unlink()
                if not from_earlier_run:  # whose crash can leave the kept bytes wrong
                    raise OSError("the file does not match its checksum")


def hub_file(name: str, file: str) -> Path:
    """Downloads it into the hub's cache, under its own name and beside the repository's others."""
    from huggingface_hub import hf_hub_download

    with _asking_hub(name):
        if not file.endswith(SETTINGS_SUFFIXES):
            _download_blob(name, file)
        return Path(hf_hub_download(name, file))


def cached_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """Finds a file, by default of the main branch, in the hub's cache."""
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError, OSError):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path)
    return None


def cached_snapshots() -> list[tuple[str, Path]]:
    """Lists the name and the folder of each model's revisions in the hub's cache, newest first."""
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    with suppress(CacheNotFound, OSError, ValueError):
        return [
            (repository.repo_id, revision.snapshot_path)
            for repository in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if repository.repo_type == "model" and "/" in repository.repo_id
            for revision in sorted(repository.revisions, key=lambda each: -each.last_modified)
        ]
    return []


def cached_repositories() -> list[tuple[str, Path]]:
    """Lists the name and the folder of each in the hub's cache, even if no file is whole yet."""
    from huggingface_hub import constants

    with suppress(OSError):
        folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*/"))
        return [("/".join(folder.name.split("--")[1:]), folder) for folder in folders]
    return []


def name_in_snapshot(path: Path) -> str:
    from huggingface_hub import constants

    # models--OWNER--REPO/snapshots/COMMIT/NAME
    inside = path.relative_to(next(p for p in path.parents if p.samefile(constants.HF_HUB_CACHE)))
    return "/".join(inside.parts[3:])


def remove(name: str, is_unwanted: Callable[[Path, str], bool]) -> None:
    """Removes a repository's cached files, by path and name, and the blobs that no others need."""
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    with suppress(CacheNotFound):
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
        files = [
            file
            for repository in cache.repos
            if repository.repo_type == "model" and repository.repo_id.lower() == name.lower()
            for revision in repository.revisions
            for file in revision.files
            if is_unwanted(file.file_path, name_in_snapshot(file.file_path))
        ]
        cache.delete_files(*files).execute()


def cached_checkpoint(name: str) -> Path | None:
    """Its folder in the hub's cache, if that has weights."""
    if not (config := cached_file(name, "config.json")):
        return None
    folder, suffixes = config.parent, (".safetensors", *PICKLE_SUFFIXES)
    return folder if any(path.suffix in suffixes for path in folder.iterdir()) else None

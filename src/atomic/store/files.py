"""Reading files as people save them, and writing files so that none is left half done."""

import codecs
import errno
import gc
import os
import shutil
import traceback
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from atomic.errors import AtomicError, InputError, ModelError, StorageError
from atomic.platform.locks import importing
from atomic.store import limits

_PIECE_BYTES = 1 << 20
_SCRATCH = ".atomic-"
_BYTE_ORDER_MARKS = (  # UTF-32's first, since one begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def as_path(path: object) -> Path:
    try:
        if not isinstance(path, str | os.PathLike) or not (name := os.fsencode(path)) or 0 in name:
            raise ValueError
    except ValueError:
        raise InputError(f"expected the path of a file, not {path!r}") from None
    return Path(os.path.expanduser(os.fsdecode(name)))  # noqa: PTH111 (Path's can raise)


def cache_folder() -> Path:
    """Returns Atomic's own, which may not exist yet."""
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "atomic"


@contextmanager
def reading(path: Path, failure: type[AtomicError] = InputError) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise failure(f"{path} does not exist; check the path") from None
    except IsADirectoryError:
        raise failure(f"{path} is a folder; name a file") from None
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}; check the path") from None


def impostor(start: bytes) -> str | None:
    """What a failed download left, judging by a file's first bytes."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not start:
        return "is empty; download or convert it again"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return "is an HTML page; download the file itself (a /resolve/ link, not /blob/)"
    return None


def decode_text(data: bytes, name: object, encoding: str | None = None) -> str:
    """Decodes by the BOM, else by `encoding`, else as UTF-8. Lines end in `\\n`.

    `encoding` is the value of `--encoding`. A file that has no such flag is given "utf-8".
    """
    marked = next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    codec = marked or encoding or "utf-8"
    cure = "repair it, or save it as UTF-8"
    if not (marked or encoding):
        cure = "save it as UTF-8, or name its encoding with --encoding"
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        label = codec.upper().removesuffix("-SIG")
        raise InputError(f"{name} is not valid {label} at byte {error.start:,}; {cure}") from None
    except (LookupError, ValueError):
        raise InputError(f"{codec!r} is not a text encoding; use a name such as cp1252") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is not {codec.upper()} text; {cure}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_all(
    file: BinaryIO,
    name: object,
    failure: type[AtomicError] = InputError,
    most: float = limits.TEXT_BYTES,
) -> bytes:
    """Also ends for a pipe or a device that does not."""
    too_large = failure(f"{name} is larger than {most / 2**20:,.0f} MiB; use a smaller one")
    with suppress(OSError):
        if os.fstat(file.fileno()).st_size > most:
            raise too_large
    pieces, size = [], 0
    while piece := file.read(_PIECE_BYTES):
        pieces.append(piece)
        if (size := size + len(piece)) > most:
            raise too_large
    return b"".join(pieces)


def read_text(path: Path, encoding: str | None = None, most: float = limits.TEXT_BYTES) -> str:
    """Reads a text file; see `decode_text`."""
    with reading(path) as file:
        return decode_text(read_all(file, path, most=most), path, encoding)


def same_file(a: Path, b: Path) -> bool:
    """Whether two paths name one file, by any link. Either may be yet to be written."""
    try:
        return a.samefile(b)
    except OSError:
        return os.path.realpath(a) == os.path.realpath(b)


def read_model_part(path: Path) -> bytes:
    """A checkpoint's settings or tokenizer."""
    with reading(path, ModelError) as file:
        data = read_all(file, path, ModelError)
    if problem := impostor(data[:256]):
        raise ModelError(f"{path} {problem}")
    return data


def remove(temporary: Path) -> None:
    """Never fails, so that it cannot hide the error that it cleans up after."""
    try:
        temporary.unlink(missing_ok=True)
    except OSError as refusal:
        # Windows keeps a mapped file, and an error's frames may hold the map.
        error = refusal.__context__
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        gc.collect()
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Gives the real place of `path`, and explains the system's errors."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not an ordinary file; choose another name")
        target.parent.stat()  # filelock would make a missing folder
        yield target
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "free some disk space" if no_room else "check that the folder exists and is writable"
        raise StorageError(f"cannot write {path}: {error.strerror}; {cure}") from None


@contextmanager
def _lock(name: Path, wait: float) -> Iterator[None]:
    """Holds a lock file, and then removes it. Raises TimeoutError after `wait` seconds."""
    with importing:
        import filelock

    with filelock.FileLock(name, wait, thread_local=False):
        try:
            yield
        finally:
            with suppress(OSError):  # while it is held; filelock passes over an unlinked file
                name.unlink()


@contextmanager
def locked(path: Path, wait: float = 0) -> Iterator[None]:
    """Keeps `path` from other programs that lock it. Refuses after `wait` seconds if one has it.

    The lock is a hidden file beside `path`, which need not exist. The system frees it at a kill.
    """
    with ExitStack() as held:
        with _writing(path) as target:
            name = os.fsencode(target.name)
            short = target.name if len(name) < 200 else f"{zlib.crc32(name):08x}"
            try:
                held.enter_context(_lock(target.with_name(f".{short}.lock"), wait))
            except TimeoutError:
                raise InputError(
                    f"another program is using {path}; wait for it to end, or choose another name"
                ) from None
        yield


def _remove_abandoned(folder: Path) -> None:
    """Removes the scratch folders of writers that were killed. A live one holds its lock."""
    with suppress(OSError):
        for name in {path.stem for path in folder.glob(f"{_SCRATCH}{'[0-9a-f]' * 12}.*")}:
            with suppress(OSError), _lock(folder / f"{name}.lock", 0):
                shutil.rmtree(folder / f"{name}.part")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Gives a private folder for files on the way to `path`.

    The system's own may be small, or in memory. If this program is killed, the next one that writes
    beside `path` removes the folder.
    """
    with _writing(path) as target:
        _remove_abandoned(target.parent)
        folder = target.with_name(f"{_SCRATCH}{os.urandom(6).hex()}.part")
        with _lock(folder.with_suffix(".lock"), wait=-1):
            try:
                folder.mkdir(0o700)
                yield folder
            finally:
                with suppress(OSError):
                    for file in folder.iterdir():
                        remove(file)
                    folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, which becomes `path` only if all goes well."""
    with scratch_beside(path) as folder:
        target = Path(os.path.realpath(path))
        (temporary := folder / target.name).touch()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)

"""Reading files as people save them, and writing files so that none is left half done."""

import codecs
import errno
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from atomic._errors import AtomicError, InputError, Notice, StorageError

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


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 4:  # mostly ASCII, in UTF-16 without its mark
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def decode_text(data: bytes, name: object, guess: bool = True) -> str:
    """Unicode text, with `\\n` between its lines. `guess` allows Latin-1 too, with a notice."""
    encoding = _unicode_encoding(data)
    binary = InputError(f"{name} is not a text file; save it as UTF-8 text")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", "replace")  # Latin-1 as Windows writes it
        if encoding == "utf-8" and len(re.findall("[\0-\7\x0e-\x1a]", text)) > len(text) / 50:
            raise binary from None
        # Text with some real UTF-8 in it is damaged or mixed, and a guess would garble that part.
        if not guess or encoding != "utf-8" or not data.decode("utf-8", "ignore").isascii():
            raise InputError(
                f"{name} is not valid {error.encoding.upper()} at byte {error.start:,}; "
                "repair it, or save it as UTF-8"
            ) from None
        warning = f"{name} is not UTF-8 and is read as Latin-1; if that is wrong, save it as UTF-8"
        warnings.warn(warning, Notice, stacklevel=2)
    if "\0" in text:
        raise binary
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, guess: bool = True) -> str:
    with reading(path) as file:
        return decode_text(file.read(), path, guess)


@contextmanager
def _writing(path: Path) -> Iterator[tuple[Path, Path]]:
    """Gives the real place of `path`, and a hidden name beside it."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not an ordinary file; choose another name")
        yield target, target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "free some disk space" if no_room else "check that the folder exists and is writable"
        raise StorageError(f"cannot write {path}: {error.strerror}; {cure}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, which becomes `path` only if all goes well."""
    with _writing(path) as (target, temporary):
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder for files on the way to `path`. The system's own may be small, or in memory."""
    with _writing(path) as (_, folder):
        folder.mkdir()
        try:
            yield folder
        finally:
            for file in folder.iterdir():
                file.unlink()
            folder.rmdir()

"""Reading files as people save them, and writing files so that none is left half done."""

import codecs
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from atomic._errors import AtomicError, InputError, StorageError

_BYTE_ORDER_MARKS = (  # UTF-32's first, since one begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not str(path):
        raise InputError(f"expected the path of a file, not {path!r}")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for a bad user)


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


def _encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 4:  # mostly ASCII, in UTF-16 without its mark
        return ("utf-16-be" if even > odd else "utf-16-le",)
    return ("utf-8", "cp1252", "latin-1")


def decode_text(data: bytes, name: object) -> str:
    """Text in UTF-8, UTF-16, UTF-32 or Latin-1, with `\\n` between its lines."""
    for encoding in _encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        controls = len(re.findall("[\x01-\x07\x0e-\x1a\x1c-\x1f]", text))
        if "\0" in text or (encoding != "utf-8" and controls > len(text) / 50):
            break
        return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is not a text file; save it as UTF-8 text")


def read_text(path: Path) -> str:
    with reading(path) as file:
        return decode_text(file.read(), path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, which becomes `path` only if all goes well."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not an ordinary file; choose another name")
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
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "free some disk space" if no_room else "check that the folder exists and is writable"
        raise StorageError(f"cannot write {path}: {error.strerror}; {cure}") from None

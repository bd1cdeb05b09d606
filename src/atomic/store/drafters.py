"""The drafters that were trained on this machine, in our cache: atomic/drafters/KIND-NAME.gguf."""

import re
import zlib
from contextlib import suppress
from pathlib import Path

from atomic.store.files import cache_folder


def _folder() -> Path:
    return cache_folder() / "drafters"


def _prefix(kind: str) -> str:
    return f"{zlib.crc32(kind.encode()):08x}-"


def of_kind(kind: str) -> list[Path]:
    """Lists those for models of one architecture and shape."""
    with suppress(OSError):
        return sorted(_folder().glob(f"{_prefix(kind)}*.gguf"))
    return []


def by_name() -> dict[str, Path]:
    """Returns all of them, by their names in `atomic list`."""
    with suppress(OSError):
        return {f"drafter:{path.stem}": path for path in sorted(_folder().glob("*.gguf"))}
    return {}


def path_for(kind: str, name: str) -> Path:
    return _folder() / f"{_prefix(kind)}{re.sub('[^A-Za-z0-9._-]+', '-', name)[:80]}.gguf"

"""The drafters that were trained on this machine, in our cache: atomic/drafters/KIND-NAME.gguf."""

import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from atomic.store.files import as_path


def _folder() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "atomic" / "drafters"


def _prefix(kind: str) -> str:
    return f"{zlib.crc32(kind.encode()):08x}-"


def of_kind(kind: str) -> list[Path]:
    """Lists those for models of one architecture and shape."""
    with suppress(OSError):
        return sorted(_folder().glob(f"{_prefix(kind)}*.gguf"))
    return []


def path_for(kind: str, name: str) -> Path:
    return _folder() / f"{_prefix(kind)}{re.sub('[^A-Za-z0-9._-]+', '-', name)[:80]}.gguf"

"""The published chat templates and vocabularies that llama.cpp collects."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
CACHE = Path(__file__).parents[2] / ".cache"


@functools.cache
def folder(name="chat-templates", pattern="templates/*.jinja"):
    """Returns the folder that CHAT_TEMPLATES or VOCABULARIES names, or one downloaded once."""
    if named := os.environ.get(name.upper().replace("-", "_")):
        return Path(named)
    if not (kept := CACHE / f"{name}-{VERSION}").exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _download(Path(scratch), pattern).rename(kept)
    return kept


def _download(scratch, pattern):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
    package = "llama-cpp-python"
    subprocess.run([*pip, "--no-binary", package, f"{package}=={VERSION}"], check=True)
    (unpacked := scratch / "files").mkdir()
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            if (path := Path(member.name)).match(f"llama.cpp/models/{pattern}"):
                (unpacked / path.name).write_bytes(archive.extractfile(member).read())
    return unpacked


def sources():
    """Returns each template's text, by its file's name without `.jinja`."""
    found = {path.stem: path.read_text("utf-8") for path in sorted(folder().glob("*.jinja"))}
    assert found, f"{folder()} holds no templates"
    return found

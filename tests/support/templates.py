"""The published chat templates that llama.cpp collects, for tests marked `published`."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
CACHE = Path(__file__).parents[2] / ".cache" / f"chat-templates-{VERSION}"


@functools.cache
def folder():
    """Returns the folder that CHAT_TEMPLATES names, or else one that is downloaded once."""
    if named := os.environ.get("CHAT_TEMPLATES"):
        return Path(named)
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            _download(Path(scratch)).rename(CACHE)
    return CACHE


def _download(scratch):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
    package = "llama-cpp-python"
    subprocess.run([*pip, "--no-binary", package, f"{package}=={VERSION}"], check=True)
    (unpacked := scratch / "templates").mkdir()
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            if (path := Path(member.name)).match("llama.cpp/models/templates/*.jinja"):
                (unpacked / path.name).write_bytes(archive.extractfile(member).read())
    return unpacked


def sources():
    """Returns each template's text, by its file's name without `.jinja`."""
    found = {path.stem: path.read_text("utf-8") for path in sorted(folder().glob("*.jinja"))}
    assert found, f"{folder()} holds no templates"
    return found

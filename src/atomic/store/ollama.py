"""Reads the store that Ollama keeps on this machine.

manifests-v2/HOST/NAMESPACE/MODEL/TAG   JSON: layers, or a manifest for each runner
manifests/HOST/NAMESPACE/MODEL/TAG      the same, from older versions
blobs/sha256-HEX                        layers and inner manifests; the model layer is a GGUF
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import ModelError
from atomic.store import files

_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_DEFAULT_PREFIX = re.compile(r"(?i)^((registry\.ollama\.ai|ollama\.com)/)?(library/)?")
_LAYER = "application/vnd.ollama.image."


class Manifest(NamedTuple):
    name: str  # as `ollama list` shows it
    path: Path
    store: Path

    def _blob(self, digest: str) -> Path:
        if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", digest):
            raise ValueError
        return self.store / "blobs" / digest.replace(":", "-")

    def _layers(self, path: Path) -> list[Any]:
        manifest = json.loads(path.read_bytes())
        # Only the runners in use are pulled. llama.cpp's file goes before Ollama's own dialect.
        for runner in ("llamacpp", "ggml"):
            for inner in manifest.get("manifests") or []:
                if inner.get("runner") == runner:
                    with suppress(FileNotFoundError):
                        whole = inner.get("layers") and inner
                        whole = whole or json.loads(self._blob(inner["digest"]).read_bytes())
                        return list(whole["layers"])
        return list(manifest.get("layers") or [])

    def blobs(self, kind: str) -> list[Path]:
        try:
            layers = self._layers(self.path)
            return [self._blob(x["digest"]) for x in layers if x["mediaType"] == _LAYER + kind]
        except PermissionError as error:
            raise ModelError(f"cannot read {error.filename}; join the group that owns it") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(f"{self.path} is damaged; run `ollama pull {self.name}`") from None

    def model(self) -> Path:
        blobs = self.blobs("model")
        if len(blobs) != 1:
            form = "in several parts" if blobs else "without a GGUF file (a cloud or MLX model)"
            raise ModelError(f"Ollama keeps {self.name} {form}; use a hub name, owner/repo")
        if not blobs[0].is_file():
            raise ModelError(f"{blobs[0]} is missing; run `ollama pull {self.name}`")
        return blobs[0]


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [files.as_path(chosen)]
    return [files.as_path(store) for store in ("~/.ollama/models", *_SERVICE_STORES)]


def _manifests() -> Iterator[Manifest]:
    for store in _stores():
        for folder in ("manifests-v2", "manifests"):
            with suppress(OSError):  # another user's store may be closed to us
                for path in sorted(store.glob(f"{folder}/*/*/*/[!.]*")):
                    name = "{}/{}/{}:{}".format(*path.parts[-4:])
                    yield Manifest(_DEFAULT_PREFIX.sub("", name), path, store)


def manifests() -> dict[str, Manifest]:
    """By `key`. The first of a name hides the others."""
    found: dict[str, Manifest] = {}
    for manifest in _manifests():
        if not re.search(":[0-9a-f]{64}$", manifest.name):  # Ollama's backups from an upgrade
            found.setdefault(key(manifest.name), manifest)
    return found


def key(name: str) -> str:
    """The one spelling of a name, with its tag."""
    name = _DEFAULT_PREFIX.sub("", name.lower()).replace("huggingface.co/", "hf.co/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"

"""The models on this machine: in the hub's cache, in our own, and in Ollama's store."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from atomic.errors import ModelError
from atomic.store import hub, names, ollama


class LocalModel(NamedTuple):
    name: str  # to type
    source: str  # "hub", "converted" or "ollama"
    path: Path  # of the GGUF file, or its first part
    size: int  # bytes, of all the parts
    modified: float  # seconds since the epoch
    manifest: ollama.Manifest | None = None

    def locate(self) -> names.Located:
        """Returns what `atomic.load` opens with no look-up of a name, and so with no download."""
        if self.manifest:
            return names.from_ollama(self.manifest)
        return names.Located(self.path, self.name)


def _found() -> Iterator[tuple[str, str, list[Path], ollama.Manifest | None]]:
    for repository in hub.repositories():
        for name, source, parts in repository.models():
            yield name, source, parts, None
    for _, manifest in sorted(ollama.manifests().items()):
        with suppress(ModelError, OSError):  # nothing that could be run
            yield manifest.name, "ollama", [manifest.model()], manifest


def local_models() -> list[LocalModel]:
    """Lists every model that runs without a download. Uses no network, and opens no model."""
    models = []
    for name, source, parts, manifest in _found():
        with suppress(OSError):  # removed meanwhile
            size = sum(part.stat().st_size for part in parts)
            modified = (manifest.path if manifest else parts[0]).stat().st_mtime
            models.append(LocalModel(name, source, parts[0], size, modified, manifest))
    return models

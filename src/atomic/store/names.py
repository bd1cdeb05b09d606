"""What MODEL means: a path, else a model in Ollama's store, else one on the hub."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import ModelError
from atomic.platform.locks import importing
from atomic.store import files, ollama

_HUB_NAME = re.compile(
    r"(?P<host>(https://)?(hf|huggingface)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>.+))?",
    re.ASCII | re.IGNORECASE,
)
_OLLAMA_NAME = re.compile(r"\w[\w.-]*(:\w[\w.-]*)?|\w[\w.:-]*(/\w[\w.-]*){2}:\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors", ".pt", ".pth", ".json")


class Located(NamedTuple):
    """A model's file, and what an Ollama manifest says about its use."""

    path: Path
    name: str  # as it was given, or as `ollama list` shows it
    system: str = ""  # for chats that have no system message
    messages: tuple[dict[str, str], ...] = ()  # go before every chat
    options: dict[str, Any] = {}  # noqa: RUF012 (defaults, by the library's names)
    context: int | None = None
    lacks_template: bool = False  # Ollama has a template for it, and the GGUF has none

    def __fspath__(self) -> str:
        return str(self.path)


def from_ollama(manifest: ollama.Manifest) -> Located:
    with importing:  # the command line imports this module before it has set NumPy up
        from atomic.store.gguf import GGUF

    path = manifest.model()
    system, messages, options, context, lacks_template = manifest.modelfile()
    if context or lacks_template:
        with suppress(ModelError):  # left for the loader to refuse
            file = GGUF(path)
            lacks_template &= not file.get("tokenizer.chat_template", str, "")
            if context:  # Ollama stops at the trained length too
                context = min(context, file.count(f"{file.architecture}.context_length", context))
    return Located(path, manifest.name, system, messages, options, context, lacks_template)


def _unknown(name: str, known: dict[str, ollama.Manifest]) -> ModelError:
    model = ollama.key(name).rpartition(":")[0]
    if others := [other.name for key, other in known.items() if key.startswith(f"{model}:")]:
        return ModelError(
            f"{name} is not in Ollama's store; use {' or '.join(others)}, "
            f"or run `ollama pull {name}`"
        )
    return ModelError(
        f"{name} does not exist as a file or in Ollama's store; "
        "use a path, a hub name (owner/repo), or a name from `atomic list`"
    )


def locate(name: str | os.PathLike[str]) -> Located:
    """Downloads and converts if need be. A path that is wrong is left for the loader to refuse."""
    if isinstance(name, Located):
        return name
    path = files.as_path(name)
    if not isinstance(name, str) or os.path.lexists(path):
        return Located(path, os.fsdecode(name))
    known = ollama.manifests()
    if manifest := known.get(ollama.key(name)):
        return from_ollama(manifest)
    like_a_file = name.lower().endswith(_FILE_SUFFIXES)
    if hub := _HUB_NAME.fullmatch(name):
        # models/smol is a mistyped path if there is a folder of that name.
        if hub["host"] or hub["tag"] or not (like_a_file or os.path.lexists(path.parent)):
            with importing:
                from atomic.store.hub import path_of

            tag = hub["tag"] or ""
            return Located(path_of(hub["repository"], "" if tag.lower() == "latest" else tag), name)
    elif _OLLAMA_NAME.fullmatch(name) and not like_a_file:
        raise _unknown(name, known)
    return Located(path, name)

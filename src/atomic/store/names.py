"""What MODEL means: a path, else a model in Ollama's store, else one on the hub."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import InputError, ModelError, real_number
from atomic.platform.locks import importing
from atomic.store import files, ollama

_HUB_NAME = re.compile(
    r"(?P<host>(https://)?(hf|huggingface)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>.+))?",
    re.ASCII | re.IGNORECASE,
)
_OLLAMA_NAME = re.compile(r"\w[\w.-]*(:\w[\w.-]*)?|\w[\w.:-]*(/\w[\w.-]*){2}:\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors", ".pt", ".pth", ".json")
_SCALED = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.ASCII | re.DOTALL)

Name = str | os.PathLike[str]
# NAME, "NAME:SCALE" or (NAME, SCALE); or a list of those.
Adapters = Name | tuple[Name, float] | list[Any] | None


class Located(NamedTuple):
    """A model's file, and what an Ollama manifest says about its use."""

    path: Path
    name: str  # as it was given, or as `ollama list` shows it
    system: str = ""  # for chats that have no system message
    messages: tuple[dict[str, str], ...] = ()  # go before every chat
    options: dict[str, Any] = {}  # noqa: RUF012 (defaults, by the library's names)
    context: int | None = None
    lacks_template: bool = False  # Ollama has a template for it, and the GGUF has none
    adapters: tuple[Path, ...] = ()
    draft: Path | None = None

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
    settings = system, messages, options, context, lacks_template
    return Located(path, manifest.name, *settings, manifest.adapters(), manifest.draft())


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


def _repository_and_tag(hub: re.Match[str]) -> tuple[str, str]:
    tag = hub["tag"] or ""
    return hub["repository"], "" if tag.lower() == "latest" else tag


def _hub_name(name: str) -> tuple[str, str] | None:
    """Returns the repository and the tag of a name that is no path."""
    if not (hub := _HUB_NAME.fullmatch(name)):
        return None
    # models/smol is a mistyped path if there is a folder of that name.
    like_a_path = name.lower().endswith(_FILE_SUFFIXES) or os.path.lexists(Path(name).parent)
    if like_a_path and not (hub["host"] or hub["tag"]):
        return None
    return _repository_and_tag(hub)


def on_the_hub(
    name: str, cure: str = "use owner/repo; Ollama's library is for `ollama pull`"
) -> tuple[str, str]:
    """Returns the repository and the tag of a name that must be one on the hub."""
    hub = _HUB_NAME.fullmatch(name)
    like_a_file = name.lower().endswith(_FILE_SUFFIXES) and not (hub and hub["tag"])
    if like_a_file or os.path.isfile(name):  # noqa: PTH113 (Path's can raise)
        raise InputError(f"{name} names a file, and not a model from the hub; {cure}")
    if not hub:
        raise InputError(f"{name} is not a name on huggingface.co; {cure}")
    return _repository_and_tag(hub)


def locate(name: Name) -> Located:
    """Downloads and converts if need be. A path that is wrong is left for the loader to refuse."""
    if isinstance(name, Located):
        return name
    path = files.as_path(name)
    if not isinstance(name, str) or os.path.lexists(path):
        return Located(path, os.fsdecode(name))
    known = ollama.manifests()
    if manifest := known.get(ollama.key(name)):
        return from_ollama(manifest)
    if found := _hub_name(name):
        with importing:
            from atomic.store.hub import path_of

        return Located(path_of(*found), name)
    if _OLLAMA_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        raise _unknown(name, known)
    return Located(path, name)


def _adapter(given: object) -> tuple[Path, float]:
    name, scale = given if isinstance(given, tuple) and len(given) == 2 else (given, 1)
    is_path = os.path.lexists(files.as_path(name))
    if isinstance(given, str) and not is_path and (scaled := _SCALED.fullmatch(given)):
        name, scale = scaled[1], float(scaled[2])
    path, scale = files.as_path(name), real_number("an adapter's scale", scale, -1e6, 1e6)
    if isinstance(name, str) and not os.path.lexists(path) and (found := _hub_name(name)):
        with importing:
            from atomic.store.hub import adapter_path

        path = adapter_path(*found)
    return path, scale


def locate_adapters(lora: Adapters) -> list[tuple[Path, float]]:
    """Returns each adapter's file or folder, and its scale. Downloads if need be."""
    given = [] if lora is None else lora if isinstance(lora, list) else [lora]
    return [_adapter(each) for each in given]

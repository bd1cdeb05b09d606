"""Reads the store that Ollama keeps on this machine.

manifests-v2/HOST/NAMESPACE/MODEL/TAG   JSON: layers, or a manifest for each runner
manifests/HOST/NAMESPACE/MODEL/TAG      the same, from older versions
blobs/sha256-HEX                        layers and inner manifests; the model layer is a GGUF
"""

import json
import operator
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import ModelError
from atomic.store import files

_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_DEFAULT_PREFIX = re.compile(r"(?i)^((registry\.ollama\.ai|ollama\.com)/)?(library/)?")
_LAYER = "application/vnd.ollama.image."
# An embedding layer is ignored by Ollama too, and a draft or a projector changes no reply to text.
_KNOWN_LAYERS = (
    *("model", "adapter", "template", "prompt", "system", "params", "messages"),
    *("license", "embed", "draft", "projector"),
)
_SAME_OPTIONS = (
    *("temperature", "top_p", "min_p", "stop"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
_LIMITS = {"num_predict": "max_tokens", "num_ctx": "context"}  # unset unless positive
_NEUTRAL = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}  # samplers that we lack, when switched off
_NO_EFFECT = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "draft_num_predict"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only"),
    "num_keep",  # for Ollama's way of dropping old tokens
    *("mirostat_tau", "mirostat_eta"),
    *("penalize_newline", "num_gqa", "rope_frequency_base", "rope_frequency_scale"),  # retired
)


class Modelfile(NamedTuple):
    """What a manifest says about the use of its GGUF file."""

    system: str
    messages: tuple[dict[str, str], ...]
    options: dict[str, Any]  # by the library's names
    context: int | None
    has_template: bool


class Manifest(NamedTuple):
    name: str  # as `ollama list` shows it
    path: Path
    store: Path

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        cure = f"run `ollama pull {self.name}`"
        try:
            yield
        except PermissionError as error:
            raise ModelError(f"cannot read {error.filename}; join the group that owns it") from None
        except FileNotFoundError as error:
            raise ModelError(f"{error.filename} is missing; {cure}") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ModelError(f"{self.path} is damaged; {cure}") from None

    def _blob(self, entry: dict[str, Any]) -> Path:
        if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", digest := entry["digest"]):
            raise ValueError
        return self.store / "blobs" / str(digest).replace(":", "-")

    def _read(self) -> Any:
        manifest = json.loads(_text(self.path))
        # Only the runners in use are pulled. llama.cpp's file goes before Ollama's own dialect.
        for runner in ("llamacpp", "ggml"):
            for inner in manifest.get("manifests") or []:
                if inner.get("runner") == runner:
                    with suppress(FileNotFoundError):
                        return (
                            inner if inner.get("layers") else json.loads(_text(self._blob(inner)))
                        )
        return manifest

    def _layers(self) -> list[tuple[str, Path]]:
        layers = self._read().get("layers") or []
        return [(layer["mediaType"].removeprefix(_LAYER), self._blob(layer)) for layer in layers]

    def model(self) -> Path:
        """The GGUF file."""
        with self._parsing():
            blobs = [blob for kind, blob in self._layers() if kind == "model"]
            if len(blobs) != 1:
                form = "in several parts" if blobs else "without a GGUF file (a cloud or MLX model)"
                raise ModelError(f"Ollama keeps {self.name} {form}; use a hub name, owner/repo")
            blobs[0].stat()
        return blobs[0]

    def blobs(self) -> list[Path]:
        with self._parsing():
            return [blob for _, blob in self._layers()]

    def adapters(self) -> tuple[Path, ...]:
        with self._parsing():
            return tuple(blob for kind, blob in self._layers() if kind == "adapter" and blob.stat())

    def draft(self) -> Path | None:
        with self._parsing():
            return dict(self._layers()).get("draft")

    def _refusal(self, what: str) -> ModelError:
        return ModelError(
            f"{self.name} has {what}, which Atomic cannot apply; "
            f"to run the model without its Ollama settings, name its file, {self.model()}"
        )

    def modelfile(self) -> Modelfile:
        """Reads the other layers. Refuses whatever would change a reply and cannot be applied."""
        with self._parsing():
            layers = dict(self._layers())
            if unknown := [kind for kind in layers if kind not in _KNOWN_LAYERS]:
                raise self._refusal(f"the layer {unknown[0]!r:.80}")

            def text(kind: str) -> str:
                return _text(layers[kind]) if kind in layers else ""

            messages = tuple(map(self._message, json.loads(text("messages") or "[]") or ()))
            options = self._options(json.loads(text("params") or "{}") or {})
            context = options.pop("context", None)
            config = self._read().get("config") or {}
            described = json.loads(_text(self._blob(config))) if config.get("digest") else {}
            template = "".join((text("template") or text("prompt")).split())
            is_raw = template in ("", "{{.Prompt}}")
            has_template = bool(described.get("renderer")) or not is_raw
            return Modelfile(text("system"), messages, options, context, has_template)

    def _message(self, message: dict[str, Any]) -> dict[str, str]:
        if more := [key for key in message if key not in ("role", "content") and message[key]]:
            raise self._refusal(f"a message with {more[0]!r:.80}")
        if not isinstance(content := message.get("content") or "", str):
            raise TypeError
        return {"role": message["role"].lower(), "content": content}

    def _options(self, parameters: dict[str, Any]) -> dict[str, Any]:
        options = {}
        for name, value in parameters.items():
            if value is None or name in _NO_EFFECT or _NEUTRAL.get(name) == value:
                continue
            if name in _SAME_OPTIONS:
                options[name] = value
            elif name in _LIMITS:
                options |= {_LIMITS[name]: operator.index(value)} if value > 0 else {}
            elif name == "seed":
                options |= {name: value} if value >= 0 else {}
            elif name == "top_k":
                options[name] = max(value, 0)
            else:
                raise self._refusal(f"the parameter {name:.80} = {value!r:.80}")
        return options


def _text(path: Path) -> str:
    with path.open("rb") as file:
        return files.read_all(file, path, ModelError).decode("utf-8-sig")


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

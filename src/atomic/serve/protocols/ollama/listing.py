"""Models as Ollama describes them."""

import json
import time
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from atomic.chat import sections_of
from atomic.serve.body import Json
from atomic.serve.details import Details
from atomic.serve.models import Served
from atomic.store.gguf import GGUF
from atomic.text import tokenizer_of

_NEVER = 200 * 365 * 86400  # seconds; `ollama ps` shows "Forever" beyond 20 years
# Continue looks for this word in the template, to tell whether it may send a suffix.
_TAKES_SUFFIX = "{#- .Suffix -#}"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _summary(details: Details) -> Json:
    count = details.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": details.architecture,
        "families": [details.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": details.quantization,
    }


def card(served: Served) -> Json:
    details = served.details()
    return {
        "name": served.name,
        "model": served.name,
        "modified_at": timestamp(details.modified),
        "size": details.size,
        "digest": details.digest,
        "details": _summary(details),
    }


def running(served: Served) -> Json:
    """For a loaded model."""
    return {
        "size": served.memory,
        "size_vram": 0,
        "expires_at": timestamp(min(served.expires, time.time() + _NEVER)),
        "context_length": served.model.engine.longest,
    }


@lru_cache(256)
def _capabilities(path: Path, digest: str, template: str) -> tuple[str, ...]:
    """Reads the vocabulary, and no weights. `digest` changes with the file."""
    file = GGUF(path)
    if not (tokenizer := tokenizer_of(file, len(file.get("tokenizer.ggml.tokens", list, [])))):
        return ()
    more = {
        "insert": tokenizer.vocabulary.infill,
        "thinking": sections_of(template, tokenizer).reasoning,
    }
    return ("completion", "tools", *(name for name in more if more[name]))


def description(served: Served) -> Json:
    details, origin = served.details(), served.origin
    able: tuple[str, ...] = ("embedding",)
    if not details.embeds:
        able = _capabilities(served.path, details.digest, details.template)
    presets = {"num_ctx": origin.context} | {
        "num_predict" if name == "max_tokens" else name: value
        for name, value in origin.options.items()
    }
    lines = [
        f"{name} {json.dumps(each, ensure_ascii=False)}"
        for name, value in presets.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None
    ]
    return {
        "modified_at": timestamp(details.modified),
        "details": _summary(details),
        "capabilities": able,
        "template": details.template + _TAKES_SUFFIX * ("insert" in able),
        "system": origin.system,
        "messages": origin.messages,
        "parameters": "\n".join(lines),
        "model_info": {"general.parameter_count": details.parameters} | details.keys,
    }

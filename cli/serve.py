"""Serve models over the HTTP interfaces of OpenAI, Ollama, Anthropic and llama.cpp."""

import argparse
import gc
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from atomic import platform
from atomic.cli import loading, sampling, terminal
from atomic.cli.loading import at_least
from atomic.errors import AtomicError, InputError, needs_extra

if TYPE_CHECKING:
    from atomic import Model
    from atomic.serve.models import Models, Served
    from atomic.serve.remote import Remote
    from atomic.store.names import Located

_NEEDED = ("starlette", "uvicorn", "prometheus_client", "httpx2")
_KEY, _REMOTE_KEY = "ATOMIC_API_KEY", "ATOMIC_ESCALATE_API_KEY"
_DISK_MB = 4096
# The options that make sense for one model alone, by their names in the parsed arguments.
_OF_ONE_MODEL = ("alias", "chat_template_file", "draft", "lora", "window", "escalate_to")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_generation_arguments(parser)
    add = parser.add_argument_group("several models").add_argument
    add("others", nargs="*", metavar="MODEL", help="more of them; each loads on first use")
    add("--all", action="store_true", help="also every model that `atomic list` shows")
    memory = "for the loaded models and their prefix caches; default: what is free"
    add("--max-memory", type=at_least(1), metavar="MB", help=memory)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="127.0.0.1; 0.0.0.0 lets other machines in")
    add("--port", type=at_least(0), default=8080, metavar="N", help="8080; 0 picks a free one")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies; default: its file's")
    add("-np", "--parallel", type=at_least(1), default=8, metavar="N", help="replies at a time: 8")
    add("--max-queue", type=at_least(0), default=128, metavar="N", help="waiting requests: 128")
    tokens = "most tokens in a reply: 32768; -1 is no limit"
    add("-n", "--n-predict", type=at_least(-1), default=32768, metavar="N", help=tokens)
    sampling.add_option(add, "decline_below")
    add("--api-key", metavar="KEY,...", help=f"guards all but /health; default: ${_KEY}")
    add("--allowed-hosts", type=_items, default=[], metavar="NAME,...", help="for the Host header")
    add("--cors-origins", type=_items, default=[], metavar="URL,...", help="pages that may call")
    add = parser.add_argument_group("prompts on disk").add_argument
    add("--cache-dir", metavar="DIR", help="keeps long prompts across restarts; default: none")
    add("--cache-disk", type=at_least(1), metavar="MB", help=f"the most it holds: {_DISK_MB}")
    add = parser.add_argument_group("escalation").add_argument
    add("--escalate-to", metavar="MODEL|URL", help="answers when the model declines or is unsure")
    add("--escalate-model", metavar="NAME", help="to ask for at the URL; default: the request's")
    add(
        "--escalate-below",
        type=loading.number("a number from 0 to 1", lambda value: 0 <= value <= 1),
        metavar="P",
        help="the confidence that counts as unsure; default: that of --decline-below, or else 0.8",
    )


def _is_url(target: str | None) -> bool:
    return bool(target and target.lower().startswith(("http://", "https://")))


def _several(arguments: argparse.Namespace) -> bool:
    return bool(arguments.others or arguments.all)


def _check(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, _NEEDED)):
        raise InputError(needs_extra("the server", "serve"))
    if not arguments.host.strip():
        raise InputError("--host is empty; give an address, such as 127.0.0.1")
    if arguments.port > 65535:
        raise InputError(f"there is no port {arguments.port}; choose one up to 65535")
    if arguments.n_predict == 0:
        raise InputError("-n 0 would leave every reply empty; give a limit, or -1 for none")
    for name in _OF_ONE_MODEL:
        if _several(arguments) and getattr(arguments, name) is not None:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} belongs to one model; leave it out, or serve that one alone")
    if arguments.cache_disk is not None and arguments.cache_dir is None:
        raise InputError("--cache-disk bounds a folder; name one with --cache-dir")
    if arguments.escalate_below is not None and arguments.escalate_to is None:
        raise InputError("--escalate-below needs a larger model; name one with --escalate-to")
    if arguments.escalate_model is not None and not _is_url(arguments.escalate_to):
        raise InputError("--escalate-model names a model at a URL; give the URL with --escalate-to")


def _keys(text: str | None, source: str) -> list[str]:
    """An empty key is most likely an unset shell variable, and must not leave the server open."""
    if text is None:
        return []
    if not (keys := _items(text)) or not all(re.fullmatch("[ -~]+", key) for key in keys):
        raise InputError(f"{source} is empty or not plain ASCII; give a key, or leave it out")
    return keys


def _load(arguments: argparse.Namespace, origin: "Located") -> "Model":
    from atomic.serve.details import details_of
    from atomic.serve.disk_cache import DiskCache

    own = loading.changed(arguments, model=origin)
    if _several(arguments):  # they differ in their trained context, and an encoder has no KV cache
        details = details_of(origin.path)
        own.ctx_size = own.ctx_size and min(own.ctx_size, details.context or own.ctx_size)
        own.kv = "f16" if details.embeds else own.kv
    model = loading.load_for_generation(own, parallel=arguments.parallel)
    if arguments.cache_folder and model.task == "generate":
        model.cache.backing = DiskCache(arguments.cache_folder, model.engine)
    return model


def _served(arguments: argparse.Namespace, name: str, origin: "Located") -> "Served":
    from atomic.models import plan_for
    from atomic.serve.models import Served
    from atomic.store.gguf import GGUF

    load = partial(_load, arguments, origin)
    return Served(name, origin, load, lambda: plan_for(GGUF(origin.path), not arguments.no_pack))


def _named(arguments: argparse.Namespace, given: str | None) -> "Served":
    """Downloads the model if need be. A file goes by its name without the folder and the suffix."""
    from atomic.model import BUNDLED
    from atomic.store.files import as_path
    from atomic.store.names import locate

    origin = locate(BUNDLED if given is None else given)
    name = given if given and not as_path(given).exists() else origin.path.stem
    return _served(arguments, arguments.alias or name, origin)


def _on_this_machine(
    arguments: argparse.Namespace, known: dict[object, "Served"]
) -> Iterator["Served"]:
    """`known` lasts from call to call, since locating one of Ollama's models reads its header."""
    from atomic.store.catalog import local_models

    yield known.setdefault(None, _named(arguments, None))
    for local in local_models():
        with suppress(AtomicError):  # a damaged manifest of Ollama's
            if (version := (local.name, local.path, local.modified)) not in known:
                known[version] = _served(arguments, local.name, local.locate())
            yield known[version]


def _larger(arguments: argparse.Namespace) -> "Served | Remote | None":
    from atomic.serve.remote import Remote

    if (target := arguments.escalate_to) is None:
        return None
    if _is_url(target):
        key = ",".join(_keys(os.environ.get(_REMOTE_KEY) or None, _REMOTE_KEY))
        return Remote(target, arguments.escalate_model, key)
    small_models_own = dict.fromkeys((*_OF_ONE_MODEL, "ctx_size"))
    return _named(loading.changed(arguments, **small_models_own), target)


def _models(arguments: argparse.Namespace) -> "Models":
    from atomic.serve.disk_cache import CacheFolder
    from atomic.serve.models import Models, Served, key_of
    from atomic.store.files import as_path
    from atomic.store.names import locate, locate_adapters

    folder = None
    if arguments.cache_dir is not None:
        folder = CacheFolder(as_path(arguments.cache_dir), (arguments.cache_disk or _DISK_MB) << 20)
    # These are located now, so that loading the model again downloads nothing.
    draft = None if arguments.draft is None else locate(arguments.draft)
    lora = locate_adapters(arguments.lora) or None
    arguments = loading.changed(arguments, draft=draft, lora=lora, cache_folder=folder)
    given = [arguments.model, *arguments.others] if arguments.model or not arguments.all else []
    named = [_named(arguments, name) for name in given]
    keys = [key_of(served.name) for served in named]
    if twice := [served.name for served in named if keys.count(key_of(served.name)) > 1]:
        raise InputError(f"two models are named {twice[0]}; leave one out, or rename its file")
    models = Models(
        named,
        partial(_on_this_machine, arguments, {}) if arguments.all else None,
        (arguments.max_memory or math.inf) * 2**20,
        None if arguments.n_predict == -1 else arguments.n_predict,
        _larger(arguments),
        arguments.escalate_below,
        arguments.decline_below,
    )
    for served in (*named, models.larger):
        if isinstance(served, Served):  # a file that cannot run is refused now
            (models.measure if _several(arguments) else models.preload)(served)
    return models


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    platform.use_one_heap()
    from atomic.serve.access import Access, is_loopback
    from atomic.serve.server import Server, listen, url_of

    keys = _keys(arguments.api_key, "--api-key") or _keys(os.environ.get(_KEY), _KEY)
    origins = [origin.rstrip("/") for origin in arguments.cors_origins]
    access = Access(arguments.host, arguments.allowed_hosts, origins, keys)
    with listen(arguments.host, arguments.port) as listener:
        gc.freeze()  # each unload collects garbage, and need not go through the libraries
        models = _models(arguments)
        server = Server(models, access, arguments.parallel + arguments.max_queue)
        if not keys and not is_loopback(listener.getsockname()[0]):
            terminal.say("note: anyone who can reach this port may use it; set --api-key")
        names = ", ".join(served.name for served in models.listed)
        terminal.say(f"serving {names} on {url_of(listener)}")
        server.run_on(listener)

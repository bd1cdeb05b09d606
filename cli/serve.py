"""Serve a model over an OpenAI-compatible HTTP interface."""

import argparse
import os
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least
from atomic.errors import InputError, needs_extra

if TYPE_CHECKING:
    from atomic.serve.models import Served
    from atomic.serve.remote import Remote

_NEEDED = ("starlette", "uvicorn", "prometheus_client", "httpx2")
_KEY, _REMOTE_KEY = "ATOMIC_API_KEY", "ATOMIC_ESCALATE_API_KEY"


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_generation_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="127.0.0.1; 0.0.0.0 lets other machines in")
    add("--port", type=at_least(0), default=8080, metavar="N", help="8080; 0 picks a free one")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies; default: its file's")
    add("-np", "--parallel", type=at_least(1), default=8, metavar="N", help="replies at a time: 8")
    add("--max-queue", type=at_least(0), default=128, metavar="N", help="waiting requests: 128")
    tokens = "most tokens in a reply: 32768; -1 is no limit"
    add("-n", "--n-predict", type=at_least(-1), default=32768, metavar="N", help=tokens)
    add("--api-key", metavar="KEY,...", help=f"guards all but /health; default: ${_KEY}")
    add("--allowed-hosts", type=_items, default=[], metavar="NAME,...", help="for the Host header")
    add("--cors-origins", type=_items, default=[], metavar="URL,...", help="pages that may call")
    add = parser.add_argument_group("escalation").add_argument
    add("--escalate-to", metavar="MODEL|URL", help="answers when the model declines or is unsure")
    add("--escalate-model", metavar="NAME", help="to ask for at the URL; default: the request's")
    add(
        "--escalate-below",
        type=loading.number("a number from 0 to 1", lambda value: 0 <= value <= 1),
        metavar="P",
        help="unsure means a token less likely than this; 0 escalates only what is declined",
    )


def _is_url(target: str | None) -> bool:
    return bool(target and target.lower().startswith(("http://", "https://")))


def _check(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, _NEEDED)):
        raise InputError(needs_extra("the server", "serve"))
    if not arguments.host.strip():
        raise InputError("--host is empty; give an address, such as 127.0.0.1")
    if arguments.port > 65535:
        raise InputError(f"there is no port {arguments.port}; choose one up to 65535")
    if arguments.n_predict == 0:
        raise InputError("-n 0 would leave every reply empty; give a limit, or -1 for none")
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


def _load(arguments: argparse.Namespace) -> "Served":
    from atomic.serve.models import Served

    model = loading.load_for_generation(arguments, parallel=arguments.parallel)
    model.chat_format  # noqa: B018 (a file with no tokenizer is refused now, not at each request)
    return Served(model, arguments.alias or loading.name_of(model, arguments.model))


def _larger(arguments: argparse.Namespace) -> "Served | Remote | None":
    from atomic.serve.remote import Remote

    if (target := arguments.escalate_to) is None:
        return None
    if _is_url(target):
        key = ",".join(_keys(os.environ.get(_REMOTE_KEY) or None, _REMOTE_KEY))
        return Remote(target, arguments.escalate_model, key)
    small_models_own = dict.fromkeys(("draft", "chat_template_file", "ctx_size", "window", "alias"))
    return _load(loading.changed(arguments, model=target, **small_models_own))


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from atomic.serve.access import Access, is_loopback
    from atomic.serve.confidence import DEFAULT_THRESHOLD
    from atomic.serve.models import Models
    from atomic.serve.server import Server, listen, url_of

    keys = _keys(arguments.api_key, "--api-key") or _keys(os.environ.get(_KEY), _KEY)
    origins = [origin.rstrip("/") for origin in arguments.cors_origins]
    access = Access(arguments.host, arguments.allowed_hosts, origins, keys)
    most_tokens = None if arguments.n_predict == -1 else arguments.n_predict
    threshold = DEFAULT_THRESHOLD if arguments.escalate_below is None else arguments.escalate_below
    with listen(arguments.host, arguments.port) as listener:
        served = _load(arguments)
        models = Models(served, most_tokens, _larger(arguments), threshold)
        server = Server(models, access, arguments.max_queue)
        if not keys and not is_loopback(listener.getsockname()[0]):
            terminal.say("note: anyone who can reach this port may use it; set --api-key")
        terminal.say(f"serving {served.name} on {url_of(listener)}")
        server.run_on(listener)

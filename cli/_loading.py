"""The flags that say how to load a model, and the types of flags."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from atomic.cli import _terminal

if TYPE_CHECKING:
    from atomic import Model


def at_least(low: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if int(text) >= low:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {low}")

    return parse


def add_model(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="a GGUF file, owner/repo[:TYPE] on the hub, or Ollama's name:tag; default: bundled",
    )
    either("-m", "--model", metavar="MODEL", help="the same, as in llama.cpp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "-t", "--threads", type=at_least(1), metavar="N", help="default: the performance cores"
    )
    parser.add_argument(
        "--no-pack",
        action="store_true",
        help="run straight from the mapped file: slower, same results, shared between processes",
    )
    add = parser.add_argument
    add("--kv", type=str.lower, choices=("f16", "q8_0"), default="f16", help="of keys and values")
    add(
        "--window",
        type=at_least(1),
        metavar="N",
        help="attend to the first tokens and the latest N",
    )


def load(name: str | None, arguments: argparse.Namespace, context: int | None) -> "Model":
    from atomic import load
    from atomic.cli import _names

    found = None if name is None else _names.locate(name)
    path = found.path if found else None
    model = load(
        path,
        threads=arguments.threads,
        context=context,
        pack=not arguments.no_pack,
        kv=arguments.kv,
        window=arguments.window,
    )
    if found:
        found.note_template(model._engine.plan.file)
    if model._engine.isa.name == "scalar":
        _terminal.say("note: running on the scalar kernels, many times slower than AVX2 or NEON")
    return model

"""The flags that say how to load a model, and the types of flags."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from atomic.cli import terminal
from atomic.errors import InputError
from atomic.store import files

if TYPE_CHECKING:
    from atomic import Model
    from atomic.store.names import Name


_Number = TypeVar("_Number", int, float)


def _parser_of(
    kind: type[_Number], wanted: str, accepts: Callable[[_Number], bool]
) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        with suppress(ValueError):
            if accepts(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def at_least(low: int) -> Callable[[str], int]:
    return _parser_of(int, f"a whole number of at least {low}", lambda value: value >= low)


def number(wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    return _parser_of(float, wanted, accepts)


def _on_the_hub(name: str) -> str:
    return name if name.startswith(("hf.co/", "huggingface.co/", "https://")) else f"hf.co/{name}"


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # unlike `codecs.lookup`, this also refuses such codecs as base64
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding such as cp1252") from None
    return name


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", type=_encoding, metavar="NAME", help="of text with no BOM; default: UTF-8"
    )


class Once(argparse.Action):
    """In place of an exclusive group, which `parse_intermixed_args` refuses."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: object = None) -> None:
        if namespace.model is not None:
            parser.error(f"two models are named, {namespace.model} and {value}")
        namespace.model = value


class _NoGpu(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: object = None) -> None:
        if value != "0":
            terminal.say(f"note: {flag} has no effect, as every layer runs on the CPU")


def add_model(parser: argparse.ArgumentParser) -> None:
    either = partial(parser.add_argument, action=Once)
    either(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="a GGUF file, owner/repo[:TYPE] on the hub, or Ollama's name:tag; default: bundled",
    )
    either("-m", "--model", metavar="MODEL", help="the same, as in llama.cpp")
    either("-hf", "--hf-repo", dest="model", type=_on_the_hub, metavar="REPO", help="a hub name")


def add_threads(add: Callable[..., object]) -> None:
    add("-t", "--threads", type=at_least(1), metavar="N", help="default: the performance cores")


def add_lora(add: Callable[..., object], verb: str) -> None:
    about = f"{verb} a GGUF adapter or a PEFT folder; may be repeated"
    add("--lora", "--lora-scaled", action="append", metavar="ADAPTER[:SCALE]", help=about)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_threads(add := parser.add_argument)
    add_lora(add, "apply")
    gpu = "-ngl", "--gpu-layers", "--n-gpu-layers"
    add(*gpu, action=_NoGpu, metavar="N", help="no effect; for llama.cpp's command lines")
    mapped = "run straight from the mapped file: slower, same results, shared between processes"
    add("--no-pack", action="store_true", help=mapped)
    add("--kv", type=str.lower, choices=("f16", "q8_0"), default="f16", help="of keys and values")
    add("--window", type=at_least(1), metavar="N", help="attend to the start and the last N tokens")


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that generate text. They get `--encoding` too."""
    add_arguments(parser)
    add_encoding(parser)
    add = parser.add_argument
    add("-c", "--ctx-size", type=at_least(0), metavar="N", help="default: the trained context")
    add("-cram", "--cache-ram", type=at_least(0), metavar="MB", help="for the prefix cache; 512")
    add("--chat-template-file", metavar="FILE", help="a Jinja template, in place of the model's")
    either = parser.add_mutually_exclusive_group().add_argument
    either("-md", "--draft", "--model-draft", metavar="MODEL", help="a drafter, or a smaller model")
    either(
        "--no-speculate", action="store_true", help="verify no draft tokens; the text is the same"
    )


def changed(arguments: argparse.Namespace, **changes: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(arguments) | changes)


def name_of(model: "Model", given: str | None) -> str:
    """Returns its name in responses: a hub or Ollama name as it was given, or else its file's."""
    return (
        given if given and not files.as_path(given).exists() else model.engine.plan.file.path.stem
    )


def load_for_generation(arguments: argparse.Namespace, **more: Any) -> "Model":
    if arguments.chat_template_file is not None:
        path = files.as_path(arguments.chat_template_file)
        more["chat_template"] = files.read_text(path, arguments.encoding)
        if not more["chat_template"].strip():
            raise InputError(f"{path} is empty; name a file with a Jinja chat template")
    if arguments.cache_ram is not None:
        more["cache_bytes"] = arguments.cache_ram << 20
    more |= {"draft": arguments.draft, "speculate": not arguments.no_speculate}
    model = load(arguments.model, arguments, arguments.ctx_size or None, **more)
    if model.drafting and model.drafting.path and not model.drafting.is_named:
        terminal.say(f"note: drafting with {model.drafting.path}")
    return model


def load(
    name: "Name | None", arguments: argparse.Namespace, context: int | None = None, **more: Any
) -> "Model":
    """`more` are further keywords of `atomic.load`."""
    from atomic import load

    model = load(
        name,
        threads=arguments.threads,
        context=context,
        pack=not arguments.no_pack,
        kv=arguments.kv,
        window=arguments.window,
        lora=arguments.lora,
        **more,
    )
    if model.engine.isa.name == "scalar":
        terminal.say("note: running on the scalar kernels, many times slower than AVX2 or NEON")
    return model

"""The flags that say how to generate, made from the table of options."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from atomic.errors import InputError
from atomic.generation import OPTIONS, checked

_METAVARS = {int: "N", float: "X", list: "TEXT"}


def value_of(name: str, text: str) -> Any:
    """Returns the checked value of a numeric option, given as text. None is the default."""
    value: Any = text  # for the check to refuse
    for kind in (float, int):
        with suppress(ValueError):
            value = kind(text)
    return checked({name: OPTIONS[name].minus_one if value == -1 else value}).get(name)


def _parse(name: str, text: str) -> Any:
    try:
        return value_of(name, text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix(f"{name} ")) from None


def add_option(add: Callable[..., object], name: str) -> None:
    option = OPTIONS[name]
    how: dict[str, Any] = (
        {"action": "append"} if option.kind is list else {"type": partial(_parse, name)}
    )
    default = ""
    if option.default not in (None, ()):
        of_file = "the file's, or " * bool(option.gguf)
        default = f"; default: {of_file}{option.default:g}"
    metavar = _METAVARS[option.kind]
    add(*option.flags, dest=name, metavar=metavar, help=option.help + default, **how)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    for name, option in OPTIONS.items():
        if option.flags:
            add_option(add, name)


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the options that were given, checked before a model is loaded."""
    return checked({name: getattr(arguments, name, None) for name in OPTIONS})

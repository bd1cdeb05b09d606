"""The flags that say how to generate."""

import argparse
from typing import TYPE_CHECKING, cast

from atomic.cli.loading import at_least

if TYPE_CHECKING:
    from atomic.generation.sampling import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    add("-n", "--n-predict", dest="max_tokens", type=at_least(-1), metavar="N", help="most tokens")
    add("-r", "--reverse-prompt", "--stop", dest="stop", action="append", help="end at this text")
    add("-s", "--seed", type=at_least(-1), metavar="N", help="default: a random one")
    add(
        "--temp",
        "--temperature",
        dest="temperature",
        type=float,
        metavar="T",
        help="0.8, or the file's; 0 is greedy",
    )
    add("--top-k", type=at_least(0), metavar="K", help="40; 0 is off")
    add("--top-p", type=float, metavar="P", help="0.95; 1 is off")
    add("--min-p", type=float, metavar="P", help="0.05; 0 is off")
    add("--repeat-penalty", type=float, metavar="X", help="1 (off)")
    add("--presence-penalty", type=float, metavar="X", help="0 (off)")
    add("--frequency-penalty", type=float, metavar="X", help="0 (off)")
    add("--repeat-last-n", type=at_least(-1), metavar="N", help="tokens penalized: 64; -1 is all")


def options_of(arguments: argparse.Namespace) -> "Options":
    from atomic.generation.sampling import Options, SamplingParams

    options = {name: getattr(arguments, name, None) for name in Options.__annotations__}
    for name in ("max_tokens", "seed"):
        if options[name] == -1:  # llama.cpp's spelling of the default
            options[name] = None
    SamplingParams.of(checked := cast("Options", options))  # before a model is loaded
    return checked

"""Turn a checkpoint into a GGUF file."""

import argparse
import os

from atomic import _files
from atomic._errors import InputError
from atomic.cli import _terminal

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a checkpoint folder, a weights file, a hub name, or random:SHAPE",
    )
    add("-o", "--outfile", required=True, metavar="OUT.gguf")
    add("--type", "--outtype", type=str.lower, choices=TYPES, default="q8_0", help="default: q8_0")
    add("--verify", action="store_true", help="compare the result's logits with PyTorch's")


def main(arguments: argparse.Namespace) -> None:
    from atomic.convert._conversion import convert

    if arguments.outfile.endswith(os.sep):
        raise InputError(f"{arguments.outfile} names a folder; give -o the name of a file")
    output = _files.as_path(arguments.outfile)
    with _terminal.progress_bar() as progress:
        divergence = convert(arguments.source, output, arguments.type, arguments.verify, progress)
    size = _terminal.megabytes(output.stat().st_size)
    _terminal.say(f"wrote and loaded {output}: {size}, {arguments.type.upper()}")
    if divergence:
        print(
            f"against PyTorch on {divergence.rows} tokens: "
            f"KL divergence {divergence.kl:.3g}, top-1 agreement {divergence.top1:.1%}"
        )

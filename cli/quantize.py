"""Make a GGUF file smaller."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from atomic.cli import terminal
from atomic.cli.loading import add_encoding, add_threads, at_least, number
from atomic.convert.quantize.mixes import ALIASES, MIXES
from atomic.convert.quantize.request import DEFAULT_CHUNKS, LEAST_CHUNKS, Request
from atomic.errors import InputError
from atomic.store import files

if TYPE_CHECKING:
    from atomic.convert.quantize.job import Report

_MOST_CHUNKS = 4096


def _mix(text: str) -> str:
    return ALIASES.get(text.lower(), text.lower())


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 200MB or 1.5GiB")
    power = " kmg".index(found[2] or " ")
    return max(1, round(float(found[1]) * (1024 if found[3] else 1000) ** power))


def add_request_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = parser.add_argument
    add("-o", "--outfile", required=True, metavar="OUT.gguf")
    one = parser.add_mutually_exclusive_group(required=not default).add_argument
    one(
        "--type",
        "--outtype",
        type=_mix,
        choices=MIXES,
        metavar="T",
        help=", ".join(MIXES) + (f"; default: {default}" if default else ""),
    )
    one(
        "--bits",
        type=number("a number of bits up to 32", lambda bits: 0 < bits <= 32),
        metavar="X",
        help="for each weight, at most; each tensor's type follows its measured sensitivity",
    )
    one("--size", type=_size, help="the same for the file's size, such as 200MB")
    add("--calibrate", metavar="TEXT", help="a text file to round for, or `self`: the model's own")
    add_encoding(parser)
    add(
        "--chunks",
        type=at_least(LEAST_CHUNKS),
        metavar="N",
        help=f"of 256 tokens to calibrate on, at most; {DEFAULT_CHUNKS}",
    )
    add("--rotate", action="store_true", help="spread outliers first; for 2 and 3 bits")
    add_threads(add)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GGUF file or name; best in F16 or BF16")
    add_request_arguments(parser)
    parser.add_argument("--json", action="store_true")


def output_path(arguments: argparse.Namespace) -> Path:
    if arguments.outfile.endswith(os.sep):
        raise InputError(f"{arguments.outfile} names a folder; give -o the name of a file")
    return files.as_path(arguments.outfile)


def request_of(arguments: argparse.Namespace, default: str | None = None) -> Request:
    text, sized = arguments.calibrate, arguments.bits or arguments.size
    if text is None and not sized and arguments.chunks:
        raise InputError("--chunks counts calibration text; add --calibrate TEXT, or leave it out")
    if (arguments.chunks or 0) > _MOST_CHUNKS:
        raise InputError(f"--chunks is too large; give at most {_MOST_CHUNKS}")
    request = Request(
        None if sized else arguments.type or default,
        arguments.bits,
        arguments.size,
        None if text is None else "self" if text.lower() == "self" else files.as_path(text),
        arguments.chunks or DEFAULT_CHUNKS,
        arguments.rotate,
        arguments.threads,
        arguments.encoding,
    )
    if request.text and request.mix and "q" not in request.mix:
        raise InputError(f"{request.mix} loses nothing to calibrate for; leave out --calibrate")
    if isinstance(request.text, Path) and not os.path.exists(request.text):  # noqa: PTH110
        raise InputError(f"{request.text} does not exist; check the path")
    return request


def show(output: Path, report: "Report", as_json: bool = False) -> None:
    terminal.say(f"wrote and loaded {output}")
    if report.needs_atomic:
        terminal.say("note: its tied output is rotated, so other engines will refuse it")
    divergence = report.divergence
    if as_json:
        result = {"bytes": report.size, "bits_per_weight": report.bits, "types": report.shares}
        result |= report.agreement or {
            "kl_divergence": divergence.kl,
            "top1_agreement": divergence.top1,
            "tokens": divergence.rows,
        }
        result["needs_atomic"] = report.needs_atomic
        print(json.dumps(result, indent=2))
        return
    types = (f"{name} {share:.0%}" for name, share in report.shares.items() if share >= 0.005)
    losses = [[k.replace("_", " "), f"{v:.5f}"] for k, v in (report.agreement or {}).items()] or [
        ["KL divergence", f"{divergence.kl:.4g}"],
        ["top-1 agreement", f"{divergence.top1:.1%}"],
        ["held-out tokens", f"{divergence.rows:,}"],
    ]
    terminal.print_table(
        [
            ["size", terminal.megabytes(report.size)],
            ["bits a weight", f"{report.bits:.2f}"],
            ["types", ", ".join(types)],
            *losses,
        ]
    )


def main(arguments: argparse.Namespace) -> None:
    from atomic.convert.quantize.job import quantize
    from atomic.store import names

    output, request = output_path(arguments), request_of(arguments)
    source = names.locate(arguments.model).path
    with terminal.progress_bar(terminal.PATIENCE) as progress:
        report = quantize(source, output, request, progress)
    show(output, report, arguments.json)

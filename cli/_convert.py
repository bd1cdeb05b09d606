"""Turn a checkpoint into a GGUF file."""

import argparse

from atomic.cli import _quantize, _terminal

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1")  # written at once, by plain rounding
_DEFAULT = "q8_0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a checkpoint folder, a weights file, a hub name, or random:SHAPE",
    )
    _quantize.add_request_arguments(parser, _DEFAULT)
    add("--verify", action="store_true", help="compare the result's logits with PyTorch's")


def main(arguments: argparse.Namespace) -> None:
    from atomic.convert._conversion import convert, convert_and_quantize

    output, request = _quantize.output_path(arguments), _quantize.request_of(arguments, _DEFAULT)
    source, verify, report = arguments.source, arguments.verify, None
    with _terminal.progress_bar() as progress:
        if request.mix in TYPES and not (request.text or request.rotate):
            divergence = convert(source, output, request.mix, verify, progress)
            written = f"{_terminal.megabytes(output.stat().st_size)}, {request.mix.upper()}"
        else:
            divergence, report = convert_and_quantize(source, output, request, verify, progress)
    if report:
        _quantize.show(output, report)
    else:
        _terminal.say(f"wrote and loaded {output}: {written}")
    if divergence:
        print(
            f"against PyTorch on {divergence.rows} tokens: "
            f"KL divergence {divergence.kl:.3g}, top-1 agreement {divergence.top1:.1%}"
        )

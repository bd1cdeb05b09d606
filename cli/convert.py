"""Turn a checkpoint into a GGUF file."""

import argparse

from atomic.cli import loading, quantize, terminal

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1")  # written at once, by plain rounding
_DEFAULT = "q8_0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a checkpoint folder, a weights file, a hub name, a PEFT folder, or random:SHAPE",
    )
    quantize.add_request_arguments(parser, _DEFAULT)
    loading.add_lora(add, "merge")
    add("--verify", action="store_true", help="compare the result's logits with PyTorch's")


def main(arguments: argparse.Namespace) -> None:
    from atomic.convert.conversion import convert, convert_and_quantize

    output, request = quantize.output_path(arguments), quantize.request_of(arguments, _DEFAULT)
    source, verify, lora, report = arguments.source, arguments.verify, arguments.lora, None
    with terminal.progress_bar() as progress:
        if request.mix in TYPES and not (request.text or request.rotate):
            divergence = convert(source, output, request.mix, verify, progress, lora)
            written = f"{terminal.megabytes(output.stat().st_size)}, {request.mix.upper()}"
        else:
            divergence, report = convert_and_quantize(
                source, output, request, verify, progress, lora
            )
    if report:
        quantize.show(output, report)
    else:
        terminal.say(f"wrote and loaded {output}: {written}")
    if divergence:
        print(
            f"against PyTorch on {divergence.rows} tokens: "
            f"KL divergence {divergence.kl:.3g}, top-1 agreement {divergence.top1:.1%}"
        )

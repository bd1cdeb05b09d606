"""Perplexity on a text, and divergence from a base model."""

import argparse
import math

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least
from atomic.store import files

_LINES = {
    "perplexity": ("perplexity", ",.4f"),
    "base_perplexity": ("base perplexity", ",.4f"),
    "kl_divergence": ("KL divergence", ".4g"),
    "top1_agreement": ("top-1 agreement", ".2%"),
    "tokens": ("tokens scored", ","),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_encoding(parser)
    add = parser.add_argument
    add("-f", "--file", required=True, help="the text")
    add("-c", "--ctx-size", type=at_least(3), default=512, metavar="N", help="chunk length; 512")
    add("--chunks", type=at_least(1), metavar="N", help="stop after so many chunks")
    add("--base", metavar="F16.gguf", help="also give KL divergence and top-1 agreement")


def measure(arguments: argparse.Namespace) -> dict[str, float]:
    from atomic.bench.perplexity import chunks_of, evaluate

    text = files.read_text(files.as_path(arguments.file), arguments.encoding, math.inf)
    context = arguments.ctx_size
    model = loading.load(arguments.model, arguments, context)
    plain = loading.changed(arguments, lora=None)
    base = None if arguments.base is None else loading.load(arguments.base, plain, context)
    chunks = chunks_of(model, text, context, arguments.chunks)
    with terminal.progress_bar() as progress:
        return evaluate(model, base, chunks, progress) | {"chunks": len(chunks), "context": context}


def show(result: dict[str, float]) -> None:
    terminal.print_table(
        [[name, format(result[key], how)] for key, (name, how) in _LINES.items() if key in result]
    )

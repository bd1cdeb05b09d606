"""Associative recall. With no MODEL, trains an ATOMIC model and a transformer to compare."""

import argparse
from dataclasses import replace
from typing import Any

from atomic.cli import loading, terminal, train
from atomic.cli.loading import at_least
from atomic.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sequences", type=at_least(1), default=50, metavar="N", help="at each distance; 50")
    add("--steps", type=at_least(1), metavar="N", help="of training; default: the mqar recipe's")


def _trained_alike(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    train.require_torch("training models to compare")
    import tempfile
    from pathlib import Path

    from atomic import platform
    from atomic.bench import recall
    from atomic.train import run
    from atomic.train.settings import RECIPES, TrainingConfig

    settings = TrainingConfig(**RECIPES["mqar"])
    settings = replace(settings, steps=arguments.steps or settings.steps)
    threads = arguments.threads or platform.default_threads()
    with tempfile.TemporaryDirectory() as folder, train.progress_display() as listener:
        result = run.train(Path(folder), settings, listener, threads)
        assert result
        model = loading.load(str(result.model), arguments)
        ours = recall.of_model(model, arguments.sequences)
        parameters, theirs = recall.of_transformer(settings, listener, threads, arguments.sequences)
    return [
        {"model": "ATOMIC", "parameters": result.parameters, "recall": ours},
        {"model": "transformer", "parameters": parameters, "recall": theirs},
    ]


def measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    from atomic.bench import recall

    if arguments.model is None:
        return _trained_alike(arguments)
    if arguments.steps:
        raise InputError("a MODEL is tested as it is; leave out --steps")
    model = loading.load(arguments.model, arguments)
    return [{"model": arguments.model, "recall": recall.of_model(model, arguments.sequences)}]


def show(results: list[dict[str, Any]]) -> None:
    from atomic.train.mqar import FAR, LENGTH, PAIRS

    heading = ["model", "parameters", f"{PAIRS} pairs in {LENGTH}", f"{FAR:,} away"]
    rows = [
        [
            result["model"],
            f"{result['parameters']:,}" if "parameters" in result else "-",
            *(f"{share:.2%}" for share in result["recall"].values()),
        ]
        for result in results
    ]
    terminal.print_table([heading, *rows], right_from=1)

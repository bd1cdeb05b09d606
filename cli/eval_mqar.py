"""Associative recall. With no MODEL, trains an ATOMIC model and a transformer to compare."""

import argparse
import json
from dataclasses import replace
from typing import Any

from atomic.cli import loading, terminal, train
from atomic.cli.loading import at_least
from atomic.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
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
        model = loading.load(str(result.model), arguments, None)
        ours = recall.of_model(model, arguments.sequences)
        parameters, theirs = recall.of_transformer(settings, listener, threads, arguments.sequences)
    return [
        {"model": "ATOMIC", "parameters": result.parameters, "recall": ours},
        {"model": "transformer", "parameters": parameters, "recall": theirs},
    ]


def main(arguments: argparse.Namespace) -> None:
    from atomic.bench import recall
    from atomic.train.mqar import LENGTH, PAIRS

    if arguments.model is None:
        results = _trained_alike(arguments)
    elif arguments.steps:
        raise InputError("a MODEL is tested as it is; leave out --steps")
    else:
        model = loading.load(arguments.model, arguments, None)
        results = [
            {"model": arguments.model, "recall": recall.of_model(model, arguments.sequences)}
        ]
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    heading = ["model", "parameters", f"{PAIRS} pairs in {LENGTH}", f"{recall.GAPS['far']:,} away"]
    rows = [
        [
            result["model"],
            f"{result['parameters']:,}" if "parameters" in result else "-",
            *(f"{share:.2%}" for share in result["recall"].values()),
        ]
        for result in results
    ]
    terminal.print_table([heading, *rows], right_from=1)

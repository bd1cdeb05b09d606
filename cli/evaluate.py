"""Measure a model's quality."""

import argparse
import json

from atomic.cli import eval_mqar, eval_perplexity, eval_reasoning, loading

# Each has `add_arguments(parser)`, `measure(arguments)`, which returns the JSON, and `show(it)`.
_MEASURES = {"perplexity": eval_perplexity, "reasoning": eval_reasoning, "mqar": eval_mqar}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measures = parser.add_subparsers(metavar="MEASURE", required=True)
    for name, module in _MEASURES.items():
        measure = measures.add_parser(name, help=module.__doc__, description=module.__doc__)
        loading.add_arguments(measure)
        module.add_arguments(measure)
        measure.add_argument("--json", action="store_true")
        measure.set_defaults(module=module)


def main(arguments: argparse.Namespace) -> None:
    result = arguments.module.measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        arguments.module.show(result)

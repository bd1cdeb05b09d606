"""Measure a model's quality."""

import argparse

from atomic.cli import eval_mqar, eval_perplexity, eval_reasoning

_MEASURES = {"perplexity": eval_perplexity, "reasoning": eval_reasoning, "mqar": eval_mqar}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measures = parser.add_subparsers(metavar="MEASURE", required=True)
    for name, module in _MEASURES.items():
        measure = measures.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(measure)
        measure.add_argument("--json", action="store_true")
        measure.set_defaults(measure=module.main)


def main(arguments: argparse.Namespace) -> None:
    arguments.measure(arguments)

"""Run EleutherAI's lm-eval, with `--model atomic` among its models."""

import argparse
import sys
from importlib.util import find_spec

from atomic.errors import InputError, needs_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # no word is a flag of ours, `--help` included
    parser.add_argument("words", nargs="*", default=[], metavar="ARGUMENT", help="as for lm-eval")


def main(arguments: argparse.Namespace) -> None:
    if not find_spec("lm_eval"):
        raise InputError(needs_extra("this command", "lm-eval"))
    # The harness loads no plug-ins, so the model can be registered only from its own process.
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model

    from atomic.bench.lm_eval import AtomicLM

    register_model("atomic")(AtomicLM)
    sys.argv = ["lm-eval", *arguments.words]
    try:
        cli_evaluate()
    except ValueError as error:  # how it refuses an unknown task or a missing flag
        raise InputError(" ".join(str(error).split())) from None

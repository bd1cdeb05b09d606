"""The command line, a file for each subcommand. Its Python names are internal.

Subcommands import what they need when they run, so that starting any one of them is quick.
"""

import sys

from atomic.cli import program

__all__: list[str] = []


def _main() -> int:
    return program.execute(sys.argv[1:])


def _run_main() -> int:
    """`atomic-run MODEL` is `atomic run MODEL`, and `atomic-run bench` is `atomic bench`."""
    words = sys.argv[1:]
    return program.execute(
        words if words and words[0] in (*program.COMMANDS, "--version") else ["run", *words]
    )


def _convert_main() -> int:
    return program.execute(["convert", *sys.argv[1:]])

"""Remove a downloaded model, and free its disk space."""

import argparse

from atomic.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from `atomic list`")


def main(arguments: argparse.Namespace) -> None:
    from atomic.store import disk

    # A wrong name is refused before anything is removed.
    for target in dict.fromkeys([disk.target_of(name) for name in arguments.models]):
        terminal.say(
            f"removed {target.name}, which frees {terminal.megabytes(disk.remove(target))}"
        )

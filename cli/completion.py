"""Print a script that lets a shell complete commands, flags and files."""

import argparse

from atomic.cli.program import Parser, module_of, parser_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"))


def main(arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(parser_of(), arguments.shell))
    for name in ("run", "convert"):
        module_of(name).add_arguments(parser := Parser(prog=f"atomic-{name}"))
        print(shtab.complete(parser, arguments.shell))

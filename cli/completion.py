"""Print a script that lets a shell complete commands, flags and files."""

import argparse
from typing import Any

from atomic.cli import loading, run
from atomic.cli.program import Parser, module_of, parser_of


class _Value(argparse.Action):
    """Offers files for a value that is free text, since most of those are paths."""

    def __init__(self, **settings: Any) -> None:
        import shtab

        super().__init__(**settings)
        if not (self.choices or self.type):
            self.complete = shtab.FILE


class _Described(Parser):
    """A parser for shtab to read. It cannot parse."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for action in (None, "append", loading.Once, run.Single):
            self.register("action", action, _Value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"))


def main(arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(parser_of(_Described), arguments.shell))
    for name in ("run", "convert"):
        module_of(name).add_arguments(parser := _Described(prog=f"atomic-{name}"))
        print(shtab.complete(parser, arguments.shell))

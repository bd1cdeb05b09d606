"""Print a script that lets a shell complete commands, flags and files."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"))


def _offer_files(parser: argparse.ArgumentParser, files: object) -> None:
    """For every value that is free text, since most of those are paths."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _offer_files(command, files)
        elif action.nargs != 0 and not action.choices and not action.type:
            vars(action)["complete"] = files


def main(arguments: argparse.Namespace) -> None:
    import shtab

    from atomic.cli.program import parser_of

    for parser in (parser_of(), parser_of("run"), parser_of("convert")):
        _offer_files(parser, shtab.FILE)
        print(shtab.complete(parser, arguments.shell))

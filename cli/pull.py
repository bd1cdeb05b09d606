"""Download a model from the hub, or bring it up to date."""

import argparse

from atomic.cli import terminal
from atomic.store import names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="owner/repo[:TYPE] on the hub")


def main(arguments: argparse.Namespace) -> None:
    from atomic.store import hub

    for repository, tag in [names.on_the_hub(name) for name in arguments.models]:
        pulled = hub.open_repository(repository).pull(tag)
        state = "is up to date" if pulled.was_current else "is ready"
        terminal.say(f"{pulled.name} {state}: {pulled.path}")

"""List the models on this machine."""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from atomic.cli import terminal
from atomic.errors import ModelError
from atomic.store import hub, ollama


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with each file's path")


def _models() -> Iterator[tuple[str | None, str, list[Path]]]:
    """The name to type, the source and the parts of each."""
    from atomic.model import BUNDLED

    if BUNDLED.is_file():
        yield None, "bundled", [BUNDLED]
    for repository in hub.repositories():
        yield from repository.models()
    for _, manifest in sorted(ollama.manifests().items()):
        with suppress(ModelError, OSError):  # nothing that could be run
            yield manifest.name, "ollama", [manifest.model()]


def main(arguments: argparse.Namespace) -> None:
    models = [
        (name, source, sum(part.stat().st_size for part in parts), str(parts[0]))
        for name, source, parts in _models()
    ]
    if arguments.json:
        keys = ("name", "source", "bytes", "path")
        print(json.dumps([dict(zip(keys, model, strict=True)) for model in models], indent=2))
    elif models:
        rows = [
            (name or "(no MODEL)", source, terminal.megabytes(size))
            for name, source, size, _ in models
        ]
        terminal.print_table([("name", "source", "size"), *rows], right_from=2)
    else:
        terminal.say("no models yet; try `atomic run HuggingFaceTB/SmolLM2-135M-Instruct`")

"""List the models on this machine."""

import argparse
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from atomic.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with each file's path")


def _entry(
    name: str | None, source: str, size: int, on_disk: int, path: Path, modified: float
) -> dict[str, Any]:
    when = datetime.fromtimestamp(modified).astimezone().isoformat(timespec="seconds")
    sizes = {"bytes": size, "disk_bytes": on_disk}
    return {"name": name, "source": source, **sizes, "path": str(path), "modified": when}


def _entries() -> Iterator[dict[str, Any]]:
    from atomic.model import BUNDLED
    from atomic.store import catalog, disk, drafters

    if BUNDLED.is_file():
        status = BUNDLED.stat()
        yield _entry(None, "bundled", status.st_size, status.st_size, BUNDLED, status.st_mtime)
    models = catalog.local_models()
    for model, on_disk in zip(models, disk.bytes_of(models), strict=True):
        yield _entry(model.name, model.source, model.size, on_disk, model.path, model.modified)
    for name, path in drafters.by_name().items():
        status = path.stat()
        yield _entry(name, "drafter", status.st_size, status.st_size, path, status.st_mtime)


def main(arguments: argparse.Namespace) -> None:
    from atomic.store import disk

    entries = list(_entries())
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    rows = [
        (
            *(each["name"] or "(no MODEL)", each["source"], each["modified"][:10]),
            *map(terminal.megabytes, (each["bytes"], each["disk_bytes"])),
        )
        for each in entries
    ]
    if rows:
        terminal.print_table([("name", "source", "modified", "size", "on disk"), *rows], 3)
    else:
        terminal.say("no models yet; try `atomic pull HuggingFaceTB/SmolLM2-135M-Instruct`")
    for name, size in disk.unfinished():
        cure = f"pull it again to go on, or run `atomic rm {name}`"
        terminal.say(
            f"note: an unfinished download of {name} has {terminal.megabytes(size)}; {cure}"
        )

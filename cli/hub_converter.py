"""The process that converts a checkpoint for `store.hub`: SOURCE OUTPUT TYPE.

Each warning, and an error, is a line of JSON on stdout: [class, message].
"""

import json
import os
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import NoReturn

from atomic.cli import terminal
from atomic.errors import AtomicError, Notice


def _end(number: int, _frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)  # unwinds, so that temporary files are removed


def _end_with_stdin() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main(source: str, output: str, type_name: str) -> None:
    reports, sys.stdout = sys.stdout, sys.stderr

    def report(kind: type, message: object) -> None:
        print(json.dumps([kind.__name__, str(message)]), file=reports, flush=True)

    signal.signal(signal.SIGTERM, _end)
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    warnings.showwarning = lambda message, *_, **__: report(Notice, message)
    from atomic.convert.conversion import convert

    try:
        with terminal.progress_bar() as progress:
            convert(source, Path(output), type_name, progress=progress)
    except AtomicError as error:
        report(type(error), error)


if __name__ == "__main__":
    _main(*sys.argv[1:])

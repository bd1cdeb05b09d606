"""Parses the command line, and turns whatever goes wrong into one line and an exit status."""

import argparse
import gc
import importlib
import io
import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from atomic import __version__, platform
from atomic.cli import terminal
from atomic.errors import AtomicError, InputError

# Each command's module has a docstring, `add_arguments(parser)` and `main(arguments)`.
COMMANDS = {
    "run": "run",
    "serve": "serve",
    "convert": "convert",
    "quantize": "quantize",
    "train": "train",
    "batch": "batch",
    "embed": "embed",
    "bench": "bench",
    "eval": "evaluate",
    "lm-eval": "lm_eval",
    "info": "info",
    "list": "listing",
    "pull": "pull",
    "rm": "remove",
    "completion": "completion",
}

_BAD_INPUT = 2
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A later flag could make an abbreviation ambiguous, and so break a script.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.say(record.getMessage())


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"atomic.cli.{COMMANDS[command]}")


def parser_of(kind: type[Parser] = Parser) -> Parser:
    """Returns the parser of `atomic`, with every command."""
    parser = kind(prog="atomic", description="Runs small language models on a CPU.")
    parser.add_argument("--version", action="version", version=f"atomic {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = module_of(name)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """Imports only the chosen command, if there is one."""
    if not words or words[0] not in COMMANDS:
        return parser_of().parse_args(words)
    module = module_of(name := words[0])
    module.add_arguments(parser := Parser(prog=f"atomic {name}", description=module.__doc__))
    parser.set_defaults(main=module.main)
    # In `batch MODEL -t 1 IN`, plain parsing would take the optional MODEL for IN.
    intermixed = name in ("batch", "run", "serve")
    return (parser.parse_intermixed_args if intermixed else parser.parse_args)(words[1:])


def _end_on_signal(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # unwinds, so that temporary files are removed


def _set_up_process() -> None:
    gc.set_threshold(100_000)  # imports and the vocabulary make many objects, and no garbage
    # NumPy's BLAS would start a spinning thread on every core, and nothing here uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The hub's client reads these as it is imported.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for number in platform.ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _end_on_signal)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    platform.set_up_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: terminal.say(f"note: {message}")
    logger = logging.getLogger("atomic")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_Say()], False


def execute(words: list[str]) -> int:
    _set_up_process()
    try:
        arguments = _parse(words)
        arguments.main(arguments)
        sys.stdout.flush()
    except AtomicError as error:
        terminal.say(f"error: {error}")
        return _BAD_INPUT
    except MemoryError:
        terminal.say("error: out of memory; use a smaller model or input, or --no-pack")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        terminal.abandon(sys.stdout)
        return _BROKEN_PIPE
    except OSError as error:
        terminal.abandon(sys.stdout)
        where = error.filename or "the output"
        terminal.say(f"error: {where}: {error.strerror}; check the path and the free space")
        return _BAD_INPUT
    return 0

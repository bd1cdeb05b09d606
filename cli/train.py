"""Train an ATOMIC model, or a drafter for any model, on this CPU."""

import argparse
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from atomic.cli import convert, terminal
from atomic.cli.loading import add_encoding, add_threads, at_least, number
from atomic.errors import InputError, needs_extra
from atomic.store import files
from atomic.train.settings import (
    DEFAULT_STEPS,
    PRESETS,
    QAT_TYPES,
    RECIPES,
    TASKS,
    Shape,
    TrainingConfig,
)

if TYPE_CHECKING:
    from atomic.train.run import Listener, Status

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_TWO_BIT_ROW = 256
LOG_SECONDS = 10  # between lines, where there is no terminal for a bar


def duration(text: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(s|m|min|h|)", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 20m or 1.5h")
    return float(found[1]) * _SECONDS_IN[found[2]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--out", required=True, metavar="FOLDER", help="a run that it holds is resumed")
    add("--draft-for", metavar="MODEL", help="train a drafter that speeds this model up")
    add(
        "--from",
        dest="start",
        metavar="MODEL",
        help="an ATOMIC checkpoint or GGUF file to go on from",
    )
    add("--recipe", type=str.lower, choices=RECIPES, help="a set of the flags below")
    add("--preset", type=str.lower, choices=PRESETS, help="the model's shape; default: nano")
    add("--vocab-size", type=at_least(512), metavar="N", help="at most; default: the preset's")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--type", type=str.lower, choices=convert.TYPES, help="of the GGUF file; q8_0")
    either(
        "--qat", type=str.lower, choices=QAT_TYPES, help="train the quantized weights themselves"
    )

    either = parser.add_argument_group("data").add_mutually_exclusive_group().add_argument
    either("--task", type=str.lower, choices=TASKS, help="generated questions; default: reasoning")
    either("--data", nargs="+", action="extend", metavar="FILE", help="text or JSONL files")
    add_encoding(parser)

    add = parser.add_argument_group("budget").add_argument
    add("--steps", type=at_least(1), metavar="N", help=f"default without --time: {DEFAULT_STEPS}")
    add("--time", dest="seconds", type=duration, metavar="T", help="such as 90s, 20m or 1.5h")
    add("--save-every", dest="checkpoint_seconds", type=duration, metavar="T", help="60s")

    add = parser.add_argument_group("optimization").add_argument
    positive = number("a positive number", lambda x: 0 < x < 1e30)
    share = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
    add("--lr", dest="learning_rate", type=positive, metavar="X", help="the peak rate; 0.005")
    add("--batch-tokens", type=at_least(1), metavar="N", help="in a step, over all processes; 4096")
    add("-c", "--context", type=at_least(2), metavar="N", help="longest sequence from --data; 512")
    add("-s", "--seed", type=at_least(0), metavar="N", help="0")
    add("--precision", type=str.lower, choices=("auto", "bf16", "f32"), help="of activations")
    add_threads(add)
    add("--teacher", metavar="MODEL", help="an ATOMIC checkpoint or GGUF file to distil")
    add("--teacher-weight", type=share, metavar="W", help="its share of the loss; 0.5")


def require_torch(purpose: str) -> None:
    if not find_spec("torch"):
        raise InputError(needs_extra(purpose, "train"))


def _for_two_bits(shape: Shape) -> Shape:
    if (shape.d_model | shape.n_heads * shape.d_head) % _TWO_BIT_ROW:
        terminal.say(
            f"note: 2-bit rows are a multiple of {_TWO_BIT_ROW} wide, so this model's are stored "
            "in 4.5 bits; --preset micro or base has such rows"
        )
        return shape
    return shape._replace(d_ffn=shape.d_ffn + -shape.d_ffn % _TWO_BIT_ROW)


def _settings(arguments: argparse.Namespace) -> TrainingConfig:
    settings = TrainingConfig(**RECIPES.get(arguments.recipe, {}))
    if arguments.steps or arguments.seconds:
        settings = replace(settings, steps=None, seconds=None)
    shape = PRESETS.get(arguments.preset, settings.shape)
    if arguments.qat == "ternary":
        shape = _for_two_bits(shape)
    given = {field.name: getattr(arguments, field.name, None) for field in fields(TrainingConfig)}
    given["shape"] = shape._replace(vocab_size=arguments.vocab_size or shape.vocab_size)
    given["new_vocabulary"] = bool(arguments.start and arguments.vocab_size)
    if arguments.teacher and arguments.vocab_size:
        raise InputError("a student takes its teacher's vocabulary; leave out --vocab-size")
    if arguments.encoding and not arguments.data:
        raise InputError("--encoding has no file to decode; add --data FILE")
    if arguments.teacher_weight is not None and not arguments.teacher:
        raise InputError("--teacher-weight has no teacher to weigh; add --teacher MODEL")
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


@contextmanager
def progress_display() -> Iterator["Listener"]:
    """A bar on a terminal, and otherwise a line now and then. Figures are of the latest steps."""
    from atomic.train.run import Listener

    recent: list[Status] = []
    shown_at = -math.inf

    def step(status: "Status") -> None:
        nonlocal shown_at
        recent.append(status)
        pause = 0.5 if sys.stderr.isatty() else LOG_SECONDS
        if len(recent) < 2 or (time.monotonic() - shown_at < pause and status.progress < 1):
            return
        loss = sum(each.loss for each in recent[1:]) / len(recent[1:])
        speed = (status.tokens - recent[0].tokens) / (status.seconds - recent[0].seconds)
        line = f"step {status.step:,} | loss {loss:.4f} | {speed:,.0f} tok/s"
        bar(line, round(1000 * status.progress), 1000)
        if not sys.stderr.isatty():
            terminal.say(f"{status.progress:4.0%} | {line}")
        recent[:], shown_at = [status], time.monotonic()

    with terminal.progress_bar() as bar:
        yield Listener(terminal.say, step)


def main(arguments: argparse.Namespace) -> None:
    if arguments.draft_for is not None:
        from atomic.cli import train_drafter

        train_drafter.main(arguments)
        return
    settings = _settings(arguments)
    require_torch("training")
    from atomic import platform
    from atomic.train.run import train

    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun's, on this machine
    with progress_display() as listener:
        result = train(
            files.as_path(arguments.out),
            settings,
            listener,
            arguments.threads or max(1, platform.default_threads() // neighbours),
            [files.as_path(name) for name in arguments.data or ()],
            None if arguments.teacher is None else files.as_path(arguments.teacher),
            arguments.type or "q8_0",
            None if arguments.start is None else files.as_path(arguments.start),
        )
    if result:
        loss = result.held_out_loss
        terminal.say(
            f"trained for {result.steps:,} steps, {result.tokens:,} tokens, {result.seconds:,.0f} s"
            + ("" if loss is None else f"; held-out loss {loss:.4f}")
        )
        terminal.say(f"wrote {result.model}: {terminal.megabytes(result.model.stat().st_size)}")

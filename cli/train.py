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
from pathlib import Path
from typing import TYPE_CHECKING

from atomic.cli import convert, terminal
from atomic.cli.loading import add_encoding, add_threads, at_least, number
from atomic.errors import InputError, needs_extra
from atomic.store import files
from atomic.train.settings import (
    DEFAULT_REPLAY,
    DEFAULT_STEPS,
    FINE_TUNING,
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
        help="go on from an ATOMIC run's folder, checkpoint or GGUF file, or from: bundled",
    )
    add("--recipe", type=str.lower, choices=RECIPES, help="a set of the flags below")
    add("--preset", type=str.lower, choices=PRESETS, help="the model's shape; default: nano")
    add("--vocab-size", type=at_least(512), metavar="N", help="at most; default: the preset's")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--type", type=str.lower, choices=convert.TYPES, help="of the GGUF file; q8_0")
    either(
        "--qat", type=str.lower, choices=QAT_TYPES, help="train the quantized weights themselves"
    )

    add = parser.add_argument_group("data").add_argument
    add("--task", type=str.lower, choices=TASKS, help="generated questions; default: reasoning")
    add("--data", nargs="+", action="extend", metavar="FILE", help="text or JSONL files")
    add(
        "--hold-out",
        type=number("a number from 0 to 0.5", lambda x: 0 <= x <= 0.5),
        metavar="SHARE",
        help="of --data, to measure overfitting on; default: 0.1, down to 0.02 for large files",
    )
    add(
        "--replay",
        type=number("a number from 0 to 0.95", lambda x: 0 <= x <= 0.95),
        metavar="SHARE",
        help=f"of --task beside --from and --data; {DEFAULT_REPLAY} for a model trained on it",
    )
    add_encoding(parser)

    add = parser.add_argument_group("budget").add_argument
    steps = f"default without --time: {DEFAULT_STEPS}, or fewer for --from with small --data"
    add("--steps", type=at_least(1), metavar="N", help=steps)
    add("--time", dest="seconds", type=duration, metavar="T", help="such as 90s, 20m or 1.5h")
    add("--save-every", dest="checkpoint_seconds", type=duration, metavar="T", help="60s")

    add = parser.add_argument_group("optimization").add_argument
    positive = number("a positive number", lambda x: 0 < x < 1e30)
    share = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
    rate = f"the peak rate; 0.005, or {FINE_TUNING['learning_rate']} for --from with --data"
    add("--lr", dest="learning_rate", type=positive, metavar="X", help=rate)
    batch = f"in a step, over all processes; 4096, or {FINE_TUNING['batch_tokens']} likewise"
    add("--batch-tokens", type=at_least(1), metavar="N", help=batch)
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


def _refuse_contradictions(arguments: argparse.Namespace, fine_tuning: bool) -> None:
    if arguments.start is not None and arguments.preset:
        raise InputError("the model of --from has its own shape; leave out --preset")
    if arguments.task and arguments.data and not fine_tuning:
        raise InputError("--task is not allowed with --data, except to replay it; add --from MODEL")
    if arguments.replay is not None and not fine_tuning:
        raise InputError("--replay is for teaching a trained model; use it with --from and --data")
    if arguments.replay == 0 and arguments.task:
        raise InputError("--replay 0 replays no task; leave out --task")
    if arguments.hold_out is not None and not arguments.data:
        raise InputError("--hold-out has no file to split; add --data FILE")
    if arguments.teacher and arguments.vocab_size:
        raise InputError("a student takes its teacher's vocabulary; leave out --vocab-size")
    if arguments.encoding and not arguments.data:
        raise InputError("--encoding has no file to decode; add --data FILE")
    if arguments.teacher_weight is not None and not arguments.teacher:
        raise InputError("--teacher-weight has no teacher to weigh; add --teacher MODEL")


def _settings(arguments: argparse.Namespace) -> TrainingConfig:
    fine_tuning = arguments.start is not None and bool(arguments.data)
    _refuse_contradictions(arguments, fine_tuning)
    usual = FINE_TUNING if fine_tuning else {}
    settings = TrainingConfig(**usual | RECIPES.get(arguments.recipe, {}))
    if fine_tuning and arguments.task:
        settings = replace(settings, replay=DEFAULT_REPLAY)
    if arguments.steps or arguments.seconds:
        settings = replace(settings, steps=None, seconds=None)
    shape = PRESETS.get(arguments.preset, settings.shape)
    if arguments.qat == "ternary" and arguments.start is None:
        shape = _for_two_bits(shape)
    given = {field.name: getattr(arguments, field.name, None) for field in fields(TrainingConfig)}
    given["shape"] = shape._replace(vocab_size=arguments.vocab_size or shape.vocab_size)
    given["new_vocabulary"] = bool(arguments.start and arguments.vocab_size)
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


def _start_path(name: str) -> Path:
    from atomic.model import BUNDLED

    # Whatever the current folder holds, so that `--from bundled -o bundled` resumes.
    return BUNDLED if name == "bundled" else files.as_path(name)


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
        held_out = "" if status.held_out_loss is None else f" | held-out {status.held_out_loss:.4f}"
        line = f"step {status.step:,} | loss {loss:.4f}{held_out} | {speed:,.0f} tok/s"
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
            None if arguments.start is None else _start_path(arguments.start),
        )
    if result:
        losses = {"training": result.training_loss, "held-out": result.held_out_loss}
        terminal.say(
            f"trained for {result.steps:,} steps, {result.tokens:,} tokens, {result.seconds:,.0f} s"
            + "".join(f"; {name} loss {x:.4f}" for name, x in losses.items() if x is not None)
        )
        terminal.say(f"wrote {result.model}: {terminal.megabytes(result.model.stat().st_size)}")

"""`atomic train --draft-for MODEL`."""

import argparse
import math
import os
import sys
import time

from atomic import platform
from atomic.cli import terminal
from atomic.cli.train import LOG_SECONDS, require_torch
from atomic.errors import InputError
from atomic.store import files

_FOR_MODELS_ONLY = {
    "start": "--from",
    "replay": "--replay",
    "hold_out": "--hold-out",
    "recipe": "--recipe",
    "preset": "--preset",
    "vocab_size": "--vocab-size",
    "type": "--type",
    "qat": "--qat",
    "task": "--task",
    "steps": "--steps",
    "learning_rate": "--lr",
    "batch_tokens": "--batch-tokens",
    "context": "--context",
    "teacher": "--teacher",
    "teacher_weight": "--teacher-weight",
}


def main(arguments: argparse.Namespace) -> None:
    for name, flag in _FOR_MODELS_ONLY.items():
        if getattr(arguments, name) is not None:
            raise InputError(f"{flag} does not apply to a drafter; leave it out")
    if arguments.encoding and not arguments.data:
        raise InputError("--encoding has no file to decode; add --data FILE")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("a drafter trains in one process; run the command without torchrun")
    require_torch("training")
    from atomic.train.drafter import run

    settings = run.Settings(
        arguments.seconds,
        arguments.checkpoint_seconds or 60,
        arguments.seed or 0,
        arguments.precision or "auto",
        arguments.threads or platform.default_threads(),
    )
    data, shown_at = [files.as_path(name) for name in arguments.data or ()], -math.inf

    def report(line: str, share: float) -> None:
        nonlocal shown_at
        bar(line, round(1000 * min(1, share)), 1000)
        if not sys.stderr.isatty() and time.monotonic() - shown_at >= LOG_SECONDS:
            terminal.say(f"{min(1, share):4.0%} | {line}")
            shown_at = time.monotonic()

    with terminal.progress_bar() as bar:
        folder = files.as_path(arguments.out)
        result = run.train(arguments.draft_for, folder, settings, report, data, arguments.encoding)
    terminal.say(
        f"trained for {result.steps:,} steps on {result.tokens:,} tokens, {result.seconds:,.0f} s"
    )
    terminal.say(f"wrote {result.path}: {terminal.megabytes(result.path.stat().st_size)}")
    if result.kept:
        terminal.say(f"the model now finds it without a flag, as {result.kept}")
    for name, (questions, overall, lowest, highest) in result.gains.items():
        spread = f"{questions} new questions, from {lowest:.2f}x to {highest:.2f}x"
        on = spread if questions > 1 else "one new question"
        terminal.say(f"decoding with {name}, against --no-speculate: {overall:.2f}x on {on}")

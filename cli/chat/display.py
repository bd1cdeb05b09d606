"""Runs a generation and shows it: drawn on a terminal, as plain text, or as JSON."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from atomic import platform
from atomic.chat.reasoning import DECLINED, Reply, join
from atomic.cli import terminal
from atomic.generation.generation import Generation, Statistics

_GENERAL_MODEL = (
    "note: this model knows only school arithmetic, lists and logic. For a general one, run "
    "`atomic run HuggingFaceTB/SmolLM2-135M-Instruct`"
)


class _Writer(Protocol):
    def add(self, piece: Reply) -> None: ...

    def close(self) -> None: ...


class _Plain:
    """In a pipe, stdout gets the answer alone and stderr the scratchpad."""

    def __init__(self) -> None:
        self._scratchpad = sys.stdout if sys.stdout.isatty() else sys.stderr
        self._last: Reply | None = None

    def add(self, piece: Reply) -> None:
        if piece.reasoning:
            terminal.write(self._scratchpad, piece.reasoning, terminal.REASONING)
        else:
            if self._last and self._last.reasoning:
                terminal.write(self._scratchpad, "\n\n")
            terminal.write(sys.stdout, piece.text)
        self._last = piece

    def close(self) -> None:
        if self._last:
            terminal.write(self._scratchpad if self._last.reasoning else sys.stdout, "\n")


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Gives a function that raises for an earlier Ctrl-C, so that no frame is left half drawn."""
    pressed = False

    def check() -> None:
        if pressed:
            raise KeyboardInterrupt

    def note(*_: object) -> None:
        nonlocal pressed
        check()  # a second press does not wait
        pressed = True

    with ExitStack() as undo:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
        yield check


def _run(generation: Generation, take: Callable[[Reply], None], hidden: bool = False) -> None:
    """With a bar while a long prompt is read, and a word while a `hidden` scratchpad is written."""
    figures = generation.statistics
    with _deferred_interrupt() as check, ExitStack() as waiting:
        bar = waiting.enter_context(terminal.progress_bar(terminal.PATIENCE))
        bar("reading", 0, figures.prompt_tokens)
        announce = hidden and terminal.has_colour(sys.stderr)

        def on_pass() -> None:
            check()
            if generation.reading:
                reused = figures.reused_tokens
                bar("reading", figures.read_tokens - reused, figures.prompt_tokens - reused)

        generation.on_pass = on_pass
        for piece in generation:
            if not (hidden and piece.reasoning):
                waiting.close()
            elif announce:
                waiting.close()
                terminal.write(sys.stderr, "thinking...", terminal.DIM)
                waiting.callback(print, "\r\x1b[2K", end="", file=sys.stderr, flush=True)
                announce = False
            take(piece)


def read(generation: Generation) -> None:
    """Shows only the progress."""
    _run(generation, lambda _: None)


def _summary(figures: Statistics) -> str:
    if sys.stderr.isatty():
        parts = [f"{figures.speed:,.1f} tok/s"] * (figures.tokens > 1) + [
            f"first token {figures.first_token_seconds:,.2f} s",
            f"{figures.reused_tokens:,} of {figures.prompt_tokens:,} tokens reused",
            f"state {terminal.megabytes(figures.state_bytes)}",
        ]
        return " | ".join(parts)
    line = f"prompt: {figures.prompt_tokens:,} tokens, {figures.prompt_speed:,.0f} tok/s"
    line += f" | reply: {figures.tokens:,} tokens"
    return line + f", {figures.speed:,.1f} tok/s" * (figures.tokens > 1)


def _as_json(generation: Generation, reply: Reply) -> str:
    figures = generation.statistics
    result = {
        "reasoning": reply.reasoning,
        "answer": reply.text,
        "ending": generation.ending,
        "prompt_tokens": figures.prompt_tokens,
        "reused_tokens": figures.reused_tokens,
        "reply_tokens": figures.tokens,
        "reasoning_tokens": figures.reasoning_tokens,
        "first_token_seconds": figures.first_token_seconds,
        "reply_seconds": figures.seconds,
        "prompt_tok_s": figures.prompt_speed,
        "reply_tok_s": figures.speed,
        "state_bytes": figures.state_bytes,
    }
    return json.dumps(result)


@dataclass
class Display:
    context_full: str  # what to say when that ends a reply
    scratchpad: bool = True
    verbatim: bool = False  # the text is not Markdown
    as_json: bool = False
    latest: Statistics | None = None
    drawing_seconds: float = 0  # of the latest reply

    def _stream(self, generation: Generation, shown: list[Reply]) -> None:
        with ExitStack() as stack:
            writer: _Writer = _Plain()
            if terminal.has_colour(sys.stdout) and not self.verbatim:
                from atomic.cli.chat.screen import Screen

                writer = Screen()
                # An echoed key would move the cursor from under the rows that are being drawn.
                stack.enter_context(platform.no_echo(sys.stdout.fileno()))
            stack.callback(writer.close)

            def take(piece: Reply) -> None:
                started = time.perf_counter()
                shown.append(piece)
                if self.scratchpad or not piece.reasoning:
                    writer.add(piece)
                self.drawing_seconds += time.perf_counter() - started

            _run(generation, take, hidden=not self.scratchpad)

    def show(self, generation: Generation, shown: list[Reply]) -> None:
        self.latest, self.drawing_seconds = generation.statistics, 0
        if self.as_json:
            _run(generation, shown.append)
            print(_as_json(generation, join(shown)))
        else:
            self._stream(generation, shown)
        if "".join(piece.text for piece in shown if piece._tagged) == DECLINED:
            terminal.say(_GENERAL_MODEL)
        if generation.ending == "context":
            terminal.say(f"note: {self.context_full}")
        elif generation.ending == "max_tokens" and shown and not join(shown).text:
            terminal.say("note: the reply ended in the scratchpad; raise -n, or use --think-budget")
        if generation.statistics.tokens and not self.as_json:
            terminal.say(_summary(generation.statistics), terminal.DIM)

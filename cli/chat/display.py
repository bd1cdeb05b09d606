"""Shows a reply's events as they come: drawn on a terminal, as plain text, or as JSON."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from atomic import platform
from atomic.chat import DECLINED
from atomic.cli import terminal
from atomic.generation import (
    NOTES,
    End,
    Failure,
    Job,
    Progress,
    Reasoning,
    Reply,
    Text,
    Usage,
    reply_of,
)

if TYPE_CHECKING:
    from atomic.cli.chat.screen import Screen

Piece = Reasoning | Text

_NARROW = "this model knows only school arithmetic, lists and logic"
_UNSURE = "this model was not sure of its answer"
_GENERAL_MODEL = "For a general one, run `atomic run HuggingFaceTB/SmolLM2-135M-Instruct`"


class _Plain:
    """In a pipe, stdout gets the answer alone and stderr the scratchpad."""

    def __init__(self) -> None:
        self._scratchpad = sys.stdout if sys.stdout.isatty() else sys.stderr
        self._last: Piece | None = None

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Reasoning):
            terminal.write(self._scratchpad, piece.text, terminal.REASONING)
        else:
            if isinstance(self._last, Reasoning):
                terminal.write(self._scratchpad, "\n\n")
            terminal.write(sys.stdout, piece.text)
        self._last = piece

    def close(self) -> None:
        if self._last:
            terminal.write(sys.stdout if isinstance(self._last, Text) else self._scratchpad, "\n")


@contextmanager
def _watching_signals() -> Iterator[Callable[[], None]]:
    """Gives a function that raises for a signal that came earlier.

    On a terminal the first Ctrl-C waits for it, so that no frame is left half drawn. Other signals
    raise at once, and again in that function, since a library's C code may drop an exception.
    """
    received: list[int] = []
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, *platform.ENDING_SIGNALS)
        if callable(handler := signal.getsignal(number))
    }

    def check() -> None:
        for number in received[-1:]:
            handlers[number](number, None)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        if received != [signal.SIGINT] or not sys.stdout.isatty():
            check()

    with ExitStack() as undo:
        for number, handler in handlers.items():
            undo.callback(signal.signal, number, handler)
            signal.signal(number, note)
        yield check
    if received != [signal.SIGINT]:  # which was meant for a reply that has ended
        check()


def _run(job: Job, take: Callable[[Piece], None], hidden: bool = False) -> End:
    """Runs one reply, with a bar during a long prefill and a word during a `hidden` scratchpad."""
    with job, _watching_signals() as check, ExitStack() as waiting:
        bar = waiting.enter_context(terminal.progress_bar(terminal.PATIENCE))
        bar("reading", 0, 1)
        announce = hidden and terminal.has_colour(sys.stderr)
        while True:
            check()  # after every pass, whether or not it shows anything
            for _, event in job.take():
                if isinstance(event, End):
                    return event
                if isinstance(event, Failure):
                    raise event.error
                if isinstance(event, Progress):
                    bar("reading", event.done, event.total)
                elif isinstance(event, Piece):
                    if isinstance(event, Text) or not hidden:
                        waiting.close()
                    elif announce:
                        waiting.close()
                        terminal.write(sys.stderr, "thinking...", terminal.DIM)
                        waiting.callback(print, "\r\x1b[2K", end="", file=sys.stderr, flush=True)
                        announce = False
                    take(event)


def prefill(job: Job) -> None:
    """Shows only the progress."""
    _run(job, lambda _: None)


def _summary(usage: Usage) -> str:
    speed = [f"{usage.decode_speed:,.1f} tok/s"] * (usage.completion_tokens > 1)
    if sys.stderr.isatty():
        parts = [
            f"first token {usage.first_token_seconds:,.2f} s",
            f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} tokens reused",
            f"state {terminal.megabytes(usage.state_bytes)}",
        ]
        return " | ".join(speed + parts)
    line = f"prompt: {usage.prompt_tokens:,} tokens, {usage.prefill_speed:,.0f} tok/s"
    return ", ".join([f"{line} | reply: {usage.completion_tokens:,} tokens", *speed])


def _as_json(reply: Reply, end: End) -> str:
    usage = end.usage
    result = {
        "reasoning": reply.reasoning,
        "answer": reply.text,
        "ending": end.cause,
        "prompt_tokens": usage.prompt_tokens,
        "reused_tokens": usage.cached_tokens,
        "reply_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "first_token_seconds": usage.first_token_seconds,
        "reply_seconds": usage.decode_seconds,
        "prompt_tok_s": usage.prefill_speed,
        "reply_tok_s": usage.decode_speed,
        "state_bytes": usage.state_bytes,
    }
    return json.dumps(result)


@dataclass
class Display:
    scratchpad: bool = True
    verbatim: bool = False  # the text is not Markdown
    as_json: bool = False
    tagged: bool = False  # the model puts a short answer between tags
    context_full: str = NOTES["context"]  # what to say when that ends a reply
    latest: End | None = None
    unanswered: bool = False  # the latest reply ended before it had an answer to give
    drawing_seconds: float = 0  # of the latest reply

    def _stream(self, job: Job, shown: list[Piece]) -> End:
        with ExitStack() as stack:
            writer: _Plain | Screen = _Plain()
            if terminal.has_colour(sys.stdout) and not self.verbatim:
                from atomic.cli.chat import screen

                writer = screen.Screen(self.tagged)
                # An echoed key would move the cursor from under the rows that are being drawn.
                stack.enter_context(platform.no_echo(sys.stdout.fileno()))
            stack.callback(writer.close)

            def take(piece: Piece) -> None:
                started = time.perf_counter()
                shown.append(piece)
                if self.scratchpad or isinstance(piece, Text):
                    writer.add(piece)
                self.drawing_seconds += time.perf_counter() - started

            return _run(job, take, hidden=not self.scratchpad)

    def show(self, job: Job, shown: list[Piece]) -> None:
        """Runs a job of one reply, and adds to `shown` each piece as it comes."""
        self.latest, self.drawing_seconds = None, 0
        end = self.latest = _run(job, shown.append) if self.as_json else self._stream(job, shown)
        reply = reply_of(shown)
        cut = end.finish_reason == "length" and end.usage.reasoning_tokens > 0 and not reply.text
        dropped = bool(end.withheld) and end.cause != "turn"  # since a limit cut it short
        unfit = bool(end.withheld) and end.finish_reason == "length"  # also for a schema or grammar
        self.unanswered = cut or unfit or end.cause == "no_answer"
        if self.as_json:
            print(_as_json(reply, end))
        if self.tagged and reply.text == DECLINED and not dropped:
            terminal.say(f"note: {_UNSURE if end.withheld else _NARROW}. {_GENERAL_MODEL}")
        elif end.withheld and not dropped:
            terminal.say(f"note: {_UNSURE}; --decline-below 0 shows it")
        if end.cause == "context":
            terminal.say(f"note: {self.context_full}")
        elif end.cause == "no_answer":
            terminal.say(f"error: {NOTES[end.cause]}")
        elif cut:
            terminal.say("error: the reply ended in the scratchpad, with no answer; raise -n")
        elif dropped:
            terminal.say("error: the reply was cut off before the end of its answer; raise -n")
        if end.usage.completion_tokens and not self.as_json:
            terminal.say(_summary(end.usage), terminal.DIM)

"""Answer a prompt, or chat."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from atomic import _files
from atomic._errors import InputError
from atomic._text.reply import DECLINED
from atomic.cli import _loading, _options, _terminal

if TYPE_CHECKING:
    from atomic import Model, Reply
    from atomic._generation import Generation
    from atomic._sampling import Settings

_GENERAL_MODEL = (
    "note: this model knows only school arithmetic, lists and logic. For a general one, run "
    "`atomic run HuggingFaceTB/SmolLM2-135M-Instruct`"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _loading.add_generation_arguments(parser)
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("-p", "--prompt", metavar="TEXT", help="default: piped input, or a chat on a terminal")
    prompt("-f", "--file", help="read the prompt from a file")
    add = parser.add_argument
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    _options.add_arguments(parser)


def _prompt(arguments: argparse.Namespace) -> str | None:
    """None asks for a chat."""
    if arguments.prompt is not None:
        text: str = arguments.prompt
    elif arguments.file is not None:
        text = _files.read_text(_files.as_path(arguments.file)).removesuffix("\n")
    elif sys.stdin.isatty():
        if not arguments.raw:
            return None
        text = ""
    else:
        text = _files.decode_text(sys.stdin.buffer.read(), "the input").removesuffix("\n")
    if not (text if arguments.raw else text.strip()):
        raise InputError("the prompt is empty; give one with -p TEXT or -f FILE")
    return text


def _show(pieces: Iterable["Reply"], shown: list["Reply"]) -> None:
    """Streams a reply. In a pipe, stdout gets the answer alone and stderr the scratchpad."""
    scratchpad = sys.stdout if sys.stdout.isatty() else sys.stderr
    thinking = False
    try:
        for piece in pieces:
            shown.append(piece)
            if piece.reasoning:
                _terminal.write(scratchpad, piece.reasoning, _terminal.REASONING)
            else:
                _terminal.write(scratchpad, "\n\n" if thinking else "")
                _terminal.write(sys.stdout, piece.text, _terminal.ANSWER if piece._tagged else "")
            thinking = bool(piece.reasoning)
    finally:
        if shown:
            _terminal.write(scratchpad if thinking else sys.stdout, "\n")
    if "".join(piece.text for piece in shown if piece._tagged) == DECLINED:
        _terminal.say(_GENERAL_MODEL)


def _report(generation: "Generation") -> None:
    from atomic._generation import CONTEXT_FULL

    if generation.ending == "context":
        _terminal.say(f"note: {CONTEXT_FULL}")
    if (figures := generation.statistics).tokens:
        line = f"prompt: {figures.prompt_tokens:,} tokens, {figures.prompt_speed:,.0f} tok/s"
        line += f" | reply: {figures.tokens:,} tokens"
        if figures.tokens > 1:
            line += f", {figures.speed:,.1f} tok/s"
        _terminal.say(line, _terminal.DIM)


def _chat(model: "Model", settings: "Settings") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing, and lines of any length)

    _terminal.say("Ctrl-C ends a reply; Ctrl-D leaves.", _terminal.DIM)
    messages: list[dict[str, str]] = []
    while True:
        try:
            question = {"role": "user", "content": input("> ")}
        except EOFError:
            print()
            return
        except UnicodeDecodeError:
            _terminal.say("error: that line is not valid text; set the terminal to UTF-8")
            continue
        if not question["content"].strip():
            continue
        shown: list[Reply] = []
        try:
            generation = model._answer([*messages, question], settings)
            _show(generation, shown)
            _report(generation)
        except InputError as error:
            _terminal.say(f"error: {error}")
        except KeyboardInterrupt:
            _terminal.say("(interrupted)", _terminal.DIM)
        if shown:
            messages += [question, {"role": "assistant", "content": "".join(p.text for p in shown)}]


def main(arguments: argparse.Namespace) -> None:
    options, prompt = _options.options_of(arguments), _prompt(arguments)
    model = _loading.load_for_generation(arguments.model, arguments)
    settings = model._settings(options)
    if prompt is None:
        _chat(model, settings)
        return
    if arguments.raw:
        generation = model._continue(prompt, settings)
    else:
        messages = [{"role": "user", "content": prompt}]
        generation = model._answer(messages, settings)
    _show(generation, [])
    _report(generation)

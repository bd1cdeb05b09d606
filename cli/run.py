"""Answer a prompt, or chat."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, sampling, terminal
from atomic.cli.chat import piped
from atomic.errors import InputError
from atomic.store import files

if TYPE_CHECKING:
    from atomic import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_generation_arguments(parser)
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("-p", "--prompt", metavar="TEXT", help="default: piped input, or a chat on a terminal")
    prompt("-f", "--file", help="read the prompt from a file")
    add = parser.add_argument
    add(
        "--stdin",
        action=argparse.BooleanOptionalAction,
        help="wait for piped input to put before the prompt, or leave it unread",
    )
    add("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    add("--session", metavar="FILE", help="keep the messages and the state here between runs")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--think", dest="scratchpad", choices=("show", "hide", "off"), default="show", help="show")
    add("--think-budget", type=loading.at_least(-1), metavar="N", help="most scratchpad tokens")
    add("--json", action="store_true", help="print the reasoning, answer, counts and timings")
    add("-j", "--json-schema", dest="schema", help="the answer fits this: JSON, or a file of it")
    sampling.add_arguments(parser)


def _schema(given: str) -> Any:
    inline = given.lstrip().startswith("{")
    try:
        return json.loads(given if inline else files.read_text(files.as_path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        name = "the schema" if inline else given
        raise InputError(f"{name} is not valid JSON ({error}); correct it") from None


def _prompt(arguments: argparse.Namespace) -> tuple[str, str] | None:
    """A piped document and the text to follow it, either perhaps empty. None asks for a chat."""
    wanted: bool | None = arguments.stdin
    text: str = arguments.prompt or ""
    if arguments.file is not None:
        text = files.read_text(files.as_path(arguments.file)).removesuffix("\n")
    elif wanted is None:
        wanted = not sys.stdin.isatty() if arguments.prompt is None else piped.is_offered(text)
    asked = wanted or arguments.prompt is not None or arguments.file is not None
    if not (asked or arguments.raw or arguments.json) and sys.stdin.isatty():
        return None
    document = piped.text() if wanted else ""
    if not (document + text if arguments.raw else (document + text).strip()):
        raise InputError("the prompt is empty; give one with -p TEXT or -f FILE")
    return (document if document.strip() else "", text) if text else ("", document)


def _load(arguments: argparse.Namespace) -> "Model":
    from atomic.runtime.engine import on_packing

    with terminal.progress_bar(terminal.PATIENCE) as bar:
        on_packing.set(lambda done, total: bar("loading", done, total))
        model = loading.load_for_generation(arguments.model, arguments)
        on_packing.set(None)
        if arguments.session is not None:
            _ = model.engine.plan.file.digest  # slow for a large file, and a session needs it
    return model


def main(arguments: argparse.Namespace) -> None:
    from atomic.cli.chat.branch import joined
    from atomic.cli.chat.conversation import Conversation
    from atomic.cli.chat.display import Display
    from atomic.generation.generation import CONTEXT_FULL

    chatty = (arguments.session, arguments.system_prompt, arguments.think_budget)
    if arguments.raw and (chatty != (None, None, None) or arguments.scratchpad != "show"):
        raise InputError("--raw has no messages; leave it out, or --session, -sys and --think")
    arguments.think = False if arguments.scratchpad == "off" else None
    arguments.think_budget = None if arguments.think_budget == -1 else arguments.think_budget
    arguments.json_schema = None if arguments.schema is None else _schema(arguments.schema)
    session = None if arguments.session is None else files.as_path(arguments.session)
    options, prompt = sampling.options_of(arguments), _prompt(arguments)

    model = _load(arguments)
    settings = model._settings(options)
    verbatim = arguments.raw or settings.json_schema is not None
    output = Display(CONTEXT_FULL, arguments.scratchpad == "show", verbatim, arguments.json)
    if prompt and arguments.raw:
        output.show(model._continue(joined(*prompt), settings), [])
        return
    conversation = Conversation(model, settings, session)
    if arguments.system_prompt not in (None, conversation.branch.system):
        conversation.set_system(arguments.system_prompt)
    if prompt:
        conversation.ask(prompt[1], output.show, prompt[0])
    else:
        from atomic.cli.chat.loop import chat

        chat(conversation, output)

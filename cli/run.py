"""Answer a prompt, or chat."""

import argparse
import json
import os
import sys
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, sampling, terminal
from atomic.cli.chat import piped
from atomic.errors import InputError
from atomic.store import files
from atomic.text import checked_text

if TYPE_CHECKING:
    from atomic import Model

_NO_ANSWER = 1  # the exit status


class Single(argparse.Action):
    """For a text that would be lost if a second one took its place."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: object = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice; join the two into one")
        setattr(namespace, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_generation_arguments(parser)
    parser.add_argument("words", nargs="*", metavar="PROMPT", help="as -p, after a MODEL")
    prompt = partial(parser.add_mutually_exclusive_group().add_argument, action=Single)
    prompt("-p", "--prompt", metavar="TEXT", help="default: piped input, or a chat on a terminal")
    prompt("-f", "--file", help="read the prompt from a file")
    add = parser.add_argument
    add(
        "--stdin",
        action=argparse.BooleanOptionalAction,
        help="put standard input before the prompt; default: if it is a pipe or a file",
    )
    add("-sys", "--system-prompt", action=Single, metavar="TEXT", help="the system message")
    add("--session", metavar="FILE", help="keep the messages and the state here between runs")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--think", dest="scratchpad", choices=("show", "hide", "off"), default="show", help="show")
    add("--json", action="store_true", help="print the reasoning, answer, counts and timings")
    shape = partial(parser.add_mutually_exclusive_group().add_argument, action=Single)
    shape("-j", "--json-schema", dest="schema", help="the answer fits this: JSON, or a file of it")
    shape("--grammar", metavar="GBNF", help="the answer fits this grammar")
    shape("--grammar-file", metavar="FILE", help="the same, from a file")
    sampling.add_arguments(parser)


def _schema(given: str, encoding: str | None) -> Any:
    inline = given.lstrip().startswith("{")
    text = given if inline else files.read_text(files.as_path(given), encoding)
    name = "the schema" if inline else given
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); correct it") from None
    if not isinstance(schema, dict):
        raise InputError(f"{name} is not a JSON Schema object; {{}} allows any JSON")
    return schema


def _prompt(arguments: argparse.Namespace) -> tuple[str, str] | None:
    """Returns a piped document and the text to follow it, either perhaps empty; None for a chat."""
    wanted = piped.is_offered() if arguments.stdin is None else arguments.stdin
    text = checked_text(arguments.prompt or "", "the prompt" if arguments.words else "the -p text")
    if arguments.file is not None:
        path = files.as_path(arguments.file)
        text = files.read_text(path, arguments.encoding).removesuffix("\n")
        wanted &= not os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))  # -f /dev/stdin
    asked = wanted or arguments.prompt is not None or arguments.file is not None
    if not (asked or arguments.raw or arguments.json) and sys.stdin.isatty():
        return None
    document = piped.text(arguments.encoding) if wanted else ""
    if not (document + text if arguments.raw else (document + text).strip()):
        raise InputError("the prompt is empty; give one with -p TEXT or -f FILE")
    return (document if document.strip() else "", text) if text else ("", document)


def _load(arguments: argparse.Namespace) -> "Model":
    from atomic.runtime import on_packing

    with terminal.progress_bar(terminal.PATIENCE) as bar:
        on_packing.set(lambda done, total: bar("loading", done, total))
        model = loading.load_for_generation(arguments)
        on_packing.set(None)
        if arguments.session is not None:
            _ = model.engine.plan.digest  # slow for a large file, and a session needs it
    return model


def _load_other(arguments: argparse.Namespace, name: str) -> "Model":
    """An adapter, a draft and a template stay with the model that they were given for."""
    own = ("lora", "draft", "chat_template_file") if name != arguments.model else ()
    return _load(loading.changed(arguments, model=name, **dict.fromkeys(own)))


def main(arguments: argparse.Namespace) -> None:
    from atomic.cli.chat.branch import joined
    from atomic.cli.chat.conversation import Conversation
    from atomic.cli.chat.display import Display
    from atomic.generation import Request

    if arguments.words:
        if (arguments.prompt, arguments.file) != (None, None):
            raise InputError(f"{arguments.words[0]!r:.60} is a second prompt; give one, in quotes")
        arguments.prompt = " ".join(arguments.words)
    chatty = (arguments.session, arguments.system_prompt, arguments.think_budget)
    if arguments.raw and (chatty != (None, None, None) or arguments.scratchpad != "show"):
        raise InputError("--raw has no messages; leave it out, or --session, -sys and --think")
    options = sampling.options_of(arguments)
    if arguments.scratchpad == "off":
        options["think"] = False
    if arguments.schema is not None:
        options["json_schema"] = _schema(arguments.schema, arguments.encoding)
    if arguments.grammar_file is not None:
        path = files.as_path(arguments.grammar_file)
        arguments.grammar = files.read_text(path, arguments.encoding)
    if arguments.grammar is not None:
        options["grammar"] = arguments.grammar
    session = None if arguments.session is None else files.as_path(arguments.session)
    prompt = _prompt(arguments)  # before the session is locked: the pipe's writer may use it

    model = _load(arguments)
    verbatim = arguments.raw or (arguments.schema, arguments.grammar) != (None, None)
    output = Display(arguments.scratchpad == "show", verbatim, arguments.json)
    if prompt and arguments.raw:
        request = Request(prompt=joined(*prompt), options=options)
        output.show(model.submit(request, streamed=True), [])
        return
    output.tagged = bool(model.chat_format.sections.answer)
    with closing(Conversation(model, options)) as conversation:
        if session:
            conversation.open(session)
        if arguments.system_prompt not in (None, conversation.branch.system):
            conversation.set_system(checked_text(arguments.system_prompt, "the -sys text"))
        if not prompt:
            from atomic.cli.chat.loop import chat

            chat(conversation, output, arguments.encoding, partial(_load_other, arguments))
            return
        conversation.ask(prompt[1], output.show, prompt[0])
    if output.unanswered:
        sys.stdout.flush()
        raise SystemExit(_NO_ANSWER)

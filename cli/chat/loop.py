"""Reads messages and commands from the keyboard until the user leaves."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from atomic.cli import terminal
from atomic.cli.chat.commands import SETTINGS, THINK_MODES, USAGE, Commands, help_of
from atomic.cli.chat.conversation import Conversation
from atomic.cli.chat.display import Display
from atomic.errors import AtomicError, ContextError
from atomic.model import Model
from atomic.store.catalog import local_models

_WAYS_OUT = "make room with /undo or /clear, or /save and start again with a larger -c or --window"
_PROMPT = "> "


class _Completer(Completer):
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    @cached_property
    def _models(self) -> list[str]:
        return [model.name for model in local_models()]

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        if not document.text.startswith("/"):
            return
        name, space, start = document.text_before_cursor[1:].partition(" ")
        if not space:
            for each in USAGE:
                if each.startswith(name):
                    yield Completion(each, -len(name), f"/{each}", help_of(each))
        elif USAGE.get(name) == "FILE":
            yield from PathCompleter(expanduser=True).get_completions(Document(start), event)
        else:
            choices: dict[str, Iterable[str]] = {
                "think": THINK_MODES,
                "set": SETTINGS,
                "branch": self._conversation.branches,
                "model": self._models if name == "model" else (),
            }
            for each in choices.get(name, ()):
                if each.startswith(start):
                    yield Completion(each, -len(start))


def _keyboard(conversation: Conversation) -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession(
        [("bold" if terminal.has_colour(sys.stderr) else "", _PROMPT)],
        history=InMemoryHistory([turn.question for turn in conversation.branch.turns]),
        completer=_Completer(conversation),
        # Room for the menu is kept only while this holds.
        complete_while_typing=Condition(lambda: get_app().current_buffer.text.startswith("/")),
        key_bindings=keys,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),
    )


def chat(
    conversation: Conversation,
    output: Display,
    encoding: str | None,
    load_model: Callable[[str], Model],
) -> None:
    keyboard = _keyboard(conversation)
    commands = Commands(
        conversation, output, lambda text: keyboard.prompt(default=text), encoding, load_model
    )
    output.context_full = f"the context is full; {_WAYS_OUT}"
    commands.model("")
    terminal.say("/help lists the commands. Ctrl-C ends a reply; Ctrl-D leaves.", terminal.DIM)
    if conversation.branch.turns or conversation.branch.document:
        commands.recall()
    while True:
        line = None
        try:
            terminal.say("")
            commands.enter(line := keyboard.prompt())
        except EOFError:
            return
        except KeyboardInterrupt:
            terminal.say("(Ctrl-D leaves)" if line is None else "(interrupted)", terminal.DIM)
        except ContextError as error:
            terminal.say(f"error: {str(error).partition(';')[0]}; shorten it, {_WAYS_OUT}")
        except AtomicError as error:
            terminal.say(f"error: {error}")
        except OSError as error:
            if not error.filename:  # the output's, which ends the program
                raise
            terminal.say(f"error: {error.filename}: {error.strerror}; check the path")

"""The chat's commands. Each is a method, and its docstring is its help."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from atomic.cli import terminal
from atomic.cli.chat import display
from atomic.cli.chat.conversation import Conversation
from atomic.errors import InputError
from atomic.store import files

USAGE = {
    "retry": "",
    "undo": "",
    "edit": "[TEXT]",
    "branch": "[NAME]",
    "system": "[TEXT|off]",
    "read": "FILE",
    "save": "FILE",
    "load": "FILE",
    "think": "[show|hide|off]",
    "set": "[NAME VALUE]",
    "stats": "",
    "clear": "",
    "help": "",
    "exit": "",
}
THINK_MODES = ("show", "hide", "off")
SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "repeat_last_n",
    "seed",
    "max_tokens",
    "think_budget",
)

_FLAG_NAMES = {"temp": "temperature", "n": "max_tokens", "n_predict": "max_tokens"}
_OPTIONAL = ("seed", "max_tokens", "think_budget")  # -1 is none, as in llama.cpp
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)  # /usr/bin is none
_KEYS = "Enter sends; Alt-Enter starts a line; Ctrl-C ends a reply; Ctrl-D leaves."


def _tell(message: str) -> None:
    terminal.say(message, terminal.DIM)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _path(text: str) -> Path:
    """As typed, or quoted as a terminal does for a file that is dropped on it."""
    path = files.as_path(text)
    with suppress(ValueError):
        if not path.exists() and re.search(r"""^["']|\\ """, text):
            (word,) = shlex.split(text)
            return files.as_path(word)
    return path


def _number(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text  # for the settings to refuse


def help_of(name: str) -> str:
    return getattr(Commands, name).__doc__ or ""


class Commands:
    def __init__(
        self, conversation: Conversation, output: display.Display, revise: Callable[[str], str]
    ) -> None:
        """`revise` lets the user change a text."""
        self._conversation, self._output, self._revise = conversation, output, revise

    def enter(self, line: str) -> None:
        """A command or a message."""
        found = _COMMAND.fullmatch(line.rstrip())
        if not found:
            if line.strip():
                self._conversation.ask(line, self._output.show)
            return
        name, argument = found[1].replace("?", "help"), found[2] or ""
        if name not in USAGE:
            raise InputError(f"there is no /{name}; see /help, or put a space first to send it")
        usage = USAGE[name]
        if (argument and not usage) or (usage == "FILE" and not argument):
            raise InputError(f"/{name} takes {'a file' if usage else 'nothing'}; see /help")
        getattr(self, name)(*[argument] * bool(usage))

    def recall(self) -> None:
        """Says where the conversation stands."""
        branch = self._conversation.branch
        line = f"{self._conversation.current}: {_count(len(branch.turns), 'turn')}"
        if branch.turns:
            question = " ".join(branch.turns[-1].question.split())
            line += f', the last "{question[:40]}{"..." * (len(question) > 40)}"'
        _tell(line + "; a file waits for a question" * bool(branch.document))

    def retry(self) -> None:
        """answer the last message again"""
        conversation, settings = self._conversation, self._conversation.settings
        before = conversation.last_turn
        conversation.ask_instead(before.question, self._output.show)
        if conversation.last_turn == before and not (
            settings.temperature and settings.seed is None
        ):
            cure = "seed -1" if settings.temperature else "temperature 0.8"
            _tell(f"the same settings give the same reply; for another, /set {cure}")

    def undo(self) -> None:
        """take back the last turn, or /read"""
        self._conversation.undo()
        self.recall()

    def edit(self, text: str) -> None:
        """change the last message"""
        question = self._conversation.last_turn.question
        if (text := text or self._revise(question)).strip():
            self._conversation.ask_instead(text, self._output.show)

    def branch(self, name: str) -> None:
        """copy the chat to NAME, or go back to it"""
        conversation = self._conversation
        if name:
            conversation.switch(name)
            self.recall()
            return
        for each, branch in conversation.branches.items():
            mark = "*" if each == conversation.current else " "
            _tell(f"{mark} {each}: {_count(len(branch.turns), 'turn')}")
        _tell("/branch NAME starts one from here, or goes to it")

    def system(self, text: str) -> None:
        """show or set the system prompt"""
        if text:
            self._conversation.set_system("" if text == "off" else text)
        _tell(f"system prompt: {self._conversation.branch.system or 'none'}")

    def read(self, name: str) -> None:
        """put a file before the next message"""
        text = files.read_text(path := _path(name)).rstrip()
        if not text:
            raise InputError(f"{path} is empty; name a file with text in it")
        self._conversation.read(text, display.read)
        _tell(f"read {path}, {_count(len(text), 'character')}; now ask about it")

    def save(self, name: str) -> None:
        """save the messages and the state"""
        self._conversation.save(path := _path(name))
        _tell(f"saved to {path}")

    def load(self, name: str) -> None:
        """continue a saved chat"""
        self._conversation.load(_path(name))
        self.recall()
        if self._conversation.session:
            _tell(f"each turn is now saved to {self._conversation.session}")

    def think(self, mode: str) -> None:
        """what becomes of the scratchpad"""
        conversation, output = self._conversation, self._output
        if mode and mode not in THINK_MODES:
            raise InputError(f"/think takes show, hide or off, not {mode!r}")
        if mode:
            output.scratchpad = mode == "show"
            think = False if mode == "off" else None
            conversation.settings = replace(conversation.settings, think=think)
        shown = "show" if output.scratchpad else "hide"
        _tell(f"think: {'off' if conversation.settings.think is False else shown}")

    def set(self, text: str) -> None:
        """show or change the sampling"""
        conversation, names = self._conversation, list(SETTINGS)
        if words := text.replace("=", " ").split():
            name = words[0].lstrip("-").replace("-", "_")
            names = [name := _FLAG_NAMES.get(name, name)]
            if name not in SETTINGS:
                raise InputError(f"there is no setting {name!r}; choose from {', '.join(SETTINGS)}")
            if given := " ".join(words[1:]):
                value: Any = None if given == "-1" and name in _OPTIONAL else _number(given)
                conversation.settings = replace(conversation.settings, **{name: value})
        for name in names:
            value = getattr(conversation.settings, name)
            _tell(f"{name} {-1 if value is None else round(value, 6)}")

    def stats(self) -> None:
        """the context and the last reply in figures"""
        engine, figures = self._conversation.model.engine, self._output.latest
        _tell(
            f"model: {engine.plan.file.path}, {engine.isa.name}, {_count(engine.threads, 'thread')}"
        )
        self.recall()
        limit = f"room for {engine.context:,}" if engine.context else "no limit"
        if not figures:
            _tell(f"context: {limit}")
            return
        used, size = (
            figures.prompt_tokens + figures.tokens,
            terminal.megabytes(figures.state_bytes),
        )
        _tell(f"context: {used:,} tokens at the last reply, {limit}; state {size}")
        _tell(
            f"prompt: {figures.prompt_tokens:,} tokens, {figures.reused_tokens:,} reused, "
            f"{figures.prompt_speed:,.0f} tok/s; first token {figures.first_token_seconds:,.2f} s"
        )
        _tell(
            f"reply: {figures.tokens:,} tokens, {figures.reasoning_tokens:,} of them reasoning, "
            f"{figures.speed:,.1f} tok/s"
        )
        _tell(f"guesses: {figures.accepted_tokens:,} of {figures.guessed_tokens:,} right")
        if figures.tokens > 1:
            _tell(f"drawing: {self._output.drawing_seconds / figures.seconds:.1%} of the time")

    def clear(self) -> None:
        """start again; the system prompt stays"""
        self._conversation.clear()
        self.recall()

    def help(self) -> None:
        """list the commands"""
        for name, usage in USAGE.items():
            terminal.say(f"{f'/{name} {usage}':<24}{help_of(name)}")
        _tell(_KEYS)

    def exit(self) -> None:
        """leave"""
        raise EOFError

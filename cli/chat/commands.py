"""The chat's commands. Each is a method, and its docstring is its help."""

import json
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from atomic.cli import sampling, terminal
from atomic.cli.chat import display
from atomic.cli.chat.conversation import Conversation
from atomic.errors import InputError
from atomic.generation import OPTIONS, checked
from atomic.model import BUNDLED, Model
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
    "model": "[MODEL]",
    "stats": "",
    "clear": "",
    "help": "",
    "exit": "",
    "bye": "",
}
THINK_MODES = ("show", "hide", "off")
SETTINGS = [name for name, option in OPTIONS.items() if option.flags]

_SPELLINGS = {
    spelling.lstrip("-").replace("-", "_"): name
    for name in SETTINGS
    for spelling in (name, *OPTIONS[name].flags)
}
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


def _value(name: str, text: str) -> Any:
    """Parses a number or, for a list of texts, one text or JSON."""
    if OPTIONS[name].kind is not list:
        return sampling.value_of(name, text)
    value = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text) if text.startswith(("[", '"')) else text
    return checked({name: value})[name]


def help_of(name: str) -> str:
    return getattr(Commands, name).__doc__ or ""


class Commands:
    def __init__(
        self,
        conversation: Conversation,
        output: display.Display,
        revise: Callable[[str], str],
        encoding: str | None,
        load_model: Callable[[str], Model],
    ) -> None:
        """`revise` lets the user change a text, and `encoding` is that of the files to read."""
        self._conversation, self._output = conversation, output
        self._revise, self._encoding, self._load_model = revise, encoding, load_model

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
        conversation, settings = self._conversation, self._conversation.params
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
        origin = self._conversation.model.origin
        own = origin.system and f"{origin.system} (the model's own)"
        _tell(f"system prompt: {self._conversation.branch.system or own or 'none'}")
        if origin.messages:
            _tell(f"the model puts {_count(len(origin.messages), 'message')} before the chat")

    def read(self, name: str) -> None:
        """put a file before the next message"""
        text = files.read_text(path := _path(name), self._encoding).rstrip()
        if not text:
            raise InputError(f"{path} is empty; name a file with text in it")
        self._conversation.read(text, display.prefill)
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
            conversation.options["think"] = False if mode == "off" else None
        shown = "show" if output.scratchpad else "hide"
        _tell(f"think: {'off' if conversation.params.think is False else shown}")

    def set(self, text: str) -> None:
        """show or change the sampling"""
        conversation, names = self._conversation, SETTINGS
        if text:
            spelling, *given = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
            if not (name := _SPELLINGS.get(spelling.lstrip("-").replace("-", "_"))):
                raise InputError(
                    f"there is no setting {spelling!r}; choose from {', '.join(SETTINGS)}"
                )
            if any(given):
                conversation.options[name] = _value(name, given[0])
            names = [name]
        params = conversation.params
        for name in names:
            value = getattr(params, name)
            value = round(value, 6) if isinstance(value, float) else value
            _tell(f"{name} {json.dumps(-1 if value is None else value, ensure_ascii=False)}")

    def model(self, name: str) -> None:
        """show the model, or go on with another"""
        if name:
            unquoted = str(_path(name)) if name.startswith(("'", '"')) or "\\ " in name else name
            self._conversation.use(self._load_model(unquoted))
            self._output.tagged = bool(self._conversation.model.chat_format.sections.answer)
        model = self._conversation.model
        shown = "the bundled one" if model.origin.path == BUNDLED else model.origin.name
        _tell(f"model: {shown}{', with an adapter' * bool(model.engine.plan.adapter_hash)}")

    def stats(self) -> None:
        """the context and the last reply in figures"""
        engine, end = self._conversation.model.engine, self._output.latest
        _tell(
            f"model: {engine.plan.file.path}, {engine.isa.name}, {_count(engine.threads, 'thread')}"
        )
        self.recall()
        limit = f"room for {engine.context:,}" if engine.context else "no limit"
        if not end:
            _tell(f"context: {limit}")
            return
        usage, size = end.usage, terminal.megabytes(end.usage.state_bytes)
        used = usage.prompt_tokens + usage.completion_tokens
        _tell(f"context: {used:,} tokens at the last reply, {limit}; state {size}")
        _tell(
            f"prompt: {usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} reused, "
            f"{usage.prefill_speed:,.0f} tok/s; first token {usage.first_token_seconds:,.2f} s"
        )
        _tell(
            f"reply: {usage.completion_tokens:,} tokens, {usage.reasoning_tokens:,} of them "
            f"reasoning, {usage.decode_speed:,.1f} tok/s"
        )
        _tell(f"draft tokens: {usage.accepted_tokens:,} of {usage.draft_tokens:,} accepted")
        if usage.completion_tokens > 1:
            _tell(f"drawing: {self._output.drawing_seconds / usage.decode_seconds:.1%} of the time")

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

    def bye(self) -> None:
        """the same"""
        self.exit()

"""Turns, branches and saved sessions.

Only text is kept here. Every reply starts from the messages, rendered and tokenized afresh, and the
prefix cache decides what need not be read again. So no edit can leave a wrong state behind.
"""

import time
import warnings
from array import array
from collections.abc import Callable
from os.path import realpath
from pathlib import Path

from atomic.chat.reasoning import Reply, join
from atomic.cli.chat.branch import Branch, Turn
from atomic.errors import InputError, Notice, real_number
from atomic.generation.generation import Generation
from atomic.generation.prefix_cache import shared_start
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import SamplingParams
from atomic.model import Model
from atomic.runtime import session_file
from atomic.runtime.sequence import Sequence

Show = Callable[[Generation, list[Reply]], None]  # runs it, and adds to the list what was shown

_UNSURE_TOKENS = 2  # before a question, which its first character may still change


def _holds_something(path: Path) -> bool:
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)


class Conversation:
    def __init__(self, model: Model, settings: SamplingParams, session: Path | None = None) -> None:
        """Every change is saved to `session`, which is loaded first if it exists."""
        self.model, self.settings, self.session = model, settings, session
        self.branches, self.current = {"main": Branch()}, "main"
        self._started = time.time()  # the template's clock: a new date would change the prompt
        if session and _holds_something(session):
            self.load(session)
        else:
            self._autosave()  # a path that cannot be written is better known now

    @property
    def branch(self) -> Branch:
        return self.branches[self.current]

    @property
    def last_turn(self) -> Turn:
        if not self.branch.turns:
            raise InputError("there is no turn yet; send a message first")
        return self.branch.turns[-1]

    def _become(self, branch: Branch) -> None:
        self.branches[self.current] = branch
        self._autosave()

    def _prompt(self, branch: Branch, question: str) -> Prompt:
        def strftime_now(layout: str) -> str:
            return time.strftime(layout, time.localtime(self._started))

        messages = branch.messages(question)
        prompt = self.model._chat_prompt(messages, self.settings, strftime_now=strftime_now)
        if not (branch.document and prompt.tails):
            return prompt
        after_document = prompt.tails[0] + len(f"\n\n{question}".encode())
        return prompt._replace(tails=sorted([*prompt.tails, after_document]))

    def _reply(self, before: Branch, question: str, show: Show, waiting: str = "") -> None:
        """An interrupted reply stays as far as it was shown; if none was, nothing changes."""
        generation = self.model._generation(self._prompt(before, question), self.settings)
        shown: list[Reply] = []
        try:
            show(generation, shown)
        finally:
            generation.close()
            if shown or generation.ending != "cancelled":
                turn = Turn(before.document, question, join(shown).text)
                self._become(Branch(before.system, (*before.turns, turn), waiting))

    def ask(self, question: str, show: Show, document: str = "") -> None:
        self._reply(self.branch.with_document(document), question, show)

    def ask_instead(self, question: str, show: Show) -> None:
        """Replaces the last turn, which must exist."""
        self._reply(self.branch.before_last_turn(), question, show, self.branch.document)

    def read(self, document: str, run: Callable[[Generation], None]) -> None:
        """Has the model read it now, as the start of the next message."""
        branch = self.branch.with_document(document)
        if ids := self._next_prompts_start(branch)[:-_UNSURE_TOKENS]:
            run(self.model._generation(Prompt(ids.tolist()), SamplingParams(max_tokens=1)))
        self._become(branch)

    def undo(self) -> None:
        """Takes back the waiting document, or else the last turn."""
        branch = self.branch
        if not (branch.document or branch.turns):
            raise InputError("there is nothing to undo; send a message first")
        self._become(Branch(branch.system, branch.turns if branch.document else branch.turns[:-1]))

    def clear(self) -> None:
        if len(self.branches) == 1:
            self._started = time.time()
        self._become(Branch(self.branch.system))

    def set_system(self, text: str) -> None:
        branch = self.branch._replace(system=text)
        self._prompt(branch, "?")  # the template may refuse it
        self._become(branch)

    def switch(self, name: str) -> None:
        """A new name starts as a copy of the current branch."""
        self.branches.setdefault(name, self.branch)
        self.current = name
        self._autosave()

    def _next_prompts_start(self, branch: Branch) -> "array[int]":
        """The tokens that come before the next question, whatever it is."""
        one, other = (array("i", self._prompt(branch, question).ids) for question in "a?")
        return one[: shared_start(one, other)]

    def _state(self) -> Sequence:
        """Cut back to this branch, so that what was undone or cleared is not in the file."""
        try:
            entry, shared, _ = self.model.cache.closest(self._next_prompts_start(self.branch))
        except InputError:  # the messages are worth saving even if this template refuses them
            entry, shared = None, 0
        return entry.branch(shared) if entry else Sequence(self.model.engine.plan)

    def _write(self, path: Path) -> None:
        branches = {name: branch.to_json() for name, branch in self.branches.items()}
        chat = {"current": self.current, "branches": branches, "started": self._started}
        session_file.save(self.model.engine, self._state(), path, chat)

    def _autosave(self) -> None:
        if self.session:
            try:
                self._write(self.session)
            except KeyboardInterrupt:  # meant for the reply, which had just ended
                self._write(self.session)
                raise

    def save(self, path: Path) -> None:
        is_ours = self.session and realpath(path) == realpath(self.session)
        if not is_ours and _holds_something(path):
            try:
                session_file.restore_chat(self.model.engine, path)
            except InputError:
                raise InputError(
                    f"{path} exists and is not a whole saved chat; choose another name"
                ) from None
        self._write(path)

    def load(self, path: Path) -> None:
        """It takes the place of the session, if there is one, which so is not written over."""
        chat, sequence = session_file.restore_chat(self.model.engine, path)
        try:
            branches = {name: Branch.from_json(saved) for name, saved in chat["branches"].items()}
            branch = branches[chat["current"]]
            started = real_number("", chat.get("started", time.time()), 0, 2**35)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"the messages in {path} are damaged; start a new session") from None
        self.branches, self.current, self._started = branches, chat["current"], started
        self.session = self.session and path
        if sequence:
            self.model.cache.keep(sequence)
        elif branch != Branch():
            warning = f"the state in {path} does not fit this model or machine, so the messages"
            warnings.warn(f"{warning} are read again", Notice, stacklevel=2)

"""Turns, branches and saved sessions.

Only text is kept here. Every reply starts from the messages, rendered and tokenized afresh, and the
prefix cache decides what need not be read again. So no edit can leave a wrong state behind.
"""

import math
import time
import warnings
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from atomic.cli import terminal
from atomic.cli.chat.branch import Branch, Turn
from atomic.cli.chat.display import Piece
from atomic.errors import InputError, Notice, real_number
from atomic.generation import Job, Request, SamplingParams, reply_of, shared_start
from atomic.model import Model
from atomic.runtime import Sequence, session_file
from atomic.store import files

Show = Callable[[Job, list[Piece]], None]  # runs it, and adds to the list what was shown

_UNSURE_TOKENS = 2  # before a question, which its first character may still change


def _holds_something(path: Path) -> bool:
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)


def _version(path: Path) -> tuple[int, ...]:
    """Returns figures that change with every save."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Conversation:
    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.session: Path | None = None  # gets every change, and is locked until `close`
        self.branches, self.current = {"main": Branch()}, "main"
        self._started = time.time()  # the template's clock: a new date would change the prompt
        self._lock = ExitStack()
        self._seen: dict[Path, tuple[int, ...]] = {}  # files as they were last loaded or saved

    def open(self, session: Path) -> None:
        """Waits until no other program has the file, and loads it if it exists."""
        try:
            self._lock.enter_context(files.locked(session))
        except InputError:
            if session.exists() and not session.is_file():
                raise
            terminal.say(f"waiting for another program to finish with {session}", terminal.DIM)
            self._lock.enter_context(files.locked(session, math.inf))
        self.session = session
        if _holds_something(session):
            self._restore(session)
        else:
            self._autosave()  # a path that cannot be written is better known now

    def close(self) -> None:
        self._lock.close()

    @property
    def params(self) -> SamplingParams:
        """The options in force: those given, the model's own, and the defaults."""
        return self.model.preparer.params(Request(options=self.options))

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

    def _request(self, branch: Branch, question: str) -> Request:
        def strftime_now(layout: str) -> str:
            return time.strftime(layout, time.localtime(self._started))

        after_document = f"\n\n{question}" if branch.document else ""
        return Request(
            messages=branch.messages(question),
            options=self.options,
            chat_template_kwargs={"strftime_now": strftime_now},
            varying_bytes=len(after_document.encode(errors="replace")),
        )

    def _reply(self, before: Branch, question: str, show: Show, waiting: str = "") -> None:
        """An interrupted reply stays as far as it was shown; if none was, nothing changes."""
        job = self.model.submit(self._request(before, question), streamed=True)
        shown: list[Piece] = []
        ended = False
        try:
            show(job, shown)
            ended = True
        finally:
            if shown or ended:
                turn = Turn(before.document, question, reply_of(shown).text)
                self._become(Branch(before.system, (*before.turns, turn), waiting))

    def ask(self, question: str, show: Show, document: str = "") -> None:
        self._reply(self.branch.with_document(document), question, show)

    def ask_instead(self, question: str, show: Show) -> None:
        """Replaces the last turn, which must exist."""
        self._reply(self.branch.before_last_turn(), question, show, self.branch.document)

    def read(self, document: str, run: Callable[[Job], None]) -> None:
        """Prefills it now, as the start of the next message."""
        branch = self.branch.with_document(document)
        if ids := self._next_prompts_start(branch)[:-_UNSURE_TOKENS]:
            request = Request(prompt=ids.tolist(), options={"max_tokens": 1})
            run(self.model.submit(request, streamed=True))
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
        self._next_prompts_start(branch)  # the template may refuse it
        self._become(branch)

    def use(self, model: Model) -> None:
        """Goes on with another model, unless its template refuses the messages."""
        before, self.model = self.model, model
        try:
            self._next_prompts_start(self.branch)
        except BaseException:
            before, self.model = model, before
            raise
        finally:
            before.close()

    def switch(self, name: str) -> None:
        """A new name starts as a copy of the current branch."""
        self.branches.setdefault(name, self.branch)
        self.current = name
        self._autosave()

    def _next_prompts_start(self, branch: Branch) -> "array[int]":
        """The tokens that come before the next question, whatever it is."""
        requests = (self._request(branch, question) for question in "a?")
        one, other = (array("i", self.model.preparer.prompt(each).ids) for each in requests)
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
        self._seen[path.resolve()] = _version(path)

    def _autosave(self) -> None:
        if self.session:
            try:
                self._write(self.session)
            except (KeyboardInterrupt, SystemExit):  # meant for the reply, which had just ended
                self._write(self.session)
                raise

    def _check_replaceable(self, path: Path) -> None:
        try:
            session_file.restore_chat(self.model.engine, path)
        except InputError:
            raise InputError(
                f"{path} exists and is not a whole saved chat; choose another name"
            ) from None
        if self._seen.get(path.resolve()) not in (None, _version(path)):
            raise InputError(f"another program has saved to {path} since; choose another name")

    def save(self, path: Path) -> None:
        with ExitStack() as lock:
            if not (self.session and files.same_file(path, self.session)):
                lock.enter_context(files.locked(path))
                if _holds_something(path):
                    self._check_replaceable(path)
            self._write(path)

    def load(self, path: Path) -> None:
        """It takes the place of the session, if there is one, which so is not written over."""
        if not self.session or files.same_file(path, self.session):
            self._restore(path)
            return
        with ExitStack() as lock:
            if path.is_file():  # anything else is refused, in better words, as it is read
                lock.enter_context(files.locked(path))
            self._restore(path)
            self._lock.close()
            self.session, self._lock = path, lock.pop_all()

    def _restore(self, path: Path) -> None:
        version = _version(path) if path.exists() else ()  # first: it may be replaced meanwhile
        chat, sequence = session_file.restore_chat(self.model.engine, path)
        try:
            branches = {name: Branch.from_json(saved) for name, saved in chat["branches"].items()}
            branch = branches[chat["current"]]
            started = real_number("", chat.get("started", time.time()), 0, 2**35)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"the messages in {path} are damaged; start a new session") from None
        self.branches, self.current, self._started = branches, chat["current"], started
        self._seen[path.resolve()] = version
        if sequence:
            self.model.cache.keep(sequence)
        elif branch != Branch():
            warning = f"the state in {path} does not fit this model or machine, so the messages"
            warnings.warn(f"{warning} are read again", Notice, stacklevel=2)

"""A session: one sequence of tokens, and all that a model remembers of it."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from atomic.errors import InputError, token_ids, whole_number
from atomic.platform.locks import Locks
from atomic.runtime import Engine, Feed, Sequence, session_file
from atomic.store import files

T = TypeVar("T")


class Session:
    """Made by `Model.session`. Threads that share one take turns, a call at a time."""

    def __init__(self, engine: Engine, sequence: Sequence) -> None:
        self._engine = engine
        self._sequence = sequence
        self._locks = Locks()
        self._used_by: int | None = None  # the process, during a call

    def _alone(self, work: Callable[[], T]) -> T:
        self._engine.check_open()
        with self._locks.here:
            if (before := self._used_by) not in (None, os.getpid()):
                raise InputError("this session was in use when the process forked; start another")
            try:
                self._used_by = os.getpid()
                return work()
            finally:
                self._used_by = before

    @property
    def tokens(self) -> list[int]:
        """The token ids that the session holds."""
        return self._sequence.tokens.tolist()

    def feed(self, ids: Iterable[int], all_logits: bool = False) -> NDArray[np.float32]:
        """Reads tokens, and returns the logits for the next one: float32 [vocabulary].

        With `all_logits`, returns those after every token: [len(ids), vocabulary].
        """
        tokens = token_ids(ids, self._engine.plan.vocabulary)
        if not tokens:
            raise InputError("there are no tokens to feed; give at least one")
        wanted = len(tokens) if all_logits else 1
        logits = self._alone(lambda: self._engine.run([Feed(self._sequence, tokens, wanted)]))
        return logits if all_logits else logits.reshape(-1)

    def fork(self) -> "Session":
        """An independent session that holds the same tokens."""
        return Session(self._engine, self._alone(lambda: self._sequence.fork()))

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, _memo: object) -> "Session":
        return self.fork()

    def rewind(self, n: int) -> None:
        """Keeps the first `n` tokens. Recurrent state is replayed from a snapshot."""
        self._alone(lambda: self._rewind(n))

    def _rewind(self, n: int) -> None:
        tokens = self._sequence.tokens
        n = whole_number("the number of tokens to keep", n, 0, len(tokens))
        if n < len(tokens):
            earlier = self._sequence.rewound(n)
            self._engine.run([Feed(earlier, tokens[len(earlier.tokens) : n], 0)])
            if self._engine.plan.kv_layout.sliding_window:  # it is likely to come back here
                earlier.pin()
            self._sequence = earlier  # last, so that Ctrl-C in the replay loses nothing

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes the session to a file, which `Model.session` opens."""
        self._alone(lambda: session_file.save(self._engine, self._sequence, files.as_path(file)))

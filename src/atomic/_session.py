"""A session: one sequence of tokens, and all that a model remembers of it."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from atomic import _checks, _files, _session_file
from atomic._engine import Engine, Feed
from atomic._errors import InputError
from atomic._sequence import Sequence


class Session:
    """Made by `Model.session`. Use each session from one thread at a time."""

    def __init__(self, engine: Engine, sequence: Sequence) -> None:
        self._engine = engine
        self._sequence = sequence

    @property
    def tokens(self) -> list[int]:
        """The token ids that the session holds."""
        return self._sequence.tokens.tolist()

    def feed(self, ids: Iterable[int], all_logits: bool = False) -> NDArray[np.float32]:
        """Reads tokens, and returns the logits for the next one: float32 [vocabulary].

        With `all_logits`, returns those after every token: [len(ids), vocabulary].
        """
        tokens = _checks.token_ids(ids, self._engine.plan.vocabulary)
        if not tokens:
            raise InputError("there are no tokens to feed; give at least one")
        logits = self._engine.run([Feed(self._sequence, tokens, len(tokens) if all_logits else 1)])
        return logits if all_logits else logits.reshape(-1)

    def fork(self) -> "Session":
        """An independent session that holds the same tokens."""
        return Session(self._engine, self._sequence.fork())

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, _memo: object) -> "Session":
        return self.fork()

    def rewind(self, n: int) -> None:
        """Keeps the first `n` tokens. Recurrent state is replayed from a snapshot."""
        tokens = self._sequence.tokens
        n = _checks.whole_number("the number of tokens to keep", n, 0, len(tokens))
        if n < len(tokens):
            earlier = self._sequence.rewound(n)
            self._engine.run([Feed(earlier, tokens[len(earlier.tokens) : n], 0)])
            self._sequence = earlier  # last, so that Ctrl-C in the replay loses nothing

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes the session to a file, which `Model.session` opens."""
        _session_file.save(self._engine, self._sequence, _files.as_path(file))

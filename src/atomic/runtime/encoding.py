"""Runs an encoder's plan on texts of any lengths, packed end to end."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic._kernels import native
from atomic.errors import InputError, ModelError
from atomic.plan import EncoderPlan
from atomic.runtime.engine import Engine

_ROWS_PER_THREAD, _MOST_ROWS = 1024, 16384  # in a batch, unless one text has more
# A turn with the workers, in seconds. Python sees Ctrl-C between two. Where others use the same
# workers, a turn lasts only as long as the wait for it did, which leaves them half of the time.
_SHORTEST_TURN, _LONGEST_TURN = 0.0001, 0.05
_KEPT_BYTES = 32 << 20  # of a batch's memory, for the next call


class Text(NamedTuple):
    ids: "array[int]"  # checked
    second: int  # where the tokens of the second type start


class TextRunner:
    def __init__(self, engine: Engine, plan: EncoderPlan) -> None:
        self._engine, self._plan = engine, plan
        self._spare: list[NDArray[np.uint8]] = []  # the memory of a finished batch

    def _batches(self, texts: Iterable[Text]) -> Iterator[list[Text]]:
        batch: list[Text] = []
        room = rows = min(_ROWS_PER_THREAD * self._engine.threads, _MOST_ROWS)
        for text in texts:
            batch.append(text)
            if (room := room - max(len(text.ids), native.TEXT_GROUP)) <= 0:
                yield batch
                batch, room = [], rows
        if batch:
            yield batch

    def run(
        self, texts: Iterable[Text], cancelled: Callable[[], bool] | None = None
    ) -> Iterator[NDArray[np.float32]]:
        """Yields the results of some texts at a time, in order."""
        memory = self._take_memory()
        for batch in self._batches(texts):
            lengths = np.array([0, *(len(text.ids) for text in batch)])
            table = np.zeros((len(lengths), 4), np.int32)  # see `text_t`
            table[:, 0], table[:, 3] = lengths.cumsum(), (-(-lengths // native.TEXT_GROUP)).cumsum()
            table[:-1, 1], table[:-1, 2] = lengths[1:], [text.second for text in batch]
            if len(memory) < (needed := int(table[-1, 3]) * self._plan.group_bytes):
                memory = platform.allocate(needed + needed // 4, huge=True)
            tokens = np.frombuffer(b"".join(text.ids for text in batch), np.int32)
            out = np.empty((len(batch), self._plan.result.width), np.float32)
            result = vars(self._plan.result)
            self._finish(
                native.Texts(tokens, table, memory, self._plan.chunks, result, out), cancelled
            )
            self._engine.check_weights()
            if not np.isfinite(out).all():
                raise ModelError(
                    f"{self._plan.file.path} gave NaN or infinity; download or convert it again"
                )
            yield out
        if len(memory) <= _KEPT_BYTES:
            self._spare[:] = [memory]

    def _take_memory(self) -> NDArray[np.uint8]:
        try:
            return self._spare.pop()
        except IndexError:
            return np.empty(0, np.uint8)

    def _finish(self, batch: native.Texts, cancelled: Callable[[], bool] | None) -> None:
        def take_turn(asked: float) -> bool:
            waited = time.perf_counter() - asked
            seconds = min(waited, _LONGEST_TURN) if waited > _SHORTEST_TURN else _LONGEST_TURN
            return batch.advance(self._engine.runner, int(seconds * 1e9))

        while not (cancelled and cancelled()):
            if self._engine.workers.in_turn(take_turn, time.perf_counter()):
                return
        raise InputError("the request was cancelled")

    def close(self) -> None:
        self._spare.clear()

"""The model's own embeddings and output rows, on which the drafter's are built."""

from array import array

import numpy as np
from numpy.typing import NDArray

from atomic.plan import Plan, reveal, steps
from atomic.runtime import Engine, Feed, Sequence, Workers
from atomic.store.gguf import GGUF

_SAMPLED_ROWS = 4096


class Table:
    """Rows of a matrix in the model's file, centered, with a mean square of 1 over the table."""

    def __init__(self, file: GGUF, name: str, scales: NDArray[np.float32] | None = None) -> None:
        """The columns are first multiplied by `scales`."""
        *_, self.count, columns = file.tensor(name).shape
        self.width = columns if scales is None else len(scales)
        plan = Plan(file, pack=False)
        matrix = plan.arena.matrix(name, self.count, columns, looked_up=True)
        plan.add(steps.Embed(table=matrix, out=plan.buffer("row", columns), by_position=False))
        reveal(plan, plan.buffer("row", columns))
        plan.token_work = columns
        self._engine = Engine(plan, Workers(1), None)
        self._mean, self._scales = np.float32(0), np.float32(1) if scales is None else scales
        sample = self.rows(np.linspace(0, self.count - 1, _SAMPLED_ROWS).astype(np.intp))
        self._mean = sample.mean(0) / self._scales
        self._scales = self._scales / ((sample - sample.mean(0)).std() + np.float32(1e-20))

    def rows(self, tokens: NDArray[np.integer]) -> NDArray[np.float32]:
        plan = self._engine.plan
        rows = np.empty((len(tokens), plan.hidden_width), np.float32)
        self._engine.run([Feed(Sequence(plan), array("i", tokens.tolist()), 0, rows)])
        return (rows[:, : self.width] - self._mean) * self._scales

"""Activation-aware scaling (AWQ): columns that meet large inputs grow, and so get finer steps.

The norm or the matrix that makes those inputs shrinks by as much.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from atomic._kernels.native import BLOCK
from atomic.convert.quantize import files, statistics
from atomic.convert.quantize.dataflow import outputs_kept
from atomic.convert.quantize.edits import Edits, bias_of
from atomic.convert.quantize.metric import Floats
from atomic.convert.quantize.streams import Stepper, Stream, Text
from atomic.models.lora import RESCALED

_POWERS = (0, 0.1, 0.2, 0.3, 0.4, 0.5)  # of a column's mean square: of inputs, and of weights
_WIDEST = 16  # either way
_ROWS = 256  # of each matrix, which stand for all


def _best_factors(squares: Floats, rows: Floats) -> Floats:
    """A block's steps follow its largest weight, and each column's error meets its input."""
    sizes = np.square(rows).mean(0)
    inputs, sizes = (np.maximum(x / max(np.median(x), 1e-30), 1e-4) for x in (squares, sizes))

    def cost(factors: Floats) -> float:
        steps = np.square(rows * factors).reshape(len(rows), -1, BLOCK).max(-1).mean(0)
        return float(steps @ (inputs / factors**2).reshape(-1, BLOCK).sum(-1))

    tries = (inputs ** (a / 2) / sizes ** (b / 2) for a in _POWERS for b in _POWERS)
    return min((each.clip(1 / _WIDEST, _WIDEST) for each in tries), key=cost)


def _shrunk_rows(factors: Floats, values: Floats) -> Floats:
    return _shrunk(np.tile(factors, len(values) // len(factors))[:, None], values)


def _shrunk(factors: Floats, values: Floats) -> Floats:
    return values / factors


def edits_for(stepper: Stepper, texts: list[Text], progress: Callable[[str], None]) -> Edits:
    file, stream, squares = stepper.file, Stream(stepper, texts), {}
    for index, uses in stepper.stages():
        found = statistics.mean_squares(stream, index, uses[0])
        for use in uses:
            squares[use.name] = found
            progress(use.name)

    edits, kept = Edits(keys={RESCALED: 1}), outputs_kept(stepper.plan)
    for source, readers in stepper.flow.scalables():
        measured = [name for name in readers if name in squares]
        if not measured or kept.intersection(readers) or len(squares[measured[0]]) % BLOCK:
            continue
        matrices = (files.floats(file, name) for name in measured)
        rows = [matrix[:: max(1, len(matrix) // _ROWS)] for matrix in matrices]
        factors = _best_factors(
            np.mean([squares[name] for name in measured], 0),
            np.concatenate([each / max(each.std(), 1e-30) for each in rows]),
        )
        for name in readers:
            edits.change(name, partial(np.multiply, factors))
        is_matrix = source in stepper.plan.arena.columns
        own = factors[: file.tensors[source].shape[-2 if is_matrix else -1]]  # without padding
        edits.change(source, partial(_shrunk_rows if is_matrix else _shrunk, own))
        if bias_of(source) in file.tensors:
            edits.change(bias_of(source), partial(_shrunk, own))
    return edits

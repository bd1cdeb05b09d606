"""Sums over the tokens that reach a matrix."""

from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import NamedTuple

import numpy as np

from atomic.convert.quantize.dataflow import Use
from atomic.convert.quantize.metric import Floats, Metric, damped
from atomic.convert.quantize.streams import Stream
from atomic.errors import ModelError

_TEXTS_AT_ONCE = 8
_COLUMNS_AT_ONCE = 320
_LONGEST = 3  # times the median; the first token of a text is often hundreds of times as long
_RIDGE = 0.1


class Statistics(NamedTuple):
    tokens: int
    moments: Floats  # xᵀ x
    drift: Floats | None  # xᵀ [original x - x | original residual - residual]

    def metric(self) -> Metric:
        return Metric(self.moments, self.tokens)

    def corrected(self, weights: Floats, scale: float) -> Floats:
        """The weights that take these inputs nearest to what the original model has after them."""
        if self.drift is None:
            return weights
        cols = weights.shape[1]
        pull = self.drift[:, :cols] @ weights.T
        if self.drift.shape[1] > cols:
            pull += self.drift[:, cols:] / scale
        steady = damped(self.moments, _RIDGE + cols / self.tokens).astype(np.float32)
        change: Floats = np.linalg.solve(steady, pull).T
        return weights + change


def _batches(stream: Stream, index: int, use: Use) -> Iterator[list[Floats]]:
    inputs = stream.inputs(index, use)
    while some := list(islice(inputs, _TEXTS_AT_ONCE)):
        parts = [np.concatenate(part) for part in zip(*some, strict=True) if part[0] is not None]
        if not all(np.abs(part).max() < 1e15 for part in parts):
            raise ModelError(
                f"the model's sums overflow before {use.name!r}; quantize without calibration"
            )
        yield parts


def _shares(x: Floats) -> Floats:
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    shares: Floats = np.minimum(1, _LONGEST * np.median(lengths) / np.maximum(lengths, 1e-15))
    return shares


def _add_product(total: Floats, a: Floats, b: Floats, pool: Executor) -> None:
    """total += aᵀ b. If they are one array, only the upper part, by blocks."""

    def add(start: int) -> None:
        rows, first = slice(start, start + _COLUMNS_AT_ONCE), start * (a is b)
        total[rows, first:] += a[:, rows].T @ b[:, first:]

    list(pool.map(add, range(0, len(total), _COLUMNS_AT_ONCE)))


def mean_squares(stream: Stream, index: int, use: Use) -> Floats:
    batches = _batches(stream, index, use)
    squares: Floats = np.mean([np.square(x * _shares(x)).mean(0) for x, *_ in batches], 0)
    return squares


def gather(
    stream: Stream, index: int, use: Use, pool: Executor, original: Stream | None = None
) -> Statistics:
    """`original` has the same texts, and has come through weights that are not quantized."""
    tokens, moments, drift = 0, None, None
    originals = original and _batches(original, index, use)
    for parts in _batches(stream, index, use):
        shares = _shares(parts[0])
        x = parts[0] * shares
        if moments is None:
            moments = np.zeros((x.shape[1], x.shape[1]), np.float32)
        _add_product(moments, x, x, pool)
        tokens += len(x)
        if originals:
            gaps = np.hstack([a - b for a, b in zip(next(originals), parts, strict=True)]) * shares
            if drift is None:
                drift = np.zeros((x.shape[1], gaps.shape[1]), np.float32)
            _add_product(drift, x, gaps, pool)
    assert moments is not None
    moments = np.triu(moments) + np.triu(moments, 1).T
    return Statistics(tokens, moments / tokens, None if drift is None else drift / tokens)

"""Chooses a matrix's scales and codes.

Each group tries some scales that its type can hold exactly, and keeps the one that costs least.
With a metric, each try makes up for every weight's error in the weights after it. Arrays here are
transposed, [columns, rows], so that NumPy's loops run along the rows.
"""

from concurrent.futures import Executor
from typing import NamedTuple

import gguf
import numpy as np

from atomic.convert.quantize.formats import F16_MAX, FORMATS, Bytes, Format, Units
from atomic.convert.quantize.metric import Floats, Metric
from atomic.store.gguf import TensorType

_ROWS_AT_ONCE = 1024
_TRIES = 12
_REFITS = 2

# Of levels that are unevenly spaced, the nearest to each half of a whole number, from -128 on.
_HALVES = np.arange(-128, 128, 0.5) + 0.25
_NEAREST = {
    levels: np.array(levels, np.float32)[np.abs(_HALVES[:, None] - levels).argmin(1)]
    for levels in (FORMATS["IQ4_NL"].levels, FORMATS["MXFP4"].levels)
}


class _Choice(NamedTuple):
    """The last axis is the rows."""

    cost: Floats
    grid: Floats  # the scale, and the minimum if there is one
    levels: Floats


def _over(a: Floats, b: Floats) -> Floats:
    """0 where there is no quotient."""
    out = np.zeros(np.broadcast_shapes(a.shape, b.shape), np.float32)
    np.divide(a, b, out=out, where=np.abs(b) > 1e-30)
    return out


def _as_half(values: Floats) -> Floats:
    return values.clip(-F16_MAX, F16_MAX).astype(np.float16).astype(np.float32)


def _as_power_of_two(values: Floats) -> Floats:
    fractions, exponents = np.frexp(np.abs(values) * np.float32(0.5**0.5))
    powers: Floats = np.ldexp(np.ceil(fractions), exponents) * (np.abs(values) > 1e-30)
    return powers


def _extreme(values: Floats) -> Floats:
    """The value of largest size along the first axis."""
    low, high = values.min(0), values.max(0)
    larger: Floats = np.where(high > -low, high, low)
    return larger


def _nearest(form: Format, steps: Floats) -> Floats:
    """Uses `steps` up."""
    if (nearest := _NEAREST.get(form.levels)) is not None:
        steps *= 2
        steps += 256
        return np.take(nearest, steps.clip(0, 511, out=steps).astype(np.intp))
    np.rint(steps, out=steps).clip(form.levels[0], form.levels[-1], out=steps)
    return steps


def _grids(form: Format, x: Floats) -> Floats:
    """[scale or minimum, tries, ...] for groups that lie along the first axis."""
    top = form.levels[-1]
    if not form.has_minimum:
        near, far = form.reach
        ends = [*np.linspace(near, far, _TRIES) * form.levels[0], form.levels[0]]
        if top != -form.levels[0]:  # the other way up
            ends += [top, *np.linspace(near, far, 4)[1:3] * top]
        return np.multiply.outer(1 / np.array(ends, np.float32), _extreme(x))[None]
    low = np.minimum(x.min(0), 0) if form.factors else x.min(0)  # a factor has no sign
    step = np.maximum(x.max(0) - low, 0) / top
    below, above = (np.float32(each).ravel() for each in np.meshgrid(form.reach, form.reach))
    scales = np.multiply.outer(1 - (below + above) / top, step)
    return np.stack([scales, low + np.multiply.outer(below, step)])


def _unit_halves(form: Format, x: Floats) -> Floats:
    """What the factors of one unit multiply, such that its widest group's usual grid fits."""
    assert form.factors
    groups = x.reshape(-1, form.group, x.shape[1]).swapaxes(0, 1)
    grids = _grids(form, groups)
    usual = grids.mean(1) if form.has_minimum else grids[:, _TRIES // 2 - 1]
    return _as_half(_extreme(usual.swapaxes(0, 1)) / max(form.factors, key=abs))


class _Group:
    def __init__(
        self, form: Format, x: Floats, halves: Floats | None, metric: Metric | None, start: int
    ) -> None:
        self._form, self._x, self._halves = form, x, halves
        own = slice(start, start + form.group)
        self._feedback = np.ascontiguousarray(metric.feedback[own, own].T) if metric else None
        self._weights = metric.weights[own] if metric else np.ones(form.group, np.float32)

    def _held(self, grids: Floats) -> Floats:
        """The nearest that the type can hold."""
        if self._form.powers_of_two:
            return _as_power_of_two(grids)
        if self._halves is None or self._form.factors is None:
            return _as_half(grids)
        halves = self._halves[:, None]
        factors: Floats = np.rint(_over(grids, halves)).clip(*self._form.factors)
        return factors * halves

    def _best_of(self, grids: Floats) -> _Choice:
        grids = self._held(grids)
        steps = self._x[:, None] - grids[1] if self._form.has_minimum else self._x[:, None]
        steps = steps * _over(np.ones_like(grids[0]), grids[0])  # [group, tries, rows]
        if self._feedback is None:
            levels = _nearest(self._form, steps.copy())
            misses = np.subtract(steps, levels, out=steps)
        else:
            levels, misses = np.empty_like(steps), np.empty_like(steps)
            errors = steps.reshape(len(steps), -1)  # each column's takes the place of its steps
            for j, feedback in enumerate(self._feedback):
                misses[j] = steps[j] + (feedback[:j] @ errors[:j]).reshape(grids[0].shape)
                levels[j] = _nearest(self._form, misses[j].copy())
                steps[j] -= levels[j]
            misses -= levels
        costs = np.tensordot(self._weights, np.square(misses, out=misses), 1) * grids[0] ** 2
        if not grids[0].all():  # without a scale there are no steps to count in
            flat = self._whitened(self._x[:, None] - grids[-1] * self._form.has_minimum)
            costs = np.where(grids[0] == 0, np.square(flat).sum(0), costs)
        best, rows = costs.argmin(0), np.arange(costs.shape[1])
        return _Choice(costs[best, rows], grids[:, best, rows], levels[:, best, rows])

    def _whitened(self, values: Floats) -> Floats:
        """Such that the cost is a sum of squares."""
        if self._feedback is None:
            return values
        return np.tensordot(np.sqrt(self._weights)[:, None] * self._feedback, values, 1)

    def _fitted(self, levels: Floats) -> Floats:
        """The grid of least squares for these levels."""
        x, q = self._whitened(self._x), self._whitened(levels)
        if not self._form.has_minimum:
            return _over((x * q).sum(0), (q * q).sum(0))[None]
        one = self._whitened(np.ones((len(x), 1), np.float32))
        x_mean, q_mean = ((values * one).sum(0) / (one * one).sum() for values in (x, q))
        q = q - q_mean * one
        scale = _over((x * q).sum(0), (q * q).sum(0))
        return np.stack([scale, x_mean - scale * q_mean])

    def search(self) -> _Choice:
        best = self._best_of(_grids(self._form, self._x))
        for _ in range(_REFITS):
            other = self._best_of(self._fitted(best.levels)[:, None])
            better = other.cost < best.cost
            best = _Choice(*(np.where(better, a, b) for a, b in zip(other, best, strict=True)))
        return best


def _rounded(rows: Floats, kind: TensorType, metric: Metric | None) -> Bytes:
    form, (count, cols) = FORMATS[kind.name], rows.shape
    order = metric.order if metric else np.arange(cols)
    weights = np.ascontiguousarray(rows.T[order])
    errors, levels = np.empty_like(weights), np.empty_like(weights)
    grids = np.empty((cols // form.group, 1 + form.has_minimum, count), np.float32)
    units = np.empty((cols // kind.block, *grids.shape[1:]), np.float32) if form.factors else grids

    def wanted(start: int, stop: int) -> Floats:
        own: Floats = weights[start:stop]
        return own + metric.amends(start, stop) @ errors[:start] if metric and start else own

    halves = None
    for start in range(0, cols, form.group):
        stop = start + form.group
        if form.factors and start % kind.block == 0:
            halves = _unit_halves(form, wanted(start, start + kind.block))
            units[order[start] // kind.block] = halves
        _, grid, chosen = _Group(form, wanted(start, stop), halves, metric, start).search()
        grids[order[start] // form.group], levels[order[start:stop]] = grid, chosen
        errors[start:stop] = weights[start:stop] - grid[0] * chosen - grid[-1] * form.has_minimum

    factors = np.rint(_over(grids.reshape(len(units), -1, *grids.shape[1:]), units[:, None]))
    if form.factors and form.has_minimum:
        units[:, 1] *= -1  # these types subtract it
    stored = Units(
        _codes_of(form, levels.T).reshape(-1, kind.block),
        units.transpose(2, 0, 1).reshape(-1, units.shape[1]),
        factors.transpose(3, 0, 2, 1).reshape(-1, *factors.shape[2:0:-1]).astype(np.int16),
    )
    return form.encode(stored).reshape(count, -1)


def _codes_of(form: Format, levels: Floats) -> Bytes:
    table = np.zeros(256, np.uint8)
    table[np.subtract(form.levels, form.levels[0])] = range(len(form.levels))
    codes: Bytes = table[(levels - form.levels[0]).astype(np.uint8)]
    return codes


def encode(rows: Floats, kind: TensorType, pool: Executor, metric: Metric | None = None) -> Bytes:
    """[rows, bytes]"""
    if kind.block == 1:
        return gguf.quantize(rows, gguf.GGMLQuantizationType(kind.number)).view(np.uint8)
    apart = rows if metric else rows.reshape(-1, kind.block)  # units that owe each other nothing
    # Cut by the shape alone, so that the threads change no bit.
    pieces = np.array_split(apart, max(1, len(apart) // _ROWS_AT_ONCE))
    parts = pool.map(lambda piece: _rounded(piece, kind, metric), pieces)
    return np.concatenate(list(parts)).reshape(len(rows), -1)

"""What each quantized type can hold, and its bytes. `_kernels/loops/formats.h` reads them.

A weight is `scale * level + minimum`. A group of weights shares a scale and a minimum. Where a unit
has several groups, theirs are whole `factors` times the unit's two F16 numbers.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic.store.gguf import TYPES

BY_NAME = {kind.name: kind for kind in TYPES.values()}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)  # twice E2M1's
F16_MAX = 65504

Bytes = NDArray[np.uint8]


def overflows(values: NDArray[np.floating], type_name: str) -> bool:
    """All but two types keep their weights or their scales in F16."""
    return type_name not in ("F32", "BF16") and bool(max(values.max(), -values.min()) > F16_MAX)


class Units(NamedTuple):
    """Each field has a row for each unit."""

    codes: Bytes  # the levels' indices
    halves: NDArray[np.floating]  # of the scales, then of the minimums if there are any
    factors: NDArray[np.int16]  # [units, halves, groups]


class Format(NamedTuple):
    levels: tuple[int, ...]  # from 0 on if it has a minimum
    group: int
    factors: tuple[int, int] | None  # the least and the greatest
    # What the search tries. Without a minimum: from and to how far the largest weight lies, as a
    # share of the lowest level. With one: by how many steps each end of the range is drawn in.
    reach: tuple[float, ...]
    parts: Callable[[Units], list[Bytes]]
    powers_of_two: bool = False  # are its scales, in place of F16 numbers

    @property
    def has_minimum(self) -> bool:
        return self.levels[0] == 0

    def encode(self, units: Units) -> Bytes:
        return np.concatenate(self.parts(units), axis=1)


def _bits(values: NDArray[np.integer], first: int, count: int, run: int) -> Bytes:
    """`count` bits of each value. Each `run` of values goes into the next bits of `run` bytes."""
    fields = (values >> first & (1 << count) - 1).astype(np.uint8)
    fields = fields.reshape(len(values), -1, 8 // count, run)
    packed = fields[:, :, 0].copy()
    for index in range(1, 8 // count):
        packed |= fields[:, :, index] << np.uint8(index * count)
    return packed.reshape(len(values), -1)


def _halves(units: Units) -> Bytes:
    return np.ascontiguousarray(units.halves, "<f2").view(np.uint8)


def _eight(u: Units) -> list[Bytes]:
    return [_halves(u), u.codes - np.uint8(127)]


def _four(u: Units) -> list[Bytes]:
    return [_halves(u), _bits(u.codes, 0, 4, 16)]


def _five(u: Units) -> list[Bytes]:
    return [_halves(u), _bits(u.codes, 4, 1, 1), _bits(u.codes, 0, 4, 16)]


def _iq4_xs(u: Units) -> list[Bytes]:
    factors = u.factors[:, 0] + 32
    return [_halves(u), _bits(factors, 4, 2, 1), _bits(factors, 0, 4, 1), _bits(u.codes, 0, 4, 16)]


def _mxfp4(u: Units) -> list[Bytes]:
    exponents = np.where(u.halves, np.frexp(u.halves)[1] + 127, 0).astype(np.uint8)
    return [exponents, _bits(np.where(u.codes < 7, 15 - u.codes, u.codes - 7), 0, 4, 16)]


def _ternary(u: Units) -> list[Bytes]:
    return [_bits(u.codes, 0, 2, 32), _halves(u)]


def _q2_k(u: Units) -> list[Bytes]:
    return [_bits(u.factors, 0, 4, 16), _bits(u.codes, 0, 2, 32), _halves(u)]


def _q3_k(u: Units) -> list[Bytes]:
    factors = u.factors[:, 0] + 32
    codes = [_bits(u.codes, 2, 1, 32), _bits(u.codes, 0, 2, 32)]
    return [*codes, _bits(factors, 0, 4, 8), _bits(factors, 4, 2, 4), _halves(u)]


def _six_bit_factors(u: Units) -> list[Bytes]:
    """The first four groups' have a byte each, whose top bits complete the last four's nibbles."""
    early, late = u.factors[:, :, :4], u.factors[:, :, 4:]
    return [_bits(early | late >> 4 << 6, 0, 8, 4), _bits(late, 0, 4, 4)]


def _q4_k(u: Units) -> list[Bytes]:
    return [_halves(u), *_six_bit_factors(u), _bits(u.codes, 0, 4, 32)]


def _q5_k(u: Units) -> list[Bytes]:
    return [_halves(u), *_six_bit_factors(u), _bits(u.codes, 4, 1, 32), _bits(u.codes, 0, 4, 32)]


def _q6_k(u: Units) -> list[Bytes]:
    codes = [_bits(u.codes, 0, 4, 64), _bits(u.codes, 4, 2, 32)]
    return [*codes, _bits(u.factors, 0, 8, 16), _halves(u)]


def _levels(lowest: int, highest: int) -> tuple[int, ...]:
    return tuple(range(lowest, highest + 1))


_ENDS = (-0.25, 0, 0.25, 0.5)

FORMATS = {
    "Q8_0": Format(_levels(-127, 127), 32, None, (0.96, 1.003), _eight),
    "Q6_K": Format(_levels(-32, 31), 16, (-128, 127), (0.86, 1.02), _q6_k),
    "Q5_1": Format(_levels(0, 31), 32, None, _ENDS, _five),
    "Q5_0": Format(_levels(-16, 15), 32, None, (0.88, 1.06), _five),
    "Q5_K": Format(_levels(0, 31), 32, (0, 63), _ENDS, _q5_k),
    "Q4_1": Format(_levels(0, 15), 32, None, _ENDS, _four),
    "Q4_0": Format(_levels(-8, 7), 32, None, (0.86, 1.16), _four),
    "Q4_K": Format(_levels(0, 15), 32, (0, 63), _ENDS, _q4_k),
    "IQ4_NL": Format(IQ4_LEVELS, 32, None, (0.78, 1.12), _four),
    "IQ4_XS": Format(IQ4_LEVELS, 32, (-32, 31), (0.78, 1.12), _iq4_xs),
    "MXFP4": Format(FP4_LEVELS, 32, None, (0.5, 1.5), _mxfp4, powers_of_two=True),
    "Q3_K": Format(_levels(-4, 3), 16, (-32, 31), (0.8, 1.3), _q3_k),
    "Q2_K": Format(_levels(0, 3), 16, (0, 15), (0, 0.18, 0.36, 0.56), _q2_k),
    "TQ2_0": Format(_levels(-1, 1), 256, None, (1.3, 3.6), _ternary),
}

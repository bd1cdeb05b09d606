"""Checks on the numbers that callers pass."""

import numbers
import operator
from array import array
from collections.abc import Iterable
from typing import Any

from atomic._errors import InputError

INT32_MAX = 2**31 - 1


def whole_number(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        limit = f"at least {low}" if int(value) < low else f"at most {high}"
        raise InputError(f"{name} must be {limit}, not {value}")
    return int(value)


def real_number(name: str, value: Any, low: float = -1e30, high: float = 1e30) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or value != value:
        raise InputError(f"{name} must be a number, not {value!r}")
    if value < low or high < value:
        limit = f"at least {low:g}" if value < low else f"at most {high:g}"
        raise InputError(f"{name} must be {limit}, not {value}")
    return float(value)


def token_ids(ids: Iterable[int], vocabulary: int) -> "array[int]":
    try:
        if isinstance(ids, str | bytes | bytearray):
            raise TypeError
        checked = [operator.index(token) for token in ids]
    except TypeError:
        raise InputError(
            "token ids must be a flat list of integers, such as tokenizer.encode returns"
        ) from None
    for token in checked:
        if not 0 <= token < vocabulary:
            raise InputError(f"token id {token} is out of range: use 0 to {vocabulary - 1}")
    return array("i", checked)

"""What bad input raises, and checks that raise it.

A message is one line that names the cause and the cure.
"""

import numbers
import operator
from array import array
from collections.abc import Iterable
from typing import Any

INT32_MAX = 2**31 - 1

CLOSED = "the model is closed; load it again"


def needs_extra(what: str, extra: str) -> str:
    """By the package's name, pip adds an extra from any folder, and compiles nothing again."""
    return f"{what} needs the `{extra}` extra; run `pip install 'atomic-slm[{extra}]'`"


class AtomicError(Exception):
    """The base of every error that bad input causes."""


class ModelError(AtomicError):
    """A model file or checkpoint is missing, damaged, or of a kind that is not supported."""


class InputError(AtomicError, ValueError):
    """An argument, a prompt or a saved session cannot be used."""


class ContextError(InputError):
    """The tokens do not fit in the context."""


class StorageError(AtomicError):
    """The system refused disk space, memory or threads."""


class Notice(UserWarning):
    """Something that the user should know, though the work goes on."""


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

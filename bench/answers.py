"""Whether an answer is the expected one: numbers by their value, and the rest by its words."""

import math
import re
from typing import NamedTuple

_NUMBER = re.compile(
    r"""(?<![\w.^])(?P<minus>(?<!\))[-\u2212][$€£₺¥]?)?
    (?: (?:(?P<whole>\d{1,30})[ ])?(?P<above>\d{1,30})/(?P<below>[1-9]\d{0,29})(?![.,]?\d)
      | (?P<grouped>[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)(?!\d)
      | (?P<plain>\d+(?:\.\d+|(?<!,\d)(?<!,\d\d),\d+(?![,.]?\d))?|\.\d+)
    )(?P<dots>\.\.\.|…)?""",
    re.VERBOSE,
)
_STARTS_WITH_NUMBER = re.compile(r"\s*[-\u2212]?[$€£₺¥]?\s*[-\u2212]?\.?\d")
_ROUNDED, _UNROUNDED = 2, 4  # least decimals, for 6.67 to stand for 6.6667
_NOISE = 1e-9  # of a float that was printed in full


class _Number(NamedTuple):
    value: float
    decimals: float = math.inf
    goes_on: bool = False  # its further decimals are left out, as in 6.66...


def _numbers(text: str, decimal_comma: bool = False) -> list[_Number]:
    """Reads 2,5 as 2.5, and 1,250 as 1250 unless there is a `decimal_comma`."""
    numbers = []
    for found in _NUMBER.finditer(text):
        sign = -1 if found["minus"] else 1
        if found["above"]:
            part = int(found["above"]) / int(found["below"])
            numbers.append(_Number(sign * (int(found["whole"] or 0) + part)))
            continue
        digits = found["plain"] or found["grouped"]
        if found["plain"] or (decimal_comma and re.fullmatch(r"\d+,\d+", digits)):
            digits = digits.replace(",", ".")
        digits = digits.replace(",", "")
        decimals = len(digits.partition(".")[2])
        numbers.append(_Number(sign * float(digits), decimals, bool(decimals and found["dots"])))
    return numbers


def _same(one: _Number, other: _Number) -> bool:
    if math.isclose(one.value, other.value, rel_tol=_NOISE / 1000, abs_tol=_NOISE):
        return True
    if one.value * other.value < 0:
        return False
    short, long = sorted((one, other), key=lambda number: (number.decimals, not number.goes_on))
    per_unit: float = 10.0 ** min(short.decimals, 30)
    excess = (abs(long.value) - abs(short.value)) * per_unit
    if short.goes_on:  # the other may have been rounded up
        return 0 <= excess < 1 + (-1e-6 if long.goes_on else 1e-6)
    is_rounded = short.decimals >= _ROUNDED and long.decimals >= _UNROUNDED
    return is_rounded and abs(excess) <= 0.5


def _all_same(some: list[_Number], others: list[_Number]) -> bool:
    return len(some) == len(others) and all(map(_same, some, others))


def _expected_numbers(expected: str) -> list[_Number]:
    return _numbers(expected) if _STARTS_WITH_NUMBER.match(expected) else []


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def is_exact(answer: str, expected: str) -> bool:
    """Whether they differ in letter case and spacing at most."""
    return answer.casefold().split() == expected.casefold().split()


def matches(answer: str, expected: str) -> bool:
    """Whether a bare answer is right. Units and currency signs do not count."""
    if is_exact(answer, expected):
        return True
    if numbers := _expected_numbers(expected):
        return any(_all_same(_numbers(answer, comma), numbers) for comma in (False, True))
    return _words(answer) == _words(expected) != []


def concludes(reply: str, expected: str) -> bool:
    """Whether a reply in prose is right: by its last number, or else by its first or last words."""
    if numbers := _expected_numbers(expected):
        return _all_same(_numbers(reply)[-len(numbers) :], numbers)
    said, words = _words(reply), _words(expected)
    return bool(words) and words in (said[: len(words)], said[-len(words) :])

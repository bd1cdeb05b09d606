"""Draws numbers, and writes them as people do."""

import re
from collections.abc import Callable
from decimal import Decimal
from random import Random

from atomic.train.tasks.arithmetic import LARGEST_DIVISOR, places

Writer = Callable[[Decimal, re.Match[str]], str]  # of a number, in the place of the one matched

_ONES = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    *("ten", "eleven", "twelve", "thirteen", "fourteen"),
    *("fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")

# The symbol that answers carry, and the ways that questions write an amount.
_CURRENCIES = {
    "$": ("${}",) * 7 + ("{} dollars",) * 3 + ("{}$", "{} bucks", "$ {}", "{} USD"),
    "€": ("€{}", "€{}", "{} euros", "{} euros", "{}€", "{} euro"),
    "£": ("£{}", "£{}", "£{}", "{} quid"),
}


def whole(random: Random, digits: tuple[float, ...] = (20, 42, 24, 14)) -> int:
    """`digits` weighs each length. A quarter of the long ones are round, as in real questions."""
    (length,) = random.choices(range(1, len(digits) + 1), digits)
    number = random.randrange(10 ** (length - 1), 10**length)
    if length > 1 and random.random() < 0.25:
        number -= number % random.choice([5, 10, 10 ** (length - 1)])
    return number


def multiplier(random: Random) -> int:
    return random.randint(2, 12) if random.random() < 0.6 else whole(random, (0, 1))


def divisor(random: Random) -> int:
    return random.randint(2, LARGEST_DIVISOR) * (10 if random.random() < 0.12 else 1)


def with_cents(random: Random) -> Decimal:
    cents = random.choice([random.randrange(1, 100)] * 3 + [50, 50, 25, 75, 99])
    units = 0 if random.random() < 0.08 else whole(random, (50, 38, 10, 2))
    return Decimal(100 * units + cents).scaleb(-2)


def with_tenths(random: Random) -> Decimal:
    return Decimal(10 * whole(random, (3, 1)) + random.choice([5, random.randint(1, 9)])).scaleb(-1)


def with_thousandths(random: Random) -> Decimal:
    return Decimal(random.randint(1, 20_000)).scaleb(-3)


def too_large(random: Random) -> Decimal:
    return Decimal(whole(random, (0, 0, 0, 0, 8, 4, 2, 1, 1, 0.5, 0.5)))


def in_words(number: int) -> str:
    """Below a thousand."""
    if number >= 100:
        return f"{_ONES[number // 100]} hundred" + f" {in_words(number % 100)}" * (number % 100 > 0)
    tens, ones = divmod(number, 10)
    return _ONES[number] if number < 20 else _TENS[tens - 2] + f"-{_ONES[ones]}" * (ones > 0)


class Notation:
    """How one question writes its numbers."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._wordy = random.choices([0, 0.5, 1], [80, 12, 8])[0]
        self._commas = random.random() < 0.25
        self._tight = random.random() < 0.2  # 60km/h
        (self.currency,) = random.choices(list(_CURRENCIES), [8, 1, 1])
        self._money = random.choice(_CURRENCIES[self.currency])

    def number(self, x: Decimal | int) -> str:
        random = self._random
        if not places(Decimal(x)) and random.random() < self._wordy:
            if x <= 20 or (x < 100 and (x % 10 == 0 or random.random() < 0.3)):
                return in_words(int(x)).replace("-", random.choice("-- "))
            if x == 100:
                return random.choice(["a", "one"]) + " hundred"
        if x >= 10**4 and random.random() < 0.15:
            return f"{str(x)[: random.randint(1, 2)]} {random.choice(['million', 'billion'])}"
        return f"{x:,}" if self._commas else str(x)

    def money(self, x: Decimal) -> str:
        if x < 1 and self.currency == "$" and self._random.random() < 0.4:
            return f"{int(x * 100)} cents"
        if not self._money.startswith("{} "):
            return self._money.format(f"{x:,}" if self._commas else x)
        return self._money.format(self.number(x)).removesuffix("s" * (x == 1))

    def measure(self, x: Decimal | int, unit: str) -> str:
        number = self.number(x)
        tight = unit == "%" or (self._tight and len(unit.split()[0]) <= 5)
        if not number[-1].isdigit():
            return f"{number} {'percent' if unit == '%' else unit}"
        return number + " " * (not tight) + unit

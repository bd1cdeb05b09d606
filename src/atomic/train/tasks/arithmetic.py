"""Scratchpads that do arithmetic one column at a time."""

import re
from decimal import ROUND_HALF_UP, Decimal
from itertools import zip_longest

LARGEST_DIVISOR = 12  # also ten times one of these, or 100
CENT = Decimal("0.01")
_DIVISORS = f"I only divide by 1 to {LARGEST_DIVISOR} and by tens"


class OutOfRangeError(Exception):
    """A calculation that is not taught. The message is the scratchpad's last step."""


def places(x: Decimal) -> int:
    return max(0, -int(x.as_tuple().exponent))


def plain(x: Decimal) -> Decimal:
    """Without zeros at the end of its decimals."""
    return Decimal(f"{x.normalize():f}")


def _units(x: Decimal) -> int:
    return int(x.scaleb(places(x)))


def _from_right(x: Decimal | int) -> list[int]:
    return [int(digit) for digit in reversed(f"{Decimal(x):f}") if digit != "."]


def _aligned(a: Decimal, b: Decimal) -> tuple[Decimal, Decimal]:
    step = Decimal(1).scaleb(-max(places(a), places(b)))
    return a.quantize(step), b.quantize(step)


class Working:
    """Collects the steps of one calculation."""

    def __init__(
        self, remainders: bool = False, negatives: bool = False, rounding: str = ""
    ) -> None:
        self.remainders = remainders  # a division stops at the point, and reports what is left
        self.negatives = negatives  # the last subtraction may go below zero
        self.rounding = rounding  # "up", "down" or "rest": what is asked of a division not exact
        self.steps: list[str] = []
        self.suffix = ""  # of the answer, after a division that is not exact

    def _step(self, task: str, columns: list[str], result: object) -> None:
        self.steps.append(f"{task}: {', '.join(columns)}, so {result}")

    def add(self, a: Decimal, b: Decimal) -> Decimal:
        a, b = _aligned(a, b)
        columns, carry = [], 0
        for x, y in zip_longest(_from_right(a), _from_right(b), fillvalue=0):
            columns.append(f"{x}+{y}{'+1' * carry}={x + y + carry}")
            carry = (x + y + carry) // 10
        self._step(f"{a} + {b}", columns, a + b)
        return a + b

    def subtract(self, a: Decimal, b: Decimal, last: bool = False) -> Decimal:
        a, b = _aligned(a, b)
        columns, borrow = [], False
        for x, y in zip_longest(_from_right(a), _from_right(b), fillvalue=0):
            column, borrow = f"{x}-{y}{'-1' * borrow}={(x - y - borrow) % 10}", x - y - borrow < 0
            columns.append(column + " (borrow)" * borrow)
        self._step(f"{a} - {b}", columns, "below zero" if borrow else a - b)
        if borrow and not (last and self.negatives):
            raise OutOfRangeError("These numbers do not fit together")
        return -self.subtract(b, a) if borrow else a - b

    def _times_digit(self, a: int, digit: int, tens: bool = False) -> Decimal:
        columns, carry = [], 0
        for x in _from_right(a):
            columns.append(f"{x}×{digit}{f'+{carry}' if carry else ''}={x * digit + carry}")
            carry = (x * digit + carry) // 10
        product = a * digit * (10 if tens else 1)
        self._step(f"{a} × {digit}{'0' * tens}", columns, product)
        return Decimal(product)

    def multiply(self, a: Decimal, b: Decimal) -> Decimal:
        long, short = _units(a), _units(b)
        if len(str(short)) > len(str(long)):
            long, short = short, long
        if short > 99:
            raise OutOfRangeError("I only multiply by numbers of one or two digits")
        tens, ones = divmod(short, 10)
        parts = [self._times_digit(long, ones)] if ones or not tens else []
        if tens:
            parts.append(self._times_digit(long, tens, tens=True))
        if len(parts) == 2:
            self.add(*parts)
        if places(a * b):
            self.steps.append(f"With the point, {a * b}")
        return a * b

    def divide(self, a: Decimal, b: Decimal) -> Decimal:
        if b == 100:
            self.steps.append(f"{a} ÷ 100: move the point, so {plain(a / b):f}")
            return plain(a / b)
        task, remainders = f"{a} ÷ {b}", self.remainders and not places(a)
        if b > LARGEST_DIVISOR and b % 10 == 0 and b <= 10 * LARGEST_DIVISOR:
            a, b, remainders = plain(a / 10), b // 10, False
            task += f" is {a} ÷ {b}"
        if not 1 <= b <= LARGEST_DIVISOR or places(b):
            raise OutOfRangeError(_DIVISORS)
        columns, quotient, left = [], "", 0
        digits = f"{a:f}" + ("" if remainders else ("" if places(a) else ".") + "00"[places(a) :])
        for index, digit in enumerate(digits):
            if index >= len(f"{a:f}") and not left:
                break
            if digit == ".":
                columns.append("point")
                quotient += digit
                continue
            held = 10 * left + int(digit)
            left = held % int(b)
            columns.append(f"{held}÷{b}={held // int(b)} r{left}")
            quotient += str(held // int(b))
        if left:
            self.suffix = f" remainder {left}" if remainders else "..."
        self._step(task, columns, f"{Decimal(quotient)}{self.suffix.rstrip('.')}")
        return Decimal(quotient)

    def to_cents(self, x: Decimal) -> Decimal:
        if places(x) > 2 and not self.suffix:
            x = x.quantize(CENT, ROUND_HALF_UP)
            self.steps.append(f"To the nearest cent, {x}")
        return x

    def evaluate(self, expression: str) -> Decimal:
        """Of numbers, + - × ÷ and brackets."""
        while bracket := re.search(r"\(([^()]*)\)", expression):
            inner = self._flat(bracket[1].split(), last=False)
            expression = f"{expression[: bracket.start()]}{inner}{expression[bracket.end() :]}"
        result = self._flat(expression.split(), last=True)
        return self._rounded(result) if self.rounding else result

    def _rounded(self, quotient: Decimal) -> Decimal:
        left, self.suffix = self.suffix.removeprefix(" remainder "), ""
        if self.rounding == "rest":
            if places(quotient):
                raise OutOfRangeError(_DIVISORS)
            self.steps.append(f"What is left over, {left or 0}")
            return Decimal(left or 0)
        if not left and quotient == int(quotient):
            return quotient
        whole = int(quotient) + (self.rounding == "up")
        self.steps.append(f"Rounded {self.rounding}, {whole}")
        return Decimal(whole)

    def _flat(self, words: list[str], last: bool) -> Decimal:
        values, signs = [Decimal(word) for word in words[::2]], words[1::2]
        while signs:
            if self.suffix:
                raise OutOfRangeError("I cannot go on from a division that is not exact")
            at = next((index for index, sign in enumerate(signs) if sign in "×÷"), 0)
            sign, (a, b) = signs.pop(at), values[at : at + 2]
            if sign == "-":
                result = self.subtract(a, b, last and not signs)
            else:
                result = {"+": self.add, "×": self.multiply, "÷": self.divide}[sign](a, b)
            values[at : at + 2] = [result]
        return values[0]

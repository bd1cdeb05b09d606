"""Questions whose answer is one expression over their numbers."""

import re
from decimal import Decimal
from typing import NamedTuple

from atomic.chat import DECLINED
from atomic.train.tasks import expressions, numbers, turkish
from atomic.train.tasks.arithmetic import CENT, OutOfRangeError, Working, places, plain
from atomic.train.tasks.cast import SLOT, Cast
from atomic.train.tasks.numbers import Notation
from atomic.train.tasks.problem import Language, Problem

TOO_LARGE = "I only work with numbers of up to four digits"

# They name slots. A wording may lack some terms.
FORMULAS = {
    "gain_loss": "start + gain + gain2 - loss - loss2",
    "budget": "start - loss - loss2 - loss3",
    "add": "a + b + c",
    "subtract": "a - b",
    "price_extra": "count × each + extra",
    "multiply": "count × each",
    "divide": "total ÷ count",
    "change": "paid - count × each",
    "two_purchases": "count × each + count2 × each2",
    "share_rest": "(total - kept) ÷ count",
    "product_less": "count × each - loss",
    "distance": "speed × time",
    "speed": "distance ÷ time",
    "duration": "distance ÷ speed",
    "discount": "price - price × percent ÷ 100",
    "markup": "price + price × percent ÷ 100",
    "percent": "price × percent ÷ 100",
    "area": "length × width",
    "perimeter": "(length + width) × 2",
    "worded_add": "a + b",
    "worded_subtract": "a - b",
    "worded_multiply": "each × count",
    "worded_divide": "total ÷ count",
    "worded_double": "each × 2",
    "worded_half": "total ÷ 2",
}

_HOURS, _SECONDS = ("hours", "hours", "hours", "hrs", "h"), ("seconds", "seconds", "s", "sec")
_PER_HOUR = ("{} per hour", "{} an hour", "{}/hour")


class _Motion(NamedTuple):
    answer: str
    distances: tuple[str, ...]
    speeds: tuple[str, ...]
    times: tuple[str, ...]


_KM = _Motion(
    "km",
    ("km", "km", "kilometers", "kilometres"),
    ("km/h",) * 6 + ("kph", "kmh", "km/hr", "kmph", *_PER_HOUR),
    _HOURS,
)
_MILES = _Motion("miles", ("miles",), ("mph", "mph", "mph", "mi/h", *_PER_HOUR), _HOURS)
_METRES = _Motion("m", ("m", "meters", "metres"), ("m/s", "m/s", "{} per second"), _SECONDS)
_BY_MINUTE = _Motion("m", _METRES.distances, ("m/min", "{} per minute"), ("minutes", "min"))
_SPEED_UNITS = {_KM: "km/h", _MILES: "mph", _METRES: "m/s", _BY_MINUTE: "m/min"}
_SIDES = {"cm": "cm", "m": "m", "meters": "m", "metres": "m", "feet": "feet", "inches": "inches"}
_SIGNS = {
    "+": ("plus",),
    "-": ("minus",),
    "×": ("times", "multiplied by", "times"),
    "÷": ("divided by", "over", "divided by"),
}


def _expression_for(rule: str, slots: list[str]) -> str:
    """Leaves out the terms that the wording lacks, and orders the rest as it does."""
    terms = expressions.parsed(FORMULAS[rule])
    return expressions.written(
        tuple(term for term in terms if next(expressions.operands((term,))) in slots),
        lambda slot: slots.index(slot) if slot in slots else len(slots),
    )


def _draw(cast: Cast, rule: str, slot: str, cents: bool, tenths: bool) -> Decimal:
    random, divides = cast.random, "÷ " + slot in FORMULAS[rule]
    if slot == "percent":
        return Decimal(
            5 * random.randint(1, 16) if random.random() < 0.7 else random.randint(1, 99)
        )
    if slot == "speed" and divides:
        return Decimal(random.randint(2, 12) * random.choice([1, 10, 10]))
    if divides:
        return Decimal(numbers.divisor(random))
    if slot == "time" and random.random() < 0.1:
        return Decimal(random.choice(["1", "1.5", "2.5", "0.5", "3.5", "4.5"]))
    if slot in ("count", "count2", "time", "width"):
        return Decimal(numbers.multiplier(random))
    if cents and random.random() < 0.75:
        return numbers.with_cents(random)
    if tenths and random.random() < 0.75:
        return numbers.with_tenths(random)
    if slot in ("each", "each2", "speed", "length"):
        return Decimal(
            numbers.whole(random, (12, 55, 27, 6) if slot == "speed" else (35, 40, 16, 9))
        )
    return Decimal(numbers.whole(random, (4, 50, 30, 16) if slot == "price" else (20, 42, 24, 14)))


def _make_exact(values: dict[str, Decimal], expression: str) -> None:
    """Raises the first number until the division leaves nothing over."""
    first, last = re.findall(r"\w+", expression)[0], expression.split()[-1]
    if last == "100":
        values[first] += -values[first] % 20 * (not places(values[first]))
    else:
        step = (values.get(last) or Decimal(last)).scaleb(-places(values[first]))
        values[first] += (step - (values[first] - values.get("kept", 0)) % step) % step


def _push_out_of_range(cast: Cast, values: dict[str, Decimal], expression: str) -> None:
    random = cast.random
    product = re.search(r"([a-z]\w*) × ([a-z]\w*)", expression)
    if (divisor := expression.partition("÷ ")[2]) in values and random.random() < 0.6:
        values[divisor] = Decimal(numbers.whole(random, (0, 8, 2)))
    elif product and "percent" not in values and random.random() < 0.4:
        for slot in product.groups():
            values[slot] = Decimal(numbers.whole(random, (0, 0, 3, 1)))
    else:
        for slot in random.choices(
            [s for s in values if s != "percent"], k=random.choice([1, 1, 2])
        ):
            values[slot] = numbers.too_large(random)


def _measures(cast: Cast, rule: str, notation: Notation, values: dict[str, Decimal]) -> str:
    """Fills the slots that carry a unit. Returns the answer's unit."""
    choice = cast.random.choice
    if "percent" in values:
        sign = choice(["%"] * 8 + ["percent", "percent", "per cent"])
        cast.slots["percent"] = notation.measure(values["percent"], sign)
    if rule in ("area", "perimeter"):
        side = choice(list(_SIDES))
        cast.slots |= {slot: notation.measure(x, side) for slot, x in values.items()}
        return "square " * (rule == "area") + _SIDES[side]
    if rule not in ("distance", "speed", "duration"):
        return ""
    motion = choice([_KM] * 6 + [_MILES] * 3 + [_METRES, _METRES, _BY_MINUTE])
    distance, time = choice(motion.distances), choice(motion.times)
    if values.get("time") == 1 and len(time) > 1:
        time = time.removesuffix("s")
    units = {"distance": distance, "time": time, "speed": choice(motion.speeds).format(distance)}
    cast.slots |= {slot: notation.measure(x, units[slot]) for slot, x in values.items()}
    cast.slots |= {
        "step": notation.measure(values.get("speed", 0), distance),
        "distance_units": choice(motion.distances[-2:]),
        "time_units": motion.times[0],
        "time_unit": motion.times[0][:-1],
    }
    return {"distance": motion.answer, "speed": _SPEED_UNITS[motion]}.get(rule, motion.times[0])


def solve(
    expression: str, working: Working, currency: str = "", unit: str = ""
) -> tuple[list[str], str]:
    """The steps and the answer."""
    if re.search(r"(?<![.\d])\d{5}", expression):
        return [TOO_LARGE], DECLINED
    first = f"Work out {expression}"
    try:
        result = working.evaluate(expression)
    except OutOfRangeError as error:
        return [first, *working.steps, str(error)], DECLINED
    result = plain(working.to_cents(result) if currency else result)
    if working.suffix == "..." or (currency and places(result)):
        result = result.quantize(CENT) if places(result) <= 2 else result
    return [first, *working.steps], f"{currency}{result:f}{working.suffix} {unit}".rstrip()


def word_problem(cast: Cast, rule: str, in_range: bool = True) -> Problem:
    random, wording = cast.random, cast.expand(rule)
    found = SLOT.findall(wording.replace("{step}", "{speed}"))
    expression = _expression_for(rule, [slot for _, slot in found])
    slots = list(dict.fromkeys(re.findall(r"[a-z]\w*", expression)))
    priced = {slot for sign, slot in found if sign and slot in slots}
    worded, measured = rule.startswith("worded"), "{unit}" in wording
    cents = random.random() < (0.15 if "percent" in slots else 0.35)
    tenths = (worded or measured) and random.random() < 0.08
    exact = "÷" in expression and random.random() < (0.6 if "percent" in slots else 0.85)
    for attempt in range(100):
        values = {slot: _draw(cast, rule, slot, cents and slot in priced, tenths) for slot in slots}
        if exact:
            _make_exact(values, FORMULAS[rule])
        if not in_range:
            _push_out_of_range(cast, values, expression)
        notation = Notation(random)
        for slot, x in values.items():
            cast.slots[slot] = notation.money(x) if slot in priced else notation.number(x)
        unit = _measures(cast, rule, notation, values) or (cast["unit"] if measured else "")
        counted = rule in ("divide", "share_rest") and not priced and not measured
        steps, answer = solve(
            re.sub(r"[a-z]\w*", lambda slot: str(values[slot[0]]), expression),  # noqa: B023
            Working(remainders=counted, negatives=worded and attempt == 0),
            notation.currency * bool(priced),
            unit * (not priced),
        )
        if (answer != DECLINED) == in_range:
            break
    text = cast.fill(re.sub(r"\{\$([xy])\}", r"${\1}", wording))
    return Problem(wording, text, steps, answer, tuple(sorted(values.values())))


def drill(cast: Cast) -> Problem:
    """One long division or product, with next to no question: practice of the tables."""
    random = cast.random
    a, b = random.randint(10, 9999), random.randint(2, 12)
    sign, b = ("÷", b) if random.random() < 0.55 else ("×", random.randint(3, 9))
    if sign == "÷" and random.random() < 0.7:
        a -= a % b
    steps, answer = solve(f"{a} {sign} {b}", Working())
    text = f"{a} {'/' if sign == '÷' else '*'} {b}"
    return Problem("drill", text, steps, answer, tuple(sorted([a, b])))


def bare_expression(cast: Cast, in_range: bool = True, language: Language = "en") -> Problem:
    random, wording = (
        cast.random,
        cast.expand("tr_expression" if language == "tr" else "expression"),
    )
    while True:
        signs = random.choices("+-×÷", [3, 3, 3, 2], k=random.choice([1, 1, 1, 2]))
        fractions = [numbers.with_tenths, numbers.with_cents, numbers.with_thousandths]
        decimals = random.choice(fractions + [numbers.whole] * (12 if language == "tr" else 30))
        values = [Decimal(decimals(random) if random.random() < 0.98 else 0)]
        for sign in signs:
            draw = {"×": numbers.multiplier, "÷": numbers.divisor}.get(sign, decimals)
            values.append(Decimal(draw(random) if random.random() < 0.97 else random.randint(0, 1)))
        if signs[0] == "÷" and values[1] and random.random() < 0.7:
            values[0] += values[1] - values[0] % values[1]
        if signs[0] == ("×" if random.random() < 0.5 else "-") and values[0] < values[1] * 99:
            values[:2] = sorted(values[:2], reverse=signs[0] == "-")
        if not in_range:
            large = numbers.too_large(random) if random.random() < 0.4 else None
            values = [max(x, Decimal(numbers.whole(random, (0, 1, 1, 1)))) for x in values]
            at = random.randrange(len(values))
            values[at] = large or values[at]
        layout = "({} {} {}) {} {}" if len(signs) == 2 and random.random() < 0.25 else ""
        layout = layout or " ".join(["{}"] * (2 * len(signs) + 1))

        def written(operands: list[str], operators: list[str], layout: str = layout) -> str:
            pairs = zip(operands, [*operators, ""], strict=True)
            return layout.format(*(word for pair in pairs for word in pair))

        expression = written(list(map(str, values)), signs)
        steps, answer = solve(expression, Working(negatives=True))
        if (answer != DECLINED) == in_range:
            break
    if language == "tr" and random.random() < 0.7:
        wordy = max(values) < 200 and not any(map(places, values)) and random.random() < 0.3
        words = [turkish.in_words(int(x)) if wordy else str(x) for x in values]
        typed = written(words, [random.choice(turkish.SIGNS[s]) for s in signs])
    elif language == "en" and random.random() < 0.25:
        notation = Notation(random)
        typed = written(
            list(map(notation.number, values)), [random.choice(_SIGNS[s]) for s in signs]
        )
    else:
        typed = expression.replace("×", random.choice("***xx×")).replace("÷", random.choice("///÷"))
        typed = typed.replace(" ", "" if random.random() < 0.4 else " ")
        if random.random() < 0.1:
            typed = re.sub(r"(?<![\d.])(\d)(\d{3})(?!\d)", r"\1 \2", typed)
    text = cast.fill(wording, expr=turkish.with_decimal_comma(typed) if language == "tr" else typed)
    return Problem(wording, text, steps, answer, tuple(sorted(values)), language)

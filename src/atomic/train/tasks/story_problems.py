"""Gives a story new numbers that keep it sound, and solves it."""

import math
import re
from decimal import Decimal
from random import Random

from atomic.chat import DECLINED
from atomic.train.tasks import expressions, numbers, retelling, turkish
from atomic.train.tasks.arithmetic import Working, places
from atomic.train.tasks.cast import Cast
from atomic.train.tasks.expressions import Sum, operands, value_of
from atomic.train.tasks.problem import NOT_LEARNT, Language, Problem
from atomic.train.tasks.stories import Story, stories
from atomic.train.tasks.word_problems import solve

# Not an ordinal, a time of day or part of a fraction.
QUANTITY = re.compile(
    r"(?<![\d.:])(?<!\d/)(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![.:/]?\d|(?:st|nd|rd|th)\b)"
)
_PERCENT = re.compile(r"(?:%|[yY]üzde )(\d+)|(\d+) ?(?:%|per ?cent)")
_ASKED_UNIT = re.compile(
    rf"[Hh]ow many (?:more |fewer |total )?((?:square |cubic )?(?:{retelling.MEASURES}))\b[^.]*$"
)
_SYMBOLS = {"dollars": "$", "euros": "€"}
_ATTEMPTS = 12
_ONE_STEP_PASSED_OVER = 0.55  # or the model learns to end an expression after two numbers

_Values = dict[str, Decimal]


def _name(number: str) -> str:
    return f"{Decimal(number.replace(',', '')).normalize():f}"


def given_in(text: str) -> _Values:
    """The quantities by their operands' names, in the order of the text."""
    return {_name(x): Decimal(x.replace(",", "")) for x in QUANTITY.findall(text)}


def terms_of(story: Story) -> Sum:
    return expressions.parsed(re.sub(r"[\d.]+", lambda x: _name(x[0]), story.expression))


def _make_exact(terms: Sum, values: _Values, free: list[str]) -> None:
    """Raises a number of each dividend until its division leaves nothing over."""
    for term in terms:
        for factor in term.over + term.under:
            if not isinstance(factor, str):
                _make_exact(factor, values, free)
        if not term.under or not (
            divisor := int(math.prod(value_of(f, values) for f in term.under))
        ):
            continue
        for factor in term.over:
            parts = [factor] if isinstance(factor, str) else factor
            lone = (p if isinstance(p, str) else p.over[0] for p in parts)
            if name := next((each for each in lone if each in free), None):
                assert isinstance(name, str)
                others = math.prod(value_of(f, values) for f in term.over if f is not factor)
                step = Decimal(divisor // math.gcd(divisor, int(others))).scaleb(
                    -places(values[name])
                )
                values[name] += (step - value_of(factor, values) % step) % step
                break


def _redrawn(random: Random, terms: Sum, given: _Values, text: str, in_range: bool) -> _Values:
    """Mostly of like sizes, which hint at the operation as they do in real problems."""
    constants = {name[1:] for name in operands(terms) if name[0] == "#"} - {*operands(terms)}
    percents = {a or b for a, b in _PERCENT.findall(text)}
    divisors = {f for term in terms for f in term.under if isinstance(f, str)}
    how = random.choices(["like", "small", "any"], [62, 20, 18])[0]
    scale, values, free = math.exp(random.uniform(-0.9, 1)), dict(given), []
    for name, x in given.items():
        if name in constants or x in (0, 1):
            continue
        if name in percents:
            values[name] = Decimal(5 * random.randint(1, 16))
        elif name in divisors:
            large = numbers.whole(random, (0, 8, 2))
            values[name] = Decimal(numbers.divisor(random) if in_range else large)
        elif 1800 <= x <= 2100 and x % 50:  # a year
            values[name] += random.randint(-15, 15)
        else:
            like = float(x.scaleb(places(x))) * scale * random.uniform(0.6, 1.5)
            units = max(2, round(like) + random.randint(-2, 2))
            if how != "like" and not places(x):
                units = random.randint(2, 20) if how == "small" else numbers.whole(random)
            elif units > 20 and x.scaleb(places(x)) % 5 == 0 and random.random() < 0.6:
                units -= units % 5
            values[name] = Decimal(max(2, units)).scaleb(-places(x))
            free.append(name)
    values |= {name: Decimal(name[1:]) for name in operands(terms) if name[0] == "#"}
    if how != "like":  # keeps which is the larger
        whole = sorted((name for name in free if not places(given[name])), key=given.__getitem__)
        values |= zip(whole, sorted(values[name] for name in whole), strict=True)
    _make_exact(terms, values, free)
    return values


def solved(story: Story, text: str, values: _Values, unit: str) -> tuple[list[str], str]:
    """The steps and the answer, for the `text` of a story whose quantities have these values."""
    order = list(given_in(text))
    expression = expressions.written(
        terms_of(story),
        lambda name: len(order) + float(name[1:]) if name[0] == "#" else order.index(name),
        lambda name: name[1:] if name[0] == "#" else str(values[name]),
    )
    priced = unit in ("$", "€", "£")
    working = Working(remainders=bool(story.rounding), rounding=story.rounding)
    return solve(expression, working, unit * priced, unit * (not priced))


def _unit(story: Story, text: str) -> str:
    asked = _ASKED_UNIT.search(text)
    return _SYMBOLS.get(asked[1], asked[1]) if asked else story.unit


def _decimals(answer: str) -> int:
    return len(found[0]) if (found := re.search(r"(?<=\d\.)[\d.]+", answer)) else 0


def story_problem(cast: Cast, in_range: bool = True, *, language: Language) -> Problem:
    random = cast.random
    story = random.choice(choices := stories(language, cast.grammar.split, answered=True))
    while len([*operands(terms_of(story))]) < 3 and random.random() < _ONE_STEP_PASSED_OVER:
        story = random.choice(choices)
    text = retelling.retold(cast.grammar.expand_line(story.wording, random), cast, language)
    terms, given, unit = terms_of(story), given_in(text), _unit(story, text)
    decimals = 2 if "." in story.expression or "#100" in story.expression else 0
    for attempt in range(_ATTEMPTS + 1):
        values = dict(given)
        if attempt < _ATTEMPTS:
            try:
                values = _redrawn(random, terms, given, text, in_range)
            except ArithmeticError:  # a divisor came to zero
                continue
            if story.rounding and (first := next(operands(terms))) in given:
                values[first] += random.randint(0, 5)
        steps, answer = solved(story, text, values, unit)
        sound = _decimals(answer) <= decimals and "below zero" not in "".join(steps)
        if sound and (answer != DECLINED) == in_range:
            break
    write = turkish.number_writer(random) if language == "tr" else _number_writer(random)
    text = QUANTITY.sub(lambda found: write(values[_name(found[0])], found), text)
    if language == "en":
        text, answer = retelling.with_other_money(text, answer, random)
    used = sorted(values[name] for name in {*operands(terms)} & {*given})
    return Problem(story.wording, text, steps, answer, tuple(used), language)


def _number_writer(random: Random) -> numbers.Writer:
    wordy = random.choices([0, 0.5, 1], [74, 12, 14])[0]
    spaced = random.random() < 0.08  # 1 200

    def write(x: Decimal, found: re.Match[str]) -> str:
        bare = found.string[: found.start()][-1:] in " ([" and not re.match(
            r"[\w%$]", found.string[found.end() :]
        )
        spoken = x < 100 or (x < 1000 and (x % 100 == 0 or random.random() < 0.2))
        if bare and spoken and not places(x) and random.random() < wordy:
            return numbers.in_words(int(x)).replace("-", random.choice("--- "))
        return f"{x:,}".replace(",", " ") if spaced else str(x)

    return write


def unanswerable(cast: Cast, language: Language) -> Problem:
    random = cast.random
    story = random.choice(stories(language, cast.grammar.split, answered=False))
    text = retelling.with_other_names(
        cast.grammar.expand_line(story.wording, random), cast, language
    )
    text = re.sub(r"(?<!\d)[2-9]|(?<=\d)[1-9]", lambda _: str(random.randint(2, 9)), text)
    return Problem(story.wording, text, [NOT_LEARNT], DECLINED, (text,), language)

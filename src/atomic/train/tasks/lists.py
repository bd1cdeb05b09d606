"""Questions on lists of numbers. The scratchpad letters the items, so as to keep its place."""

import re
from decimal import Decimal
from itertools import accumulate
from random import Random

from atomic.chat import DECLINED, normalized
from atomic.train.tasks import numbers
from atomic.train.tasks.arithmetic import Working
from atomic.train.tasks.cast import Cast
from atomic.train.tasks.problem import Language, Problem
from atomic.train.tasks.word_problems import TOO_LARGE, solve

LONGEST = 7
_LETTERS = "abcdefg"
_EXTREMES = {
    "minimum": ("smallest", "smallest", "lowest", "least", "minimum"),
    "maximum": ("largest", "highest", "greatest", "biggest", "maximum"),
}
_OF_TWO = {"smaller_of_two": "minimum", "larger_of_two": "maximum"}


def draw_list(random: Random, length: int = 0) -> list[int]:
    length = length or random.choices(range(3, LONGEST + 1), [4, 6, 7, 4, 1.5])[0]
    digits = random.choices([(1,), (1, 3), (1, 3, 3), (1, 2, 2, 3)], [22, 58, 14, 6])[0]
    return [numbers.whole(random, digits) * (random.random() > 0.01) for _ in range(length)]


def written(random: Random, items: list[int], with_and: bool = True) -> str:
    separator = random.choices([", ", ",", " ", "; "], [74, 12, 12, 2])[0]
    if separator == "," and "," not in normalized(",".join(map(str, items))):  # as one number
        separator = ", "
    if with_and and separator == ", " and random.random() < 0.25:
        return f"{', '.join(map(str, items[:-1]))}{random.choice([' and', ', and'])} {items[-1]}"
    brackets = random.choices(["{}", "[{}]", "({})", "{{{}}}"], [76, 20, 2, 2])[0]
    return brackets.format(separator.join(map(str, items)))


def _draw_progression(random: Random) -> list[int]:
    length, start = random.choice([3, 4, 4, 4, 5, 5, 6]), numbers.whole(random, (40, 42, 13, 5))
    if random.random() < 0.15:
        ratio = random.choice([2, 2, 2, 3, 3, 4, 5, 10])
        items = [(start % 25 + 1) * ratio**index for index in range(length)]
    else:
        step = numbers.whole(random, (58, 35, 7))
        items = [(start - 1) + step * index for index in range(length + 1)]
        items = items[:0:-1] if random.random() < 0.25 else items[:-1]
    return items if max(items) < 10**4 else _draw_progression(random)


def _draw_irregular(random: Random) -> list[int]:
    """A sequence with no constant step or ratio."""
    start, length = random.randint(1, 9), random.randint(4, 6)
    sums = [start, start + random.randint(0, 3)]
    while len(sums) < length:
        sums.append(sums[-1] + sums[-2])
    return random.choice(
        [
            sums,
            [(start + index) ** 2 for index in range(length)],
            list(accumulate(range(start, start + length))),
            draw_list(random, length),
        ]
    )


def _next_term(items: list[int]) -> tuple[list[str], str]:
    """Finds the rule in the first two terms, and checks it on the last two."""
    a, b, y, z = map(Decimal, items[:2] + items[-2:])
    working, rising = Working(), b >= a
    working.steps.append(f"The terms are {', '.join(map(str, items))}")
    if (z >= y) == rising:
        last = working.subtract(*((z, y) if rising else (y, z)))
        step = working.subtract(*((b, a) if rising else (a, b)))
        if step == last and (rising or z >= step):
            working.steps.append(f"Each step is {'+' if rising else '-'}{step}")
            return working.steps, str(working.add(z, step) if rising else working.subtract(z, step))
        if a and b % a == 0 and 2 <= b // a <= 10 and z == y * (b // a):
            working.steps.append(f"Each step is ×{b // a}")
            return working.steps, str(working.multiply(z, b // a))
    return [*working.steps, "I see no constant step or ratio"], DECLINED


def _solve(rule: str, items: list[int]) -> tuple[list[str], str]:
    if max(items) >= 10**4:
        return [TOO_LARGE], DECLINED
    lettered = [f"{letter}= {item}" for letter, item in zip(_LETTERS, items, strict=False)]
    if rule == "progression":
        return _next_term(items)
    if rule == "reverse":
        steps = [f"Reverse {', '.join(lettered)}", f"Backwards, {', '.join(lettered[::-1])}"]
        return steps, ", ".join(map(str, items[::-1]))
    if rule in _EXTREMES:
        best = accumulate(items, min if rule == "minimum" else max)
        notes = [f"{entry} (keep {x})" for entry, x in zip(lettered, best, strict=True)]
        answer = (min if rule == "minimum" else max)(items)
        return [f"Find the {_EXTREMES[rule][0]}: {', '.join(notes)}"], str(answer)
    if rule.startswith("count"):
        hits = [item % 2 == (rule == "count_odd") for item in items]
        notes = [
            f"{entry} ({'yes' if hit else 'no'}, {count})"
            for entry, hit, count in zip(lettered, hits, accumulate(map(int, hits)), strict=True)
        ]
        return [f"Count the {rule[6:]} ones: {', '.join(notes)}"], str(sum(hits))
    total = " + ".join(map(str, items))
    if rule == "list_sum":
        return solve(total, Working())
    return solve(f"({total}) ÷ {len(items)}", Working())


def list_problem(
    cast: Cast, rule: str, in_range: bool = True, language: Language = "en"
) -> Problem:
    random, wording = cast.random, cast.expand(f"tr_{rule}" if language == "tr" else rule)
    if rule == "progression":
        items = _draw_progression(random) if in_range else _draw_irregular(random)
    else:
        length = random.choice([3, 3, 3, 4, 4, 5]) if rule in ("average", "list_sum") else 0
        items = draw_list(random, 2 if rule in _OF_TWO else length)
        if rule == "average" and random.random() < 0.75:
            items[-1] += -sum(items) % len(items)
        if not in_range:
            items[random.randrange(len(items))] = int(numbers.too_large(random))
    rule = _OF_TWO.get(rule, rule)
    listed = written(random, items, with_and=rule != "progression")
    text = cast.fill(
        wording,
        list=re.sub(",? and", " ve", listed) if language == "tr" else listed,
        n=random.choice([str(len(items)), numbers.in_words(len(items))]),
        even=rule.removeprefix("count_"),
        least=random.choice(_EXTREMES.get(rule, ("",))),
        a=str(items[0]),
        b=str(items[1]),
    )
    return Problem(wording, text, *_solve(rule, items), tuple(sorted(items)), language)

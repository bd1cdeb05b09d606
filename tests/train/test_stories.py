import re
from fractions import Fraction
from math import ceil, floor
from random import Random

import pytest

from atomic.chat import DECLINED
from atomic.train.tasks import expressions, stories, story_problems, turkish
from atomic.train.tasks.cast import Cast
from atomic.train.tasks.grammar import grammar_for
from atomic.train.tasks.stories import Story


def value_of(expression):
    python = re.sub(r"[\d.]+", r"Fraction('\g<0>')", expression)
    return eval(python.replace("×", "*").replace("÷", "/").replace("#", ""), {"Fraction": Fraction})


def told(monkeypatch, line, count=60, language="en"):
    ((_, story),) = stories.stories_in(line)
    monkeypatch.setattr(story_problems, "stories", lambda *_, **__: [story])
    casts = (Cast(grammar_for("train"), Random(seed)) for seed in range(count))
    return [story_problems.story_problem(cast, language=language) for cast in casts]


@pytest.mark.parametrize(
    ("expression", "written"),
    [
        ("3 + 1", "1 + 3"),
        ("3 - 1 + 2", "2 + 3 - 1"),
        ("9 - (2 + 1)", "9 - 1 - 2"),
        ("9 - (2 - 1)", "1 + 9 - 2"),
        ("6 / 3 * 4", "4 × 6 ÷ 3"),
        ("8 / (4 / 2)", "2 × 8 ÷ 4"),
        ("5 * (3 + 2)", "(2 + 3) × 5"),
    ],
)
def test_an_expression_has_one_spelling(expression, written):
    assert expressions.written(expressions.parsed(expression), int) == written


def test_respelling_keeps_the_value():
    random = Random(0)

    def drawn(depth):
        if not depth or random.random() < 0.3:
            return str(random.randint(1, 9999))
        return f"({drawn(depth - 1)} {random.choice('+-*/')} {drawn(depth - 1)})"

    for expression in (drawn(3) for _ in range(300)):
        respelt = expressions.written(expressions.parsed(expression), int)
        assert value_of(respelt) == value_of(expression)


def test_endings_share_their_story_and_its_split():
    found = list(stories.stories_in("A rope is 8 m.\n  Half? = 8 / #2 m\n  Its weight? = ?\n"))
    assert [story for _, story in found] == [
        Story("A rope is 8 m. Half?", "8 / #2", "", "m"),
        Story("A rope is 8 m. Its weight?", "", "", ""),
    ]
    assert found[0][0] == found[1][0]


@pytest.mark.parametrize("language", ["en", "tr"])
@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_every_story_has_the_numbers_of_its_expression(language, split):
    grammar, random = grammar_for("train"), Random(0)
    for story in stories.stories(language, split, answered=True):
        given = story_problems.given_in(grammar.expand_line(story.wording, random))
        named = expressions.operands(story_problems.terms_of(story))
        assert {name for name in named if name[0] != "#"} <= given.keys(), story


def test_new_numbers_reach_both_the_text_and_the_answer(monkeypatch):
    problems = told(monkeypatch, "Weekly: A= 15 for B= 5; C= 8. Total? = 15 / 5 * 8 * #7")
    assert len({problem.answer for problem in problems}) > 30
    for problem in problems:
        if found := re.search(r"A= (\d+) for B= (\d+); C= (\d+)", problem.text):
            a, b, c = map(int, found.groups())
            assert problem.steps[0] == f"Work out {a} × {c} × 7 ÷ {b}"
            assert int(problem.answer) * b == a * c * 7


@pytest.mark.parametrize(("name", "whole"), [("up", ceil), ("down", floor), ("rest", None)])
def test_what_is_asked_of_a_remainder(monkeypatch, name, whole):
    problems = told(monkeypatch, f"25 go in cars of 4. How many? = {name}(25 / 4)")
    assert sum(len(problem.steps) == 3 for problem in problems) > 30
    for problem in problems:
        a, b = map(int, re.findall(r"\d+", problem.steps[0]))
        assert int(problem.answer) == (whole(a / b) if whole else a % b)


def test_a_story_never_goes_below_zero(monkeypatch):
    for problem in told(monkeypatch, "Of 20, 9 leave and then 10. Left? = 20 - 9 - 10"):
        assert problem.answer != DECLINED
        assert int(problem.answer) == value_of(problem.steps[0].removeprefix("Work out "))


@pytest.mark.parametrize(
    ("number", "words"),
    [(0, "sıfır"), (7, "yedi"), (40, "kırk"), (100, "yüz"), (256, "iki yüz elli altı")],
)
def test_turkish_number_words(number, words):
    assert turkish.in_words(number) == words

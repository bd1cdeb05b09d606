"""The generator's answers are checked here by other means than it uses to make them."""

import hashlib
import re
from collections import Counter
from fractions import Fraction
from importlib import resources
from random import Random
from typing import get_args

import pytest

from atomic.chat import DECLINED
from atomic.train.tasks import generator, logic, question_sets
from atomic.train.tasks.cast import Cast
from atomic.train.tasks.grammar import Split, _lines, grammar_for
from atomic.train.tasks.word_problems import FORMULAS

NUMBER = r"\d+(?:\.\d+)?"
LOGIC = ("comparison", "modus_ponens", "modus_tollens", "syllogism")


def examples(kind, count=150, **splits):
    random = Random(kind)
    return [generator.example(kind, random, **splits) for _ in range(count)]


def value_of(expression):
    python = re.sub(NUMBER, r"Fraction('\g<0>')", expression).replace("×", "*").replace("÷", "/")
    return eval(python, {"Fraction": Fraction})


@pytest.mark.parametrize(
    "kind",
    [*(k for k in FORMULAS if k in generator.KINDS), "expression", "average", "list_sum", "story"],
)
def test_the_answer_is_the_value_of_the_first_step(kind):
    for example in examples(kind):
        expression = re.search(r"[(\d].*(?=\.$)", example.steps[0])[0]
        exact, given = value_of(expression), Fraction(re.search(f"-?{NUMBER}", example.answer)[0])
        if example.steps[-1].startswith(("Rounded", "What is left over")):
            continue  # test_stories.py has these
        if left := re.search(r"remainder (\d+)", example.answer):
            assert given + Fraction(int(left[1]), int(expression.split()[-1])) == exact
        elif "..." in example.answer:
            assert 0 < exact - given < Fraction(1, 100)
        elif example.answer[0] in "$€£":
            assert -Fraction(1, 200) <= exact - given < Fraction(1, 200), example
        else:
            assert given == exact, example


@pytest.mark.parametrize(
    "kind", ["budget", "two_purchases", "share_rest", "discount", "expression"]
)
def test_every_column_is_true(kind):
    steps = " ".join(step for example in examples(kind) for step in example.steps)
    columns = re.findall(r"(\d+(?:[-+×÷]\d+)+)=(\d+)( \(borrow\)| r\d+)?", steps)
    assert len(columns) > 400
    for task, result, more in columns:
        left = Fraction(int(more[2:]), int(task.split("÷")[1])) if "÷" in task else -10 * bool(more)
        assert value_of(task) == int(result) + left, task


@pytest.mark.parametrize(
    ("kind", "solve"),
    [
        ("reverse", lambda items: ", ".join(map(str, reversed(items)))),
        ("minimum", min),
        ("maximum", max),
        ("count_even", lambda items: sum(item % 2 == 0 for item in items)),
        ("count_odd", lambda items: sum(item % 2 for item in items)),
    ],
)
def test_list_answers(kind, solve):
    for example in examples(kind):
        items = re.findall(r"[a-g]= (\d+)", example.steps[0])
        assert re.search(r"\D.*".join(items), example.question)
        assert example.answer == str(solve(list(map(int, items))))


def test_a_turkish_scratchpad_has_no_english():
    english = set(
        re.findall(
            r"[a-z]{2,}",
            " ".join(
                step.lower()
                for kind in generator.KINDS
                if kind not in ("turkish", "greeting", "unrelated", "out_of_range", *LOGIC)
                for example in examples(kind, 20)
                for step in example.steps
            ),
        )
    )
    for example in examples("turkish", 300):
        assert not english & set(re.findall(r"\w+", " ".join(example.steps).lower())), example


def test_a_progression_goes_on_as_it_began():
    for example in examples("progression"):
        terms = [*map(int, re.findall(r"\d+", example.steps[0])), int(example.answer)]
        pairs = list(zip(terms, terms[1:], strict=False))  # noqa: RUF007
        assert len({b - a for a, b in pairs}) == 1 or len({b / a for a, b in pairs}) == 1


@pytest.mark.parametrize("kind", ["modus_ponens", "modus_tollens"])
def test_conditionals_agree_with_a_truth_table(kind):
    for example in examples(kind):
        literals = re.findall(r"\(((?:not )?[AB])\)", " ".join(example.steps))
        if len(literals) == 4:
            cases = [[eval(x, {"A": a, "B": b}) for x in literals] for a in (0, 1) for b in (0, 1)]
            outcomes = {bool(claim) for p, q, fact, claim in cases if fact and (q or not p)}
            assert example.answer == (
                "Cannot tell" if len(outcomes) == 2 else ["No", "Yes"][outcomes.pop()]
            )


def test_comparisons_agree_with_their_facts():
    for example in examples("comparison"):
        found = re.findall(r"\((\w)\) ([<>]) .*?\((\w)\)", " ".join(example.steps))
        if example.steps[-1].startswith("Known"):
            *facts, asked = ((a, b) if sign == ">" else (b, a) for a, sign, b in found)
            for _ in range(2):
                facts += [(a, d) for a, b in facts for c, d in facts if b == c]
            assert example.answer == (
                "Yes" if asked in facts else "No" if asked[::-1] in facts else "Cannot tell"
            )


@pytest.mark.parametrize(
    ("minor", "major", "claim", "verdict"),
    [
        (("all", 0, 1), ("all", 1, 2), ("all", 0, 2), "Yes"),  # Barbara
        (("all", 0, 1), ("no", 1, 2), ("some", 0, 2), "No"),  # Celarent
        (("some", 0, 1), ("all", 1, 2), ("some", 0, 2), "Yes"),  # Darii
        (("some", 0, 1), ("no", 1, 2), ("all", 0, 2), "No"),  # Ferio
        (("all", 0, 1), ("all", 2, 1), ("some", 0, 2), "Cannot tell"),  # undistributed middle
        (("all", 0, 1), ("some", 1, 2), ("some", 0, 2), "Cannot tell"),
        (("all", 0, 1), ("all", 1, 2), ("all", 2, 0), "Cannot tell"),
    ],
)
def test_the_classical_syllogisms(minor, major, claim, verdict):
    assert logic.verdict_on((minor, major), claim, False) == verdict


@pytest.mark.parametrize("kind", LOGIC)
def test_verdicts_are_balanced(kind):
    counts = Counter(e.answer for e in examples(kind, 500) if e.answer in logic.VERDICTS)
    assert all(0.25 < counts[verdict] / counts.total() < 0.42 for verdict in logic.VERDICTS)


@pytest.mark.parametrize(
    "wordings",
    [pytest.param(s, marks=[pytest.mark.slow] * (s != "train")) for s in get_args(Split)],
)
def test_every_kind_gives_whole_questions_from_its_seed(wordings):
    for kind in generator.KINDS:
        drawn = examples(kind, 25, numbers="test", wordings=wordings)
        assert drawn[:3] == examples(kind, 3, numbers="test", wordings=wordings)
        for example in drawn:
            assert not re.search(r"\{\$?[a-z]|<\w+>|[\n\x02\x03~]", example.question)
            assert (example.answer == DECLINED) == (kind in generator.DECLINED_KINDS)


def test_held_out_lines_and_names_are_not_trained_on():
    train, test = ({(rule, line) for rule, _, line in _lines(split)} for split in ("train", "test"))
    assert len(test - train) > 300
    for rule in ("women", "men", "things"):
        assert not {entry for entry in train & test if entry[0] == rule}


def test_training_never_draws_a_test_questions_numbers(monkeypatch):
    used = {"train": set(), "test": set()}
    drawn = []

    def subtract(cast):
        drawn.append(generator.word_problem(cast, "subtract"))
        return drawn[-1]

    monkeypatch.setitem(generator.KINDS, "subtract", subtract)
    random = Random(0)
    for split in ["train"] * 2000 + ["test"] * 130:
        generator.example("subtract", random, split)
        used[split].add(drawn[-1].given)
    assert len(used["test"]) > 90
    assert not used["train"] & used["test"]


def test_training_rejects_an_unseen_wording(monkeypatch):
    first = generator.mixed_example({"add": 1}, Random(0), "train")
    monkeypatch.setattr(question_sets, "unseen_wordings", lambda: {first.wording})
    assert generator.mixed_example({"add": 1}, Random(0), "train").wording != first.wording


def test_a_cast_never_repeats_a_name():
    cast = Cast(grammar_for("test"), Random(0))
    assert len({cast.person()[0] for _ in range(30)}) == 30


def test_the_test_questions_are_frozen():
    folder = resources.files("atomic.train") / "questions"
    content = b"".join(
        (folder / f"{name}.jsonl.xz").read_bytes() for name in ("numbers", "wordings", "free")
    )
    assert hashlib.sha256(content).hexdigest()[:16] == "20308d4cc436e792"

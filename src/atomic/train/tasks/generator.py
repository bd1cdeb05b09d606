"""Draws examples of every kind, and keeps training, validation and test apart."""

import re
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from atomic.chat import DECLINED, normalized
from atomic.train.tasks import lists, logic, question_sets, turkish, typing_habits
from atomic.train.tasks.cast import SLOT, Cast
from atomic.train.tasks.grammar import Split, grammar_for
from atomic.train.tasks.problem import NOT_LEARNT, QUOTE_END, QUOTE_START, Language, Problem
from atomic.train.tasks.story_problems import story_problem, unanswerable
from atomic.train.tasks.word_problems import FORMULAS, bare_expression, drill, word_problem

_LIST_RULES = {
    "reverse": ["reverse"],
    "count_even": ["count_even"],
    "count_odd": ["count_odd"],
    "minimum": ["minimum"] * 7 + ["smaller_of_two"],
    "maximum": ["maximum"] * 5 + ["larger_of_two"],
    "progression": ["progression"],
    "list_sum": ["list_sum"],
    "average": ["average"],
}
_WORDED = [rule for rule in FORMULAS if rule.startswith("worded")]
_GENERAL_MODEL = "atomic-run HuggingFaceTB/SmolLM2-135M-Instruct"
INTRODUCTIONS = {
    "en": "I am a tiny model for short arithmetic and logic problems. "
    f"For anything else, run a general model: {_GENERAL_MODEL}",
    "tr": "Kısa aritmetik problemleri çözen küçük bir modelim. "
    f"Başka konular için genel bir model çalıştırın: {_GENERAL_MODEL}",
}


def _expression(cast: Cast, in_range: bool = True) -> Problem:
    if cast.random.random() < 0.6:
        return bare_expression(cast, in_range)
    return word_problem(cast, cast.random.choices(_WORDED, [3, 3, 3, 3, 1, 1])[0], in_range)


def _on_list(cast: Cast, in_range: bool = True, *, kind: str) -> Problem:
    return lists.list_problem(cast, cast.random.choice(_LIST_RULES[kind]), in_range)


def _in_turkish(cast: Cast, in_range: bool = True) -> Problem:
    if (how := cast.random.random()) < 0.7:
        return story_problem(cast, in_range, language="tr")
    if how < 0.88:
        return bare_expression(cast, in_range, "tr")
    return lists.list_problem(cast, cast.random.choice(list(_LIST_RULES)), in_range, "tr")


_NUMERIC: dict[str, Callable[..., Problem]] = {
    **{kind: partial(word_problem, rule=kind) for kind in FORMULAS if kind not in _WORDED},
    **{kind: partial(_on_list, kind=kind) for kind in _LIST_RULES},
    "expression": _expression,
    "story": partial(story_problem, language="en"),
    "turkish": _in_turkish,
}


def _out_of_range(cast: Cast) -> Problem:
    kinds = [*_NUMERIC, *["expression", "story"] * 8, *["divide", "multiply", "progression"] * 2]
    while not (problem := _NUMERIC[cast.random.choice(kinds)](cast, in_range=False)).declined:
        pass
    return problem


def _unrelated(cast: Cast) -> Problem:
    if (how := cast.random.random()) < 0.42:
        return unanswerable(cast, "tr" if how < 0.1 else "en")
    wording = cast.expand("unrelated")
    text = cast.fill(wording, list=lists.written(cast.random, lists.draw_list(cast.random)))
    return Problem(wording, text, [NOT_LEARNT], DECLINED, (text,))


def _greeting(cast: Cast) -> Problem:
    language: Language = "tr" if cast.random.random() < 0.3 else "en"
    rules = ["tr_greeting"] if language == "tr" else ["greeting", "greeting", "u_assistant"]
    text = cast.fill(cast.expand(cast.random.choice(rules)))
    any_split = (cast.random.random(),)
    return Problem(text, text, ["This asks who I am"], INTRODUCTIONS[language], any_split, language)


KINDS: dict[str, Callable[[Cast], Problem]] = {
    **_NUMERIC,
    "comparison": logic.comparison,
    "modus_ponens": partial(logic.conditional, about=0),
    "modus_tollens": partial(logic.conditional, about=1),
    "syllogism": logic.syllogism,
    "out_of_range": _out_of_range,
    "unrelated": _unrelated,
    "greeting": _greeting,
}
# "drill" is a kind for training alone.
DECLINED_KINDS = ("out_of_range", "unrelated")
# Those that UnikAI Lab's model was trained on.
PUBLISHED_KINDS = (
    *("gain_loss", "price_extra", "budget", "distance", "discount"),
    *("comparison", "modus_ponens", "modus_tollens", "syllogism"),
    *("reverse", "count_even", "minimum", "progression"),
)


class Example(NamedTuple):
    kind: str
    question: str  # as typed; the steps quote it as normalized
    steps: list[str]
    answer: str
    wording: str  # a digest of the question with its numbers, names and nouns left out


def split_of(given: tuple[object, ...]) -> Split:
    """By the numbers alone, so that those of a test question are trained on in no kind."""
    held_out: dict[int, Split] = {0: "validation", 1: "test"}
    return held_out.get(zlib.crc32(" ".join(map(str, given)).encode()) % 25, "train")


def _digest(wording: str) -> str:
    words = re.findall(r"[a-z#]+", SLOT.sub("#", wording).lower())
    return f"{zlib.crc32(' '.join(words).encode()):08x}"


def example(
    kind: str, random: Random, numbers: Split = "train", wordings: Split = "train"
) -> Example:
    """An example whose numbers and whose wordings each come from the split named."""
    while True:
        cast = Cast(grammar_for(wordings), random)
        problem = drill(cast) if kind == "drill" else KINDS[kind](cast)
        if split_of(problem.given) == numbers and problem.declined == (kind in DECLINED_KINDS):
            break
    text = typing_habits.typed(problem.text, cast, numbers == "train", problem.language)
    quotes = list(map(normalized, re.findall(f"{QUOTE_START}(.*?){QUOTE_END}", text)))
    steps, answer = [step.format(*quotes) + "." for step in problem.steps], problem.answer
    if problem.language == "tr":
        steps = list(map(turkish.translated, steps))
        if kind != "greeting":
            answer = turkish.with_decimal_comma(turkish.translated(answer))
    return Example(
        kind,
        text.replace(QUOTE_START, "").replace(QUOTE_END, ""),
        steps,
        answer.format(*quotes),
        _digest(problem.wording),
    )


def mixed_example(mix: Mapping[str, float], random: Random, numbers: Split) -> Example:
    """Of a kind drawn by the weights in `mix`, and never worded like an unseen test question."""
    (kind,) = random.choices(list(mix), list(mix.values()))
    while (drawn := example(kind, random, numbers)).wording in question_sets.unseen_wordings():
        pass
    return drawn

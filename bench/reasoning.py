"""Exact answers and valid format on questions, through the engine."""

import re
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from atomic.chat import DECLINED
from atomic.errors import InputError
from atomic.generation import End, Event, Request, reply_of
from atomic.model import Model
from atomic.store import files
from atomic.train.records import records
from atomic.train.tasks import question_sets

MAX_TOKENS = 1024  # of a reply; one that goes on is wrong

_FORMAT = re.compile(r"((?:\d+\. [^\n]+\n)+)</think>\n<answer>([^\n<>]+)</answer>")


class Question(NamedTuple):
    kind: str
    question: str
    answer: str


class Graded(NamedTuple):
    asked: Question
    output: str
    valid: bool
    exact: bool


def frozen(name: str) -> list[Question]:
    return [Question(q["kind"], q["question"], q["answer"]) for q in question_sets.frozen(name)]


def questions_in(path: Path, encoding: str | None = None) -> list[Question]:
    questions = [
        Question(
            "other" if record.fields.get("kind") is None else record.text("kind"),
            record.text("question"),
            record.text("answer"),
        )
        for record in records(files.read_text(path, encoding), path)
    ]
    if not questions:
        raise InputError(
            f'{path} holds no questions; add lines of {{"question": ..., "answer": ...}}'
        )
    return questions


def is_valid(output: str) -> bool:
    """Steps numbered from 1, the end of the scratchpad, one answer, and nothing more."""
    whole = _FORMAT.fullmatch(output.removeprefix("<think>\n"))
    steps = whole[1].split("\n")[:-1] if whole else []
    return bool(steps) and all(step.startswith(f"{n}. ") for n, step in enumerate(steps, 1))


def is_exact(answer: str, asked: Question) -> bool:
    """Whether it differs from the right answer in letter case and spacing at most."""
    return answer.casefold().split() == asked.answer.casefold().split()


def greedy_events(model: Model, asked: Question, logprobs: int | None = None) -> list[Event]:
    request = Request(
        messages=[{"role": "user", "content": asked.question}],
        options={"max_tokens": MAX_TOKENS, "temperature": 0},
        logprobs=logprobs,
    )
    return [event for _, event in model.submit(request)]


def grade(model: Model, asked: Question) -> Graded:
    events = greedy_events(model, asked)
    answer = reply_of(events).text
    (end,) = (event for event in events if isinstance(event, End))
    output = model.tokenizer.decode(end.tokens)
    return Graded(asked, output, is_valid(output) and end.cause == "turn", is_exact(answer, asked))


def _shares(graded: list[Graded]) -> dict[str, Any]:
    return {
        "questions": len(graded),
        "valid_format": fmean(each.valid for each in graded) if graded else None,
        "exact": fmean(each.exact for each in graded) if graded else None,
    }


def summary(graded: list[Graded], mistakes: bool) -> dict[str, Any]:
    """Returns the scores. `exact` is of questions with an answer, and `declined` of the others."""
    kinds = dict.fromkeys(each.asked.kind for each in graded)
    scores = _shares(graded) | {
        "exact": _shares([g for g in graded if g.asked.answer != DECLINED])["exact"],
        "declined": _shares([g for g in graded if g.asked.answer == DECLINED])["exact"],
        "kinds": {kind: _shares([g for g in graded if g.asked.kind == kind]) for kind in kinds},
    }
    if mistakes:
        scores["mistakes"] = [
            {**g.asked._asdict(), "reply": g.output} for g in graded if not g.exact
        ]
    return scores

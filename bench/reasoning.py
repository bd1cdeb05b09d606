"""Exact answers and valid format on questions, through the engine."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from atomic.errors import InputError
from atomic.generation import End, Event, Request, reply_of
from atomic.model import Model
from atomic.store import files
from atomic.train.records import records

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


def grade(model: Model, questions: Iterable[Question]) -> Iterator[Graded]:
    for asked in questions:
        events = greedy_events(model, asked)
        answer = reply_of(events).text
        (end,) = (event for event in events if isinstance(event, End))
        output = model.tokenizer.decode(end.tokens)
        yield Graded(
            asked, output, is_valid(output) and end.cause == "turn", is_exact(answer, asked)
        )


@dataclass
class Score:
    graded: list[Graded] = field(default_factory=list)

    def of(self, counts: Callable[[Question], bool]) -> dict[str, float | None]:
        some = [each for each in self.graded if counts(each.asked)]
        return {
            "questions": len(some),
            "valid_format": fmean(each.valid for each in some) if some else None,
            "exact": fmean(each.exact for each in some) if some else None,
        }

    def by_kind(self) -> dict[str, dict[str, float | None]]:
        kinds = dict.fromkeys(each.asked.kind for each in self.graded)
        return {kind: self.of(lambda asked: asked.kind == kind) for kind in kinds}  # noqa: B023

"""How many questions a model gets right, declines and gets wrong, through the engine."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

from atomic.bench import answers
from atomic.chat import DECLINED
from atomic.errors import InputError
from atomic.generation import End, Event, Failure, Request, reply_of
from atomic.model import Model
from atomic.store import files
from atomic.train.records import records
from atomic.train.tasks import question_sets

MAX_TOKENS = 1024  # of a reply; one that goes on is wrong
_IN_FLIGHT = 64  # questions; enough to fill every slot

Outcome = Literal["right", "declined", "wrong"]
OUTCOMES = get_args(Outcome)

_FORMAT = re.compile(r"((?:\d+\. [^\n]+\n)+)</think>\n<answer>([^\n<>]+)</answer>")


class Question(NamedTuple):
    kind: str
    question: str
    answer: str

    @property
    def answerable(self) -> bool:
        return not answers.is_exact(self.answer, DECLINED)


class Graded(NamedTuple):
    asked: Question
    output: str
    valid: bool
    exact: bool
    outcome: Outcome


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


def greedy_replies(
    model: Model, questions: Sequence[Question], logprobs: int | None = None, **options: Any
) -> Iterator[tuple[int, list[Event]]]:
    """Asks them in shared passes. Yields each one's index and events, as its reply ends."""
    options |= {"max_tokens": MAX_TOKENS, "temperature": 0}
    events: defaultdict[int, list[Event]] = defaultdict(list)
    with model.submit() as job:
        while job.unfinished or job.count < len(questions):
            for asked in questions[job.count : job.count + _IN_FLIGHT - job.unfinished]:
                messages = [{"role": "user", "content": asked.question}]
                job.add(Request(messages=messages, options=options, logprobs=logprobs))
            for index, event in job.take():
                if isinstance(event, Failure):
                    raise event.error
                events[index].append(event)
                if isinstance(event, End):
                    yield index, events.pop(index)


def grade(model: Model, asked: Question, events: Sequence[Event]) -> Graded:
    answer, end = reply_of(events).text, events[-1]
    assert isinstance(end, End)
    output, whole = model.tokenizer.decode(end.tokens), end.cause == "turn"
    is_right = answers.matches if model.chat_format.sections.answer else answers.concludes
    outcome: Outcome = "wrong"
    if answers.is_exact(answer, DECLINED):
        outcome = "declined"
    elif whole and asked.answerable and is_right(answer, asked.answer):
        outcome = "right"
    exact = answers.is_exact(answer, asked.answer)
    return Graded(asked, output, whole and is_valid(output), exact, outcome)


def _share(truths: list[bool]) -> float | None:
    return fmean(truths) if truths else None


def _outcomes(graded: list[Graded]) -> dict[str, Any]:
    shares = {name: _share([each.outcome == name for each in graded]) for name in OUTCOMES}
    return {"questions": len(graded), **shares}


def _forms(graded: list[Graded]) -> dict[str, Any]:
    return {
        "valid_format": _share([each.valid for each in graded]),
        "exact": _share([each.exact for each in graded]),
    }


def summary(graded: list[Graded], mistakes: bool) -> dict[str, Any]:
    """Returns the scores. `exact` is of questions with an answer, and `declined` of the others."""
    answerable = [each for each in graded if each.asked.answerable]
    unanswerable = _outcomes([each for each in graded if not each.asked.answerable])
    kinds: dict[str, list[Graded]] = {}
    for each in graded:
        kinds.setdefault(each.asked.kind, []).append(each)
    scores = {
        "questions": len(graded),
        "answerable": _outcomes(answerable),
        "unanswerable": unanswerable,
        "valid_format": _forms(graded)["valid_format"],
        "exact": _forms(answerable)["exact"],
        "declined": unanswerable["declined"],
        "kinds": {kind: _outcomes(some) | _forms(some) for kind, some in kinds.items()},
    }
    if mistakes:
        scores["mistakes"] = [
            {**each.asked._asdict(), "reply": each.output, "outcome": each.outcome}
            for each in graded
            if each.outcome != ("right" if each.asked.answerable else "declined")
        ]
    return scores

"""Right, declined and wrong answers, on the frozen test questions or on your own."""

import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, sampling, terminal
from atomic.cli.loading import at_least
from atomic.errors import InputError
from atomic.store import files

if TYPE_CHECKING:
    from atomic.bench.reasoning import Question

_SETS = {"numbers": "unseen numbers", "wordings": "unseen wordings", "free": "freely written"}
_GROUPS = (
    ("answerable", "questions with an answer", ("right", "declined", "wrong")),
    ("unanswerable", "questions to decline", ("declined", "wrong")),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either("-f", "--file", help='JSONL of {"question", "answer"}, and "kind" if you like')
    either("--set", type=str.lower, choices=_SETS, help="one built-in set; default: all three")
    loading.add_encoding(parser)
    add = parser.add_argument
    add("--published", action="store_true", help="only the 13 kinds of UnikAI Lab's model")
    add("--limit", type=at_least(1), metavar="N", help="at most so many questions of each kind")
    sampling.add_option(add, "decline_below")
    add("--mistakes", action="store_true", help="also give each reply that is not right")


def _sets(arguments: argparse.Namespace) -> dict[str, list["Question"]]:
    from atomic.bench.reasoning import frozen, questions_in
    from atomic.train.tasks.generator import PUBLISHED_KINDS

    if arguments.file is not None:
        sets = {"file": questions_in(files.as_path(arguments.file), arguments.encoding)}
    else:
        sets = {name: frozen(name) for name in ([arguments.set] if arguments.set else _SETS)}
    for name, questions in sets.items():
        seen, sets[name] = Counter[str](), []
        for question in questions:
            seen[question.kind] += 1
            wanted = not arguments.published or question.kind in PUBLISHED_KINDS
            if wanted and seen[question.kind] <= (arguments.limit or len(questions)):
                sets[name].append(question)
        if not sets[name]:
            raise InputError(f"{arguments.file} has none of the published kinds; drop --published")
    return sets


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _cell(scores: dict[str, Any] | None) -> str:
    from atomic.bench.reasoning import OUTCOMES

    if not scores or not scores["questions"]:
        return "-"
    return " ".join(f"{scores[outcome]:6.1%}" for outcome in OUTCOMES)


def show(summaries: dict[str, dict[str, Any]]) -> None:
    mistake = "{question}\n{reply}\n{outcome}; expected: {answer}\n"
    every = summaries.values()
    for summary in every:
        for fields in summary.get("mistakes", []):
            print(terminal.harmless(mistake.format(**fields)))

    names = [_SETS.get(name, "yours") for name in summaries]
    if len(kinds := dict.fromkeys(kind for summary in every for kind in summary["kinds"])) > 1:
        rows = [[kind, *(_cell(each["kinds"].get(kind)) for each in every)] for kind in kinds]
        terminal.print_table([["right, declined, wrong", *names], *rows], right_from=1)
        print()
    rows = [["", *names]]
    for group, title, outcomes in _GROUPS:
        scores = [summary[group] for summary in every]
        if any(each["questions"] for each in scores):
            rows.append([title, *(f"{each['questions']:,}" for each in scores)])
            rows += [[f"  {key}", *(_percent(each[key]) for each in scores)] for key in outcomes]
    if any(summary["valid_format"] for summary in every):  # a general model has no such format
        rows.append(["valid format", *(_percent(summary["valid_format"]) for summary in every)])
    terminal.print_table(rows, right_from=1)


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    from atomic.bench.reasoning import Graded, grade, greedy_replies, summary

    sets = _sets(arguments)
    model = loading.load(arguments.model, arguments)
    summaries, done, total = {}, 0, sum(map(len, sets.values()))
    with terminal.progress_bar(terminal.PATIENCE) as progress:
        for name, questions in sets.items():
            graded: dict[int, Graded] = {}
            for index, events in greedy_replies(
                model, questions, decline_below=arguments.decline_below
            ):
                graded[index] = grade(model, questions[index], events)
                progress(_SETS.get(name, ""), done := done + 1, total)
            in_order = [graded[index] for index in range(len(questions))]
            summaries[name] = summary(in_order, arguments.mistakes)
    return summaries

"""Exact answers and valid format, on the frozen test questions or on your own."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least
from atomic.store import files

if TYPE_CHECKING:
    from atomic.bench.reasoning import Question, Score

_SETS = {"numbers": "unseen numbers", "wordings": "unseen wordings", "free": "freely written"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    either = parser.add_mutually_exclusive_group().add_argument
    either("-f", "--file", help='JSONL of {"question", "answer"}, and "kind" if you like')
    either("--set", type=str.lower, choices=_SETS, help="one built-in set; default: all three")
    loading.add_encoding(parser)
    add = parser.add_argument
    add("--published", action="store_true", help="only the 13 kinds of UnikAI Lab's model")
    add("--limit", type=at_least(1), metavar="N", help="at most so many questions of each kind")
    add("--mistakes", action="store_true", help="also give each wrong reply")


def _sets(arguments: argparse.Namespace) -> dict[str, list["Question"]]:
    from collections import Counter

    from atomic.bench.reasoning import Question, questions_in
    from atomic.errors import InputError
    from atomic.train.tasks import question_sets
    from atomic.train.tasks.generator import PUBLISHED_KINDS

    if arguments.file is not None:
        sets = {"file": questions_in(files.as_path(arguments.file), arguments.encoding)}
    else:
        sets = {
            name: [
                Question(q["kind"], q["question"], q["answer"]) for q in question_sets.frozen(name)
            ]
            for name in ([arguments.set] if arguments.set else _SETS)
        }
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


def _summary(score: "Score", mistakes: bool) -> dict[str, Any]:
    """`exact` is over the questions that have an answer, and `declined` over the others."""
    from atomic.chat import DECLINED

    summary: dict[str, Any] = score.of(lambda _: True)
    summary["exact"] = score.of(lambda asked: asked.answer != DECLINED)["exact"]
    summary["declined"] = score.of(lambda asked: asked.answer == DECLINED)["exact"]
    summary["kinds"] = score.by_kind()
    if mistakes:
        summary["mistakes"] = [
            {**each.asked._asdict(), "reply": each.output}
            for each in score.graded
            if not each.exact
        ]
    return summary


def _print(summaries: dict[str, dict[str, Any]]) -> None:
    for summary in summaries.values():
        for mistake in summary.get("mistakes", []):
            print(terminal.harmless("{question}\n{reply}\nexpected: {answer}\n".format(**mistake)))

    def row(name: str, shares: list[float | None]) -> list[str]:
        return [name, *("-" if share is None else f"{share:.1%}" for share in shares)]

    every = summaries.values()
    kinds = dict.fromkeys(kind for summary in every for kind in summary["kinds"])
    rows = [["", *(_SETS.get(name, "yours") for name in summaries)]]
    rows += [
        row(k, [s["kinds"].get(k, {}).get("exact") for s in every]) for k in kinds if len(kinds) > 1
    ]
    rows.append(["questions", *(f"{summary['questions']:,}" for summary in every)])
    for key in ("exact", "declined", "valid_format"):
        rows.append(row(key.replace("_", " "), [summary[key] for summary in every]))
    terminal.print_table(rows, right_from=1)


def main(arguments: argparse.Namespace) -> None:
    from atomic.bench.reasoning import Score, grade

    sets = _sets(arguments)
    model = loading.load(arguments.model, arguments, None)
    scores = {name: Score() for name in sets}
    done, total = 0, sum(map(len, sets.values()))
    with terminal.progress_bar() as progress:
        for name, questions in sets.items():
            for graded in grade(model, questions):
                scores[name].graded.append(graded)
                if (done := done + 1) % (1 + total // 200) == 0:
                    progress(_SETS.get(name, ""), done, total)
    summaries = {name: _summary(score, arguments.mistakes) for name, score in scores.items()}
    if arguments.json:
        print(json.dumps(summaries, indent=2))
    else:
        _print(summaries)

"""Exact answers and valid format, on the frozen test questions or on your own."""

import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least
from atomic.errors import InputError
from atomic.store import files

if TYPE_CHECKING:
    from atomic.bench.reasoning import Question

_SETS = {"numbers": "unseen numbers", "wordings": "unseen wordings", "free": "freely written"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either("-f", "--file", help='JSONL of {"question", "answer"}, and "kind" if you like')
    either("--set", type=str.lower, choices=_SETS, help="one built-in set; default: all three")
    loading.add_encoding(parser)
    add = parser.add_argument
    add("--published", action="store_true", help="only the 13 kinds of UnikAI Lab's model")
    add("--limit", type=at_least(1), metavar="N", help="at most so many questions of each kind")
    add("--mistakes", action="store_true", help="also give each wrong reply")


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


def show(summaries: dict[str, dict[str, Any]]) -> None:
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


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    from atomic.bench.reasoning import Graded, grade, summary

    sets = _sets(arguments)
    model = loading.load(arguments.model, arguments)
    graded = {name: list[Graded]() for name in sets}
    every = [(name, asked) for name, questions in sets.items() for asked in questions]
    with terminal.progress_bar(terminal.PATIENCE) as progress:
        for done, (name, asked) in enumerate(every):
            progress(_SETS.get(name, ""), done, len(every))
            graded[name].append(grade(model, asked))
    return {name: summary(each, arguments.mistakes) for name, each in graded.items()}

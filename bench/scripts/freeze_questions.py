"""Writes the generated test sets: `python -m bench.scripts.freeze_questions FOLDER`.

Scores are comparable only while `src/atomic/train/questions/` stays as it is.
"""

import json
import lzma
import sys
from pathlib import Path
from random import Random

from atomic.train.tasks.generator import KINDS, example
from atomic.train.tasks.grammar import Split

_EACH_KIND = 120
# The freely written set tests the others.
_KINDS = [kind for kind in KINDS if kind not in ("story", "turkish", "greeting")]
_TRAINING_DRAWS = 1000  # of each kind, to find held-out lines that read like training ones


def _write(path: Path, wordings: Split, excluded: set[str]) -> None:
    random, lines = Random(path.name), list[str]()
    for kind in _KINDS:
        questions: dict[str, str] = {}
        while len(questions) < _EACH_KIND:
            if (drawn := example(kind, random, "test", wordings)).wording not in excluded:
                fields = drawn._replace(answer=drawn.answer.strip())._asdict()
                del fields["steps"]
                questions[drawn.question] = json.dumps(fields, ensure_ascii=False) + "\n"
        lines += questions.values()
    path.write_bytes(lzma.compress("".join(lines).encode()))


if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), Random(0)
    trained = {example(kind, random).wording for kind in _KINDS for _ in range(_TRAINING_DRAWS)}
    _write(folder / "numbers.jsonl.xz", "train", set())
    _write(folder / "wordings.jsonl.xz", "test", trained)

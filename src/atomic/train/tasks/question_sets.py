"""The frozen test questions in `questions/`."""

import json
import lzma
from functools import cache
from importlib import resources


@cache
def frozen(name: str) -> list[dict[str, str]]:
    """Each has a kind, a question and an answer; generated ones also a wording's digest."""
    packed = (resources.files("atomic.train") / "questions" / f"{name}.jsonl.xz").read_bytes()
    return list(map(json.loads, lzma.decompress(packed).splitlines()))


@cache
def unseen_wordings() -> frozenset[str]:
    """Held-out lines make most of these impossible in training; the generator rejects the rest."""
    return frozenset(question["wording"] for question in frozen("wordings"))

"""Reads the word problems in `stories/*.txt`. Files whose names start with `tr_` are in Turkish.

    Mia had 12 pens and (lost|gave away) 5. How many are left? = 12 - 5
    A rope is 8 m long.                        a story, with an ending on each indented line
      How long are 3 of them? = 8 * 3 m        a unit or a currency may follow
      How long is half of it? = 8 / #2 m       a number that the text only implies
      How many 3 m pieces fit? = down(8 / 3)   also up() and rest()
      How heavy is it? = ?                     to be declined

The text is in the notation of `grammar`. Its numbers are matched to the expression's by value.
"""

import re
import zlib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import NamedTuple

from atomic.train.tasks.grammar import Split
from atomic.train.tasks.problem import Language

_SOLUTION = re.compile(r"(?:(up|down|rest)(?=\())?([-+*/#(). \d]*[)\d]) *(.*)")
_HELD_OUT: dict[int, Split] = {0: "validation", 1: "test"}  # by a story's checksum, modulo 60


class Story(NamedTuple):
    wording: str
    expression: str  # empty if there is no answer
    rounding: str
    unit: str


def _story(line: str) -> Story:
    wording, _, solution = line.rpartition(" = ")
    if solution == "?":
        return Story(wording, "", "", "")
    if not wording or not (found := _SOLUTION.fullmatch(solution)):
        raise ValueError(f"no expression at the end of: {line}")
    return Story(wording, found[2], found[1] or "", found[3])


def stories_in(text: str) -> Iterator[tuple[Split, Story]]:
    """A story's endings are all in one split."""
    for block in re.split(r"\n(?=\S)", text.strip()):
        first, *endings = filter(None, map(str.strip, block.splitlines()))
        split = _HELD_OUT.get(zlib.crc32(first.encode()) % 60, "train")
        for line in [f"{first} {ending}" for ending in endings] or [first]:
            yield split, _story(line)


@cache
def _all_stories(language: Language) -> list[tuple[Split, Story]]:
    files = sorted((resources.files("atomic.train") / "stories").iterdir(), key=lambda f: f.name)
    chosen = (file for file in files if file.name.startswith("tr_") == (language == "tr"))
    return [story for file in chosen for story in stories_in(file.read_text("utf-8"))]


@cache
def stories(language: Language, split: Split, answered: bool) -> list[Story]:
    found = _all_stories(language)
    return [story for its, story in found if its == split and bool(story.expression) == answered]

"""Which part of a user's data is kept out of training, so that overfitting shows."""

from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import TypeVar

FEWEST_EXAMPLES, FEWEST_CHARACTERS = 10, 1000  # from which anything is held out
_ENOUGH_EXAMPLES, _ENOUGH_CHARACTERS = 200, 20_000  # for a steady figure

Item = TypeVar("Item")
Text = tuple[str, str]  # its place in the files, and its content


def _amount(total: int, share: float | None, enough: int) -> int:
    """By default a tenth, until that is enough; and never less than a fiftieth."""
    if share is None:
        return max(total // 50, min(total // 10, enough))
    return max(1, int(total * share)) if share else 0


def split_examples(
    examples: Sequence[Item], key: Callable[[Item], Hashable], share: float | None
) -> tuple[list[Item], list[Item]]:
    """Returns those to train on and those held out. Examples with one key stay together."""
    keys = list(dict.fromkeys(map(key, examples)))
    count = _amount(len(keys), share, _ENOUGH_EXAMPLES) if len(keys) >= FEWEST_EXAMPLES else 0
    held = set(Random(0).sample(keys, count))
    return [e for e in examples if key(e) not in held], [e for e in examples if key(e) in held]


def _start_of_end(text: str, length: int) -> int:
    """Returns where about the last `length` characters start: at a line if it can, or a word."""
    cut = len(text) - length
    breaks = (text.find(mark, cut - 1, cut + length // 2) for mark in "\n ")
    return next((found + 1 for found in breaks if found >= 0), cut)


def split_texts(texts: Sequence[Text], share: float | None) -> tuple[list[Text], list[Text]]:
    """Holds out whole texts if there are many, and otherwise the end of each that is long."""
    total = sum(len(text) for _, text in texts)
    longest = max((len(text) for _, text in texts), default=0)
    trained, held = split_examples(texts, lambda each: each[1], share)
    if held and longest < max(FEWEST_CHARACTERS, total / 4):  # else too much may go with one
        return trained, held
    trained, held, amount = [], [], _amount(total, share, _ENOUGH_CHARACTERS)
    for place, text in texts:
        cut = len(text)
        if amount and len(text) >= FEWEST_CHARACTERS:
            cut = _start_of_end(text, max(1, amount * len(text) // total))
        trained.append((place, text[:cut]))
        if cut < len(text):
            held.append((place, text[cut:]))
    return trained, held

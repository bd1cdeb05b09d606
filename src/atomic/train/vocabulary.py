"""Learns a tokenizer that is lossless on any text: ATOMIC's longest match, over UTF-8 bytes."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import regex

from atomic.text import LONGEST, PLACED_DIGITS, Matcher, any_of, spelled

SPECIAL = ("<pad>", "<unk>", "<bos>", "<eos>", "<think>", "</think>", "<answer>", "</answer>")
CONTROL = SPECIAL[:4]  # text that spells one of these stays text
SMALLEST = len(SPECIAL) + 256 + len(PLACED_DIGITS)

# Tokens grow within these pieces. None holds two digits, so that arithmetic can go by columns.
_PIECE = regex.compile(
    rf" ?[0-9][-+=]| ?[0-9]Ã[\x97·]| ?[0-9{PLACED_DIGITS}]| ?[A-Za-z\x80-\xff]+"
    rf"| ?[^\t\n 0-9A-Za-z\x80-{PLACED_DIGITS[-1]}]+|[\t\n ]+(?![^\t\n ])|[\t\n ]"
)


def _merged(word: list[str], left: str, right: str) -> list[str]:
    out: list[str] = []
    for part in word:
        if part == right and out and out[-1] == left:
            out[-1] += right
        else:
            out.append(part)
    return out


def _frequent_joins(counts: Counter[str]) -> Iterable[str]:
    """Byte-pair encoding's tokens, most frequent first."""
    words = [list(piece[: 4 * LONGEST]) for piece in counts]
    weights = list(counts.values())
    pairs: Counter[tuple[str, str]] = Counter()
    places: defaultdict[tuple[str, str], set[int]] = defaultdict(set)

    def count(index: int, sign: int) -> list[tuple[str, str]]:
        found = [pair for pair in pairwise(words[index]) if len("".join(pair)) <= LONGEST]
        for pair in found:
            pairs[pair] += sign * weights[index]
            places[pair].add(index)
        return found

    for index in range(len(words)):
        count(index, 1)
    queue = sorted((-total, pair) for pair, total in pairs.items())
    while queue:
        total, pair = heapq.heappop(queue)
        if -total != pairs[pair] or pairs[pair] < 2:
            continue
        yield "".join(pair)
        changed = set()
        for index in list(places[pair]):
            changed.update(count(index, -1))
            words[index] = _merged(words[index], *pair)
            changed.update(count(index, 1))
        for other in changed:
            heapq.heappush(queue, (-pairs[other], other))


def learn(texts: Iterable[str], size: int, phrases: Sequence[str] = ()) -> dict[str, Any]:
    """The content of tokenizer.json, with at most `size` tokens. `phrases` come first."""
    tokens = dict.fromkeys(
        [*SPECIAL, *map(chr, range(256)), *PLACED_DIGITS, *map(spelled, phrases)][:size]
    )
    cut = any_of([*SPECIAL, *phrases]).split
    counts = Counter(
        p for text in texts for part in cut(text)[::2] for p in _PIECE.findall(spelled(part))
    )
    for token in _frequent_joins(counts):
        if len(tokens) >= size:
            break
        tokens[token] = None
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {"vocab": vocabulary, "special_tokens": list(SPECIAL), "byte_level": True}


def traits(token: str) -> list[str]:
    """What a token has in common with others: its digit and that digit's place, or its letters."""
    bare = token.removeprefix(" ")
    if bare[:1] and bare[0] in "0123456789" + PLACED_DIGITS and bare[1:2] != ".":
        place, digit = divmod(("0123456789" + PLACED_DIGITS).index(bare[0]), 10)
        return [f"digit {digit}", f"digit {digit}", f"place {place} {bare[1:]}"]
    return [bare.lower()] * 2


class Encoder:
    """Gives the ids that the engine will give, from the content of tokenizer.json."""

    def __init__(self, tokenizer: dict[str, Any]) -> None:
        self._ids: dict[str, int] = tokenizer["vocab"]
        special = {*tokenizer["special_tokens"], *CONTROL}
        ordinary = {text: token for text, token in self._ids.items() if text not in special}
        self._matcher = Matcher(ordinary, self._ids["<unk>"], tokenizer.get("byte_level", False))
        self._tags = any_of(special - set(CONTROL))
        self.eos = self._ids["<eos>"]

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._tags.split(text)):
            ids += [self._ids[part]] if index % 2 else self._matcher.encode(part)
        return ids

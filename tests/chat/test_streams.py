"""Stop strings and tags are found wherever the pieces happen to end."""

import random

import pytest

from atomic.chat.reasoning import Splitter
from atomic.generation import Reply, Sections, Tags, reply_of
from atomic.generation.stops import Stops

SECTIONS = Sections(Tags("<think>", "</think>"), Tags("<answer>", "</answer>"))


def cuttings(text, count=30):
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(count):
        cuts = sorted(rng.choices(range(len(text) + 1), k=3))
        yield [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def cut_at_stop(pieces, stops):
    finder = Stops(stops)
    return [text for text in [*map(finder.push, pieces), finder.finish()] if text]


def test_stops_against_a_search_by_character():
    rng = random.Random(1)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=12))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 4))) for _ in range(2)]
        longest_first = sorted(stops, key=len, reverse=True)
        heads = (text[:end] for end in range(len(text) + 1))
        expected = next((h[: -len(s)] for h in heads for s in longest_first if h.endswith(s)), text)
        for pieces in cuttings(text, 3):
            assert "".join(cut_at_stop(pieces, stops)) == expected


def test_text_is_held_back_only_while_it_might_be_a_stop():
    assert list(cut_at_stop(["ab", "EN", "x", "E"], ["END"])) == ["ab", "ENx", "E"]


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "answer"),
    [
        ("1. a\n2. b\n</think>\n<answer>180 km</answer>", True, "1. a\n2. b", "180 km"),
        ("\n<think>\n a < b \n</think>\n\nSo: <b>\n", False, "a < b", "So: <b>\n"),
        ("  Use <think> and </answer>. ", False, "", "  Use <think> and </answer>. "),
        ("<answer> 7 </answer>\n", False, "", "7"),
        ("<think></think>", False, "", ""),
        ("cut short </thi", True, "cut short </thi", ""),
        ("<thi", False, "", "<thi"),
        (" ", False, "", " "),
    ],
)
def test_scratchpad_and_answer(text, thinking, reasoning, answer):
    for pieces in cuttings(text):
        splitter = Splitter(SECTIONS, thinking, spaced=False)
        parts = [part for piece in pieces for part in splitter.push(piece)]
        assert reply_of([*parts, *splitter.finish()]) == Reply(answer, reasoning)

"""One spelling of a question, however it was typed or pasted."""

import random
import re

import pytest

from atomic.chat import normalized

TRAIN = "A train travels at 60 km/h for 3 hours. What is the distance?"
FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
PIECES = [
    *"abcI120  ,.?!:;%$'-/()\n\u00a0\u202f\u200b\u0301\u0307\u0327²½１٣İıßẞǅﬁᾳ…´＄，",
    *("000", "123", "for", "'s", "[", "]", "₂"),
]
HABITS = [
    str.upper,
    str.title,
    lambda text: text.translate(FULL_WIDTH),
    lambda text: text.translate({ord("0") + n: 0x660 + n for n in range(10)}),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: text.replace(" ", "\u202f", 3),
    lambda text: text.replace(" ", " \r\n\t", 2),
    lambda text: text.replace(". ", "."),
    lambda text: text.replace(". ", " . "),
    lambda text: text.replace("a", "a\u200b\u00ad"),
    lambda text: text.removesuffix("?"),
    lambda text: f"\ufeff {text}?!\n",
]


def scrambles():
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 12))) for _ in range(5000)]


def test_it_is_idempotent():
    for text in scrambles():
        assert normalized(once := normalized(text)) == once, ascii(text)


def test_it_gives_one_line_in_lower_case_with_plain_digits():
    for text in map(normalized, scrambles()):
        assert text == " ".join(text.split()) == text.lower()
        assert "".join(re.findall(r"\d", text)).isascii()


def test_no_mix_of_habits_changes_the_question():
    rng = random.Random(0)
    for _ in range(500):
        text = TRAIN
        for habit in rng.sample(HABITS, rng.randint(0, 4)):
            text = habit(text)
        assert normalized(text) == "a train travels at 60 km/h for 3 hours. what is the distance"


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("What is １,200 × 3?", "what is 1200 * 3"),
        ("1,234,567 − 1'000", "1234567 - 1000"),
        ("add 12\u202f000 and 5", "add 12000 and 5"),
        ("add\u00a012\u00a0345", "add 12 345"),
        ("sort 1,2,3 and 10,200,30", "sort 1,2,3 and 10,200,30"),
        ("sort [300,100,200] or {5,100}", "sort [300,100,200] or {5,100}"),
        ("max(5,200) + 1,000", "max(5,200) + 1000"),
        ("the rent (1,200) and [1,200, 3,400]", "the rent (1200) and [1200, 3400]"),
        ("sort 5,-3,100 and 3,100,-5", "sort 5,-3,100 and 3,100,-5"),
        ("-1,200-3,400", "-1200-3400"),
        ("101₂ of H₂O", "101_2 of h2o"),
        ("1.200 TL at 3:30", "1.200 tl at 3:30"),
        ("2,5 TL", "2,5 tl"),
        ("2,125 artı 1 kaç eder?", "2,125 arti 1 kac eder"),
        ("$ 5 less .5 or 10 %", "$5 less 0.5 or 10%"),
        ("5² + 1½", "5^2 + 1 1/2"),
        ("what is 5!", "what is 5!"),
        ("60 km/h ,for 3 hours", "60 km/h, for 3 hours"),
        ("Tom ’s pens", "tom's pens"),
        ("İKİ kere ÜÇ kaçtır?", "iki kere uc kactir"),
        ("İKİ".lower(), "iki"),
        ("?", "?"),
        ("", ""),
    ],
)
def test_spellings(typed, read):
    assert normalized(typed) == read


@pytest.mark.parametrize("piece", ["\u0301\u0327", ",123", " .", "!", "²", "[1,", "a(1"])
def test_a_long_run_takes_no_quadratic_time(piece):
    assert normalized(f"1{piece * 100_000}x").endswith("x")

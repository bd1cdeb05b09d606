"""Which answers count as right."""

import json

import pytest

from atomic.bench.answers import concludes, matches
from support import tiny
from support.commands import output


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("180 km", "180"),
        ("$24", "24.0"),
        ("$30.50", "30.5 (dollars)"),
        ("2,5 TL", "2.5"),
        ("123,45 TL", "123.45"),
        ("1,200", "1200"),
        ("$1,234,567.50", "1234567.5"),
        ("-$5", "\u22125"),
        ("12.33...", "12.3333"),
        ("12,33... km", "12.33"),
        ("6.66...", "6.67"),
        ("6.66...", "6.6666..."),
        ("-6.66...", "-6.666666666666667"),
        ("6.67", "6.666666666666667"),
        ("0.3", "0.30000000000000004"),
        ("3/4", ".75"),
        ("1 1/3 cups", "1.33..."),
        ("48 square m", "48 m^2"),
        ("9, 17, 4", "9,17,4"),
        ("Tom", "tom."),
    ],
)
def test_the_same(one, other):
    assert matches(one, other) and matches(other, one)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("180 km", "18"),
        ("-5", "5"),
        ("-0.00...", "5"),
        ("12.33...", "12.32"),
        ("12.33...", "12.35"),
        ("12.33...", "12.34..."),
        ("12.33...", "12"),
        ("12.3", "12.3333"),
        ("0.13", "0.125"),
        ("1000000000", "1000000001"),
        ("9, 17, 4", "4"),
        ("9, 17, 4", "4, 17, 9"),
        ("room 5 is free", "room 5 is not free"),
        ("No", "No idea"),
        ("?", "!"),
        ("9" * 5000, "1/3"),
    ],
)
def test_not_the_same(one, other):
    assert not matches(one, other) and not matches(other, one)


def test_an_answer_may_have_three_decimals_after_a_comma():
    assert matches("1,125 kg", "1.125")


@pytest.mark.parametrize(
    ("reply", "expected", "right"),
    [
        ("5 pens cost $15, so 8 cost 8 * 3 = $24.", "24", True),
        ("It is 24 dollars for 8 pens.", "24", False),
        ("In all, **14,400** dollars.", "14400", True),
        ("That leaves 12-5", "5", True),
        ("The result is -5.", "5", False),
        ("The area is 48 m2 (48 m²).", "48", True),
        ("Reversed, 4, 17, 9 is 9, 17, 4.", "9, 17, 4", True),
        ("I do not know.", "3", False),
        ("No, they are not.", "No", True),
        ("So the tallest is Tom.", "tom", True),
        ("Nobody knows.", "No", False),
    ],
)
def test_prose(reply, expected, right):
    assert concludes(reply, expected) == right


def test_a_chat_model_is_scored_by_its_last_number(tmp_path):
    model = tiny.llama()
    model.keys["tokenizer.chat_template"] = "{{ messages[-1].content }}"
    tiny.scripted(model, [*b"?2+3=5.", 257])
    rows = [{"question": f"{n}?", "answer": [5, 5, 5, 2][n % 4]} for n in range(100)]
    (path := tmp_path / "questions.json").write_text(json.dumps(rows))
    words = "eval", "reasoning", model.write(tmp_path / "chat.gguf"), "-t", 1, "-f", path
    result = json.loads(output(*words, "--json", "--mistakes"))["file"]
    assert result["answerable"] == {"questions": 100, "right": 0.75, "declined": 0, "wrong": 0.25}
    assert [each["question"] for each in result["mistakes"]] == [f"{n}?" for n in range(3, 100, 4)]

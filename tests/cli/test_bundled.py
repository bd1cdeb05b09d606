"""The bundled model, and `atomic eval reasoning`."""

import json
import operator
import random
import subprocess
import sys

import pytest

import atomic
from atomic.bench.answers import matches
from atomic.bench.reasoning import is_valid
from atomic.chat import DECLINED
from atomic.model import BUNDLED
from atomic.train.tasks.generator import INTRODUCTIONS
from support.commands import Window, output, refusal, run

TRAIN = "A train travels at 60 km/h for 3 hours. What is the distance?"
FIVE = {
    "a train goes 60km/h for 3 hours how far does it go": "180 km",
    "Tom has 12 apples. He buys five more and eats 3. How many are left?": "14",
    "What is 347 times 26?": "9022",
    "All cats are mammals. No mammals are fish. Are any cats fish?": "No",
    "reverse the list 4, 17, 9": "9, 17, 4",
}


def test_it_fits_its_budget():
    assert BUNDLED.stat().st_size <= 4e6


def test_a_terminal_gets_a_coloured_scratchpad_and_the_answer():
    with Window("run", "-p", TRAIN) as window:
        assert window.finish() == 0
    assert window.text.startswith("│ 1. ") and "\n\n180 km\n" in window.text
    assert (window.style_of("│ 1. ").fg, window.style_of("180 km").fg) == ("cyan", "green")
    assert output("-p", TRAIN, program="atomic-run") == "180 km\n"


def test_every_instruction_set_answers(isa):
    assert atomic.load().chat([{"role": "user", "content": TRAIN}]).text == "180 km"


def test_think_off_gives_the_right_answers_and_nothing_else():
    rng = random.Random(0)
    asked = dict(FIVE)
    for word, operation in [
        ("plus", operator.add),
        ("minus", operator.sub),
        ("times", operator.mul),
    ]:
        for a, b in [(rng.randrange(100, 999), rng.randrange(2, 99)) for _ in range(5)]:
            asked[f"What is {a} {word} {b}?"] = operation(a, b)
    with Window("run", "--think", "off", "-t", 1, env={"NO_COLOR": "1"}) as window:
        for question, answer in asked.items():
            _, *reply, _, _, _ = window.enter(question).split("\n")  # less the figures and prompts
            assert reply == [str(answer)], question


def test_five_questions_in_a_row():
    with Window("run", env={"NO_COLOR": "1"}) as window:
        for question, answer in FIVE.items():
            assert f"\n\n{answer}\n" in window.enter(question)


@pytest.mark.parametrize("question", ["Who wrote Hamlet?", "What is 1234567 + 89?"])
def test_it_declines_and_the_cli_points_to_a_general_model(question):
    done = run("run", "-p", question)
    assert (done.returncode, done.stdout) == (0, "I cannot answer that\n")
    assert "SmolLM2" in done.stderr


@pytest.fixture(scope="module")
def ask():
    with atomic.load(threads=1) as model:
        yield lambda question: model.chat([{"role": "user", "content": question}]).text


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("My rent is 1200 a month. How much is that for a year?", "14400"),
        ("I run 5 km a day. How far do I run in two weeks?", "70 km"),
        ("5 pens cost 15 dollars. What do 8 pens cost?", "$24"),
        ("A garden is 8 m by 6 m. How long is the fence around it?", "28 m"),
        ("7 kere 8 kaç eder?", "56"),
        ("Ayşe'nin 12 elması var. 5 tanesini yedi. Kaç elması kaldı?", "7"),
        (TRAIN.replace(" ", "\u00a0"), "180 km"),
        ("WHAT IS １,200 + 34", "1234"),
    ],
)
def test_everyday_questions(ask, question, answer):
    assert matches(ask(question), answer)


@pytest.mark.parametrize(
    ("question", "answer"), [("2,125 artı 1 kaç eder?", "3,125"), ("What is 1 200 + 3?", "1203")]
)
def test_an_unusual_separator_gives_no_wrong_answer(ask, question, answer):
    assert ask(question) in (answer, DECLINED)


@pytest.mark.parametrize(
    ("question", "language"), [("Hi", "en"), ("What can you do?", "en"), ("Merhaba", "tr")]
)
def test_a_greeting_gets_an_introduction(ask, question, language):
    assert ask(question) == INTRODUCTIONS[language]


def test_running_and_grading_need_no_torch():
    program = "import sys; sys.modules['torch'] = None; import atomic.cli; atomic.cli._main()"
    words = ["eval", "reasoning", "--set", "numbers", "--limit", "4", "--json"]
    words += ["--decline-below", "0"]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, check=True)
    result = json.loads(done.stdout)["numbers"]
    assert result["questions"] == 4 * len(result["kinds"]) == 136
    assert min(result["exact"], result["valid_format"]) > 0.95


def test_a_users_questions_are_graded_by_kind(tmp_path):
    rows = [
        {"question": TRAIN, "answer": "180  KM", "kind": "speed"},
        {"question": TRAIN, "answer": "180", "kind": "speed"},
        {"question": "What is 2 + 3?", "answer": 5},
        {"question": "What is 2 + 3?", "answer": 6, "kind": "sums"},
        {"question": "Who wrote Hamlet?", "answer": "Shakespeare", "kind": "books"},
        {"question": "Who wrote Hamlet?", "answer": "I cannot answer that", "kind": "books"},
    ]
    path = tmp_path / "questions.json"
    path.write_bytes(json.dumps(rows).encode("utf-16"))
    result = json.loads(output("eval", "reasoning", "-f", path, "--json", "--mistakes"))["file"]
    assert {kind: each["exact"] for kind, each in result["kinds"].items()} == {
        "speed": 0.5,
        "other": 1,
        "sums": 0,
        "books": 0.5,
    }
    assert result["answerable"] == {"questions": 5, "right": 0.6, "declined": 0.2, "wrong": 0.2}
    assert result["unanswerable"] == {"questions": 1, "right": 0, "declined": 1, "wrong": 0}
    mistakes = [(mistake["answer"], mistake["outcome"]) for mistake in result["mistakes"]]
    assert mistakes == [("6", "wrong"), ("Shakespeare", "declined")]
    assert "60.0%" in output("eval", "reasoning", "-f", path)
    path.write_text('\n{"question": "a"}')
    assert "line 2" in refusal("eval", "reasoning", "-f", path)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("1. a\n2. b\n</think>\n<answer>4</answer>", True),
        ("1. a\n3. b\n</think>\n<answer>4</answer>", False),
        ("</think>\n<answer>4</answer>", False),
        ("1. a\n<answer>4</answer>", False),
        ("1. a\n</think>\n<answer></answer>", False),
        ("1. a\n</think>\n<answer>4", False),
        ("1. a\n</think>\n<answer>4</answer>more", False),
    ],
)
def test_the_format(text, valid):
    assert is_valid(text) == valid

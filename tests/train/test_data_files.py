import json

import pytest

import atomic
from atomic import InputError
from atomic.errors import Notice
from atomic.train.file_source import FileSource
from support import training

ROWS = [
    {"question": "What is 2 + 2 in Türkiye?", "steps": ["2+2=4"], "answer": "4"},
    {"question": "Price?", "steps": ["Look", "See"], "answer": "12.50"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"


def source_of(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return FileSource([tmp_path / name], 64)


@pytest.mark.parametrize(
    "content",
    [
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-16-le"),
        JSONL.replace("\n", "\r\n"),
        "\n \n" + JSONL.replace("\n", "\n\n"),
        JSONL.rstrip(),
        "\ufeff" + "\n\ufeff".join(LINES),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        JSONL.replace('"question"', '"Question"').replace('"answer"', '"ANSWER"'),
        JSONL.replace('"12.50"', "12.50").replace('"4"', "4"),
        JSONL.replace('["Look", "See"]', '"1. Look\\n2. See"'),
    ],
)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.TXT"])
def test_files_as_people_save_them(tmp_path, content, name):
    assert source_of(tmp_path, content, name).identity == source_of(tmp_path, JSONL).identity


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"question": "a", "answer": "b"', "not valid JSON"),
        ("hello", "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"prompt": "a"}', "give it 'question'"),
        ('{"question": "a"}', "'answer' is missing"),
        ('{"question": " ", "answer": "b"}', "'question' is missing, empty"),
        ('{"question": "a", "answer": "b", "steps": {"a": 1}}', "'steps' is not a list"),
        ('{"question": "a", "answer": "b", "steps": [null]}', "a step is missing"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"messages": "hi"}', "must be a list"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "add an assistant message"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_line_is_named_before_training(tmp_path, bad, cause):
    with pytest.raises(InputError, match=f"data, line 4: .*{cause}"):
        training.run(tmp_path, f"{JSONL}\n{bad}\n{JSONL}", steps=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("[]", "no examples"),
        (f"[{LINES[0]},\n", "does not end"),
        (f"[\n{LINES[0]},\n3]", "line 3"),
    ],
)
def test_files_without_examples(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        source_of(tmp_path, content)


def test_examples_past_the_context_are_reported(tmp_path):
    with pytest.warns(Notice, match="1 examples are cut at 64"):
        training.run(tmp_path, JSONL + json.dumps({"question": "a", "answer": "1 " * 99}), steps=1)
    with pytest.raises(InputError, match="raise --context"):
        training.run(tmp_path / "other", JSONL, steps=1, context=2)


def test_a_model_learns_questions_and_answers_them_greedily(tmp_path):
    model = atomic.load(training.run(tmp_path, JSONL, steps=80, learning_rate=0.02).model)
    reply = model.chat([{"role": "user", "content": "Price?"}])
    assert (reply.reasoning, reply.text) == ("1. Look\n2. See", "12.50")
    assert model._settings({}).temperature == 0
    assert model._settings({"temperature": 0.5}).temperature == 0.5


def test_a_model_learns_chats_with_their_history(tmp_path):
    def chat(name):
        texts = ["Be brief.", f"I am {name}.", "Hello.", "Who am I?", f"{name}!"]
        roles = ["system", "user", "assistant", "user", "assistant"]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]

    data = "".join(json.dumps({"messages": chat(name)}) + "\n" for name in ("Ann", "Bob")) + JSONL
    model = atomic.load(
        training.run(tmp_path, data, steps=150, learning_rate=0.02, context=99).model
    )
    for name in ("Ann", "Bob"):
        assert model.chat(chat(name)[:4], temperature=0, max_tokens=20).text == f"{name}!"
    reply = model.chat([{"role": "user", "content": "Price?"}], temperature=0, max_tokens=60)
    assert (reply.reasoning, reply.text) == ("1. Look\n2. See", "12.50")


def test_a_model_learns_plain_text(tmp_path):
    model = atomic.load(training.run(tmp_path, steps=80, learning_rate=0.02).model)
    assert "".join(model.generate("The hen is", temperature=0, max_tokens=2)) == " near the"


def test_the_tokenizers_sample_does_not_fall_in_step_with_the_records(tmp_path, monkeypatch):
    chat = [{"role": "user", "content": "one banana"}, {"role": "assistant", "content": "two figs"}]
    source = source_of(tmp_path, (json.dumps({"messages": chat}) + "\n") * 100)
    for characters in (500, 1000, 2000):
        monkeypatch.setattr("atomic.train.file_source._TOKENIZER_CHARACTERS", characters)
        assert {" banana", " figs"} <= source.tokenizer(999)["vocab"].keys()

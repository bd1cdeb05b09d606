import json
import string
from itertools import islice
from random import Random

import pytest

import atomic
from atomic import InputError
from atomic.errors import Notice
from atomic.generation import Request
from atomic.train.file_source import FileSource
from atomic.train.vocabulary import Encoder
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
        ('{"question": "a", "answer": "b", "text": "c"}', "'text' cannot be used beside"),
        ('{"question": "a", "answer": "b", "Answer": "c"}', "differ only in letter case"),
        ('{"messages": [{"role": "assistant", "content": "a"}], "system": "b"}', "'system' cannot"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "'weight' cannot"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "'tool_calls' cannot"),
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


LONG = "1 " * 99 + "end"


@pytest.mark.parametrize(
    "row",
    [
        {"question": LONG, "answer": "a"},
        {"question": "a", "steps": [LONG], "answer": "a"},
        {"messages": [{"role": "assistant", "content": text} for text in ("a", LONG)]},
    ],
)
def test_an_example_is_used_whole_or_refused(tmp_path, row):
    data = JSONL + json.dumps(row)
    with pytest.raises(InputError, match=r"data, line 3: .* use --context \d+$") as refusal:
        training.run(tmp_path, data, steps=1)
    assert not list((tmp_path / "out").iterdir())
    source = FileSource([tmp_path / "data"], context := int(str(refusal.value).split()[-1]))
    source.prepare(tokenizer := source.tokenizer(training.SHAPE.vocab_size))
    longest = max((s.ids for s in islice(source.samples(Random(0), 0, False), 50)), key=len)
    assert len(longest) == context + 1 and longest[-1] == tokenizer["vocab"]["<eos>"]


def test_all_of_a_long_text_is_trained_on(tmp_path):
    text = f"{LONG} {string.ascii_uppercase}"
    source = source_of(tmp_path, json.dumps({"text": text}))
    source.prepare(tokenizer := source.tokenizer(300))
    samples = islice(source.samples(Random(0), 0, False), 100)
    scored = {sample.ids[at] for sample in samples for at in sample.scored}
    assert scored >= set(Encoder(tokenizer)(text)[1:])


def test_text_that_a_teachers_vocabulary_cannot_spell(tmp_path):
    source = source_of(tmp_path, JSONL)
    tokenizer = source.tokenizer(300)
    del tokenizer["vocab"]["ü"]
    with pytest.raises(InputError, match="line 1 has a character that the teacher's vocabulary"):
        source.prepare(tokenizer | {"byte_level": False})


def test_metadata_is_named_and_empty_columns_are_not(tmp_path):
    rows = [row | {"id": 1, "messages": None, "text": ""} for row in ROWS]
    with pytest.warns(Notice, match="not trained on: 'id'$"):
        assert source_of(tmp_path, json.dumps(rows)).identity == source_of(tmp_path, JSONL).identity


def test_an_encoding_is_named_and_not_guessed(tmp_path):
    with pytest.raises(InputError, match="--encoding"):
        source_of(tmp_path, JSONL.encode("cp1254"), "old")
    source = FileSource([tmp_path / "old"], 64, "cp1254")
    assert source.identity == source_of(tmp_path, JSONL).identity


def test_a_model_learns_questions_and_answers_them_greedily(tmp_path):
    model = atomic.load(training.run(tmp_path, JSONL, steps=80, learning_rate=0.02).model)
    reply = model.chat([{"role": "user", "content": "Price?"}])
    assert (reply.reasoning, reply.text) == ("1. Look\n2. See", "12.50")
    assert model.preparer.params(Request(prompt="a")).temperature == 0
    assert model.preparer.params(Request(prompt="a", options={"temperature": 1})).temperature == 1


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

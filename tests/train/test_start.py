import json
import shutil
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np
import pytest
from safetensors.torch import load_file

import atomic
from atomic import InputError
from atomic.convert.conversion import convert
from atomic.generation import Request
from atomic.train import folder, run
from atomic.train.file_source import FileSource
from atomic.train.replay import ReplaySource
from support import checkpoints, training


def questions(**answers):
    rows = ({"question": f"Who has the {thing}?", "answer": who} for thing, who in answers.items())
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*contents, roles=("user", "assistant") * 2):
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return json.dumps({"messages": messages}) + "\n"


OLD, NEW = questions(key="Ann", map="Bob"), questions(Lamp="Cem")


def teach(tmp_path, start, data=NEW, **settings):
    return training.run(tmp_path, data, start=start, threads=1, **{"steps": 1} | settings)


def ask(path, question, **options):
    with atomic.load(path, threads=1) as model:
        return model.chat([{"role": "user", "content": question}], max_tokens=40, **options).text


def logits(path):
    with atomic.load(path, threads=1) as model:
        return model.session().feed(list(range(8, 40)), all_logits=True)


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


def edited(start, copy, **changes):
    """A copy of a run's folder, with more keys in its JSON files."""
    shutil.copytree(start, copy)
    for name, keys in changes.items():
        path = copy / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return copy


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Knows OLD, in either letter case."""
    place, data = tmp_path_factory.mktemp("start"), OLD + OLD.replace("Who", "who").replace("?", "")
    return training.run(place, data, threads=1, steps=60, learning_rate=0.02).model.parent


@pytest.fixture
def reasoner(start, tmp_path):
    """With the keys of a model of the built-in tasks."""
    keys = {"normalizes_questions": True}, {"decline_below": 0.7}
    return edited(start, tmp_path / "reasoner", tokenizer=keys[0], generation_config=keys[1])


@pytest.mark.parametrize("form", ["run", "gguf", "checkpoint"])
def test_zero_learning_leaves_the_logits_of_the_start(tmp_path, start, form):
    path = start / "model.gguf" if form == "gguf" else start
    if form == "checkpoint":
        path = edited(start, tmp_path / "checkpoint", config={"rms_norm_eps": 0.01})
        (path / folder.STATE).unlink()
        convert(str(path), path / "model.gguf", "f32")
    before = contents(start)
    result = teach(tmp_path, path, steps=2, learning_rate=0, shape=training.SHAPE._replace(d_ffn=8))
    expected = logits(path if form == "gguf" else path / "model.gguf")
    np.testing.assert_array_equal(logits(result.model), expected)
    assert contents(start) == before


def test_a_new_vocabulary_keeps_the_rows_of_shared_tokens(tmp_path, start):
    data = training.TEXT + "Who has the key?\n" * 2
    result = teach(tmp_path, start, data, learning_rate=0, new_vocabulary=True, hold_out=0)
    (old, old_rows), (new, new_rows) = (
        (
            json.loads((path / "tokenizer.json").read_text())["vocab"],
            load_file(path / "model.safetensors")["model.embeddings.weight"],
        )
        for path in (start, result.model.parent)
    )
    assert " barn" in new.keys() - old.keys() and old[" key"] != new[" key"]
    assert all(new_rows[new[token]].equal(old_rows[old[token]]) for token in new.keys() & old)
    assert new_rows.isfinite().all()


def test_the_default_budget_teaches_and_the_starts_conventions_carry_over(tmp_path, reasoner):
    result = teach(tmp_path, reasoner, steps=None, replay=0, learning_rate=0.01)
    assert result.steps == 100
    assert ask(result.model, "WHO has the\u00a0lamp") == "Cem"
    with atomic.load(result.model) as model:
        params = model.preparer.params(Request(messages=[{"role": "user", "content": "a"}]))
        assert (params.temperature, params.decline_below) == (0, pytest.approx(0.7))
    # The same data to a model that normalizes, and so the same run.
    respelt = NEW.replace("Who has the Lamp?", "who has the lamp")
    assert teach(tmp_path, reasoner, respelt, steps=None, replay=0).steps == 100


def test_text_leaves_a_model_its_template(tmp_path, start):
    assert ask(teach(tmp_path, start, training.TEXT).model, "Who has the key?") == "Ann"


def test_examples_are_written_in_the_template_of_the_start(tmp_path, start):
    asked = [
        teach(tmp_path / str(n), start, data).model.with_name("model.safetensors").read_bytes()
        for n, data in enumerate([NEW, chat("Who has the Lamp?", "Cem")])
    ]
    assert asked[0] == asked[1]
    chatter = training.run(tmp_path / "chatter", chat("Hi", "Hello"), steps=1).model
    taught = teach(tmp_path / "taught", chatter, steps=60, learning_rate=0.02, context=99).model
    assert atomic.load(taught).chat_format.source == atomic.load(chatter).chat_format.source
    assert ask(taught, "Who has the Lamp?", temperature=0) == "Cem"


@pytest.mark.parametrize(
    "data",
    [chat("a", "b", "c", "d"), chat("a", "b", "c", roles=["system", "user", "assistant"]),
     chat("a", "<think>b</think>c")],
    ids=["history", "system", "tags"],
)  # fmt: skip
def test_a_chat_that_the_start_cannot_read_is_refused(tmp_path, start, data):
    with pytest.raises(InputError, match=r"line 2: .* reads one question"):
        teach(tmp_path, start, NEW + data)


def test_an_unknown_template_is_kept_for_text_and_refused_for_examples(tmp_path, start):
    template = "Q: {{ messages[-1].content }} A:"
    other = edited(start, tmp_path / "other", tokenizer={"chat_template": template})
    with pytest.raises(InputError, match=r"line 1: .* as 'text'"):
        teach(tmp_path, other)
    assert atomic.load(teach(tmp_path, other, "Q: a A: b").model).chat_format.source == template


def test_replay_keeps_what_the_start_knew(tmp_path, reasoner, monkeypatch):
    (known := tmp_path / "old").write_text(OLD.replace("Who", "who").replace("?", ""))
    monkeypatch.setattr(run, "TaskSource", lambda _: FileSource([known], 64))
    for replay, keeps in ((None, True), (0, False)):
        options = {"replay": replay, "steps": 50, "learning_rate": 0.02}
        model = teach(tmp_path / str(replay), reasoner, **options).model
        assert ask(model, "Who has the lamp?") == "Cem"
        assert (ask(model, "Who has the key?", decline_below=0) == "Ann") == keeps


def test_replay_has_its_share_of_the_tokens_and_of_a_new_vocabulary(tmp_path):
    (tmp_path / "new").write_text(NEW * 2)
    (tmp_path / "old").write_text(training.TEXT)
    source = ReplaySource(*(FileSource([tmp_path / name], 64) for name in ("new", "old")), 0.25)
    source.prepare(tokenizer := source.tokenizer(400))
    vocab = tokenizer["vocab"]
    assert {" Lamp", " barn"} <= vocab.keys() and [*vocab.values()] == [*range(len(vocab))]
    samples = [each.ids for each in islice(source.samples(Random(0), 0, False), 300)]
    replayed = sum(len(ids) for ids in samples if vocab[" Lamp"] not in ids)
    assert replayed / sum(map(len, samples)) == pytest.approx(0.25, abs=0.02)


def test_a_run_with_replay_resumes_to_the_same_bits(tmp_path, reasoner, start):
    def stop(status):
        if status.step == 3:
            raise KeyboardInterrupt

    options = {"steps": 5, "checkpoint_seconds": 1e-9}
    whole = teach(tmp_path / "whole", reasoner, notes=(notes := []), **options).model
    assert "50% of each step replays" in notes[-1]
    with pytest.raises(KeyboardInterrupt):
        teach(tmp_path, reasoner, on_step=stop, **options)
    with pytest.raises(InputError, match="has not ended"):
        teach(tmp_path / "early", tmp_path / "out")
    with pytest.raises(InputError, match="another --replay"):
        teach(tmp_path, reasoner, replay=0.2, **options)
    with pytest.raises(InputError, match="another --from"):
        teach(tmp_path, whole, **options)
    resumed = teach(tmp_path, reasoner, notes=(notes := []), **options).model
    assert "resuming at step 2" in notes[0]
    np.testing.assert_array_equal(logits(resumed), logits(whole))


def test_only_the_reasoning_tasks_are_replayed_and_only_as_questions(tmp_path, start):
    writer = training.run(tmp_path / "writer", steps=1).model
    for model, data, task in ((start, NEW, "mqar"), (writer, training.TEXT, "reasoning")):
        with pytest.raises(InputError, match="leave out --task and --replay"):
            teach(tmp_path, model, data, task=task, replay=0.5)


@pytest.mark.parametrize("name", ["out", "out/model.gguf", "link"])
def test_the_start_is_never_written_over(tmp_path, start, name):
    before = contents(shutil.copytree(start, tmp_path / "out"))
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with pytest.raises(InputError, match=r"write over its start.* name a new folder"):
        teach(tmp_path, tmp_path / name)
    assert contents(tmp_path / "out") == before


def test_bad_starts(tmp_path, start, tiny_file):
    (tmp_path / "empty").mkdir()
    checkpoints.atomic_folder(tmp_path / "narrow")
    biased = replace(checkpoints.SMALL, bias=True)
    checkpoints.atomic_folder(tmp_path / "biased", biased)
    for path, cause in (
        (tmp_path / "missing", "does not exist; give --from"),
        (tmp_path / "empty", "has no config.json"),
        (tiny_file("llama", "f32"), "is a llama model"),
        (edited(start, tmp_path / "qwen", config={"model_type": "qwen3"}), "is a qwen3 model"),
        (tmp_path / "biased", "`bias` false"),
        (tmp_path / "narrow", "a multiple of 16"),
    ):
        with pytest.raises(InputError, match=cause):
            teach(tmp_path, path)
    assert not (tmp_path / "out").exists()


def test_a_character_that_the_start_lacks_needs_a_new_vocabulary(tmp_path):
    config = replace(checkpoints.SMALL, d_model=32, n_heads=2, d_head=16)
    checkpoints.atomic_folder(published := tmp_path / "published", config)
    with pytest.raises(InputError, match=r"vocabulary lacks; .* --vocab-size"):
        teach(tmp_path, published, "A snowman: \u2603")
    model = teach(tmp_path, published, "A snowman: \u2603", new_vocabulary=True).model
    tokenizer = atomic.load(model).tokenizer
    assert tokenizer.decode(tokenizer.encode("\u2603")) == "\u2603"

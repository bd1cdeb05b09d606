import json
import shutil
from itertools import islice
from pathlib import Path
from random import Random

import pytest

from atomic import InputError
from atomic.train import folder
from atomic.train.file_source import FileSource
from atomic.train.held_out import split_examples, split_texts
from support import training


def facts(count):
    """Answers that no other example gives away."""
    random = Random(0)
    answers = ("".join(random.choices("abcdefgh", k=6)) for _ in range(count))
    rows = ({"question": f"Code {n}?", "answer": answer} for n, answer in enumerate(answers))
    return "".join(json.dumps(row) + "\n" for row in rows)


def prepared(tmp_path, content, **options):
    (tmp_path / "data").write_text(content)
    source = FileSource([tmp_path / "data"], 64, **options)
    source.prepare(tokenizer := source.tokenizer(400))
    return source, tokenizer["vocab"]


def drawn(source, held_out):
    return {tuple(each.ids) for each in islice(source.samples(Random(0), 0, held_out), 1000)}


@pytest.mark.parametrize(
    ("count", "share", "held"),
    [(9, None, 0), (10, None, 1), (5000, None, 200), (20_000, None, 400), (40, 0.5, 20),
     (40, 0.001, 1), (40, 0, 0)],
)  # fmt: skip
def test_the_share_suits_the_size(count, share, held):
    parts = split_examples(range(count), lambda each: each, share)
    assert len(parts[1]) == held and sorted(parts[0] + parts[1]) == list(range(count))


@pytest.mark.parametrize(
    ("texts", "held"),
    [
        (["a" * 999], []),
        (["a" * 1000], [100]),
        (["a line\n" * 200, "short", "some words " * 200], [133, 215]),
        ([f"text {n}" for n in range(10)], [6]),
        (["a" * 9940, *(f"text {n}" for n in range(10))], [994]),
    ],
)
def test_texts_are_held_out_whole_or_by_their_ends(texts, held):
    placed = [(str(n), text) for n, text in enumerate(texts)]
    trained, ends = map(dict, split_texts(placed, None))
    assert list(map(len, ends.values())) == held
    assert [trained.get(place, "") + ends.get(place, "") for place, _ in placed] == texts


def test_a_held_out_example_is_not_trained_on_even_as_a_duplicate(tmp_path):
    source, _ = prepared(tmp_path, facts(20) * 3)
    trained, held = drawn(source, False), drawn(source, True)
    assert (len(trained), len(held), trained & held) == (18, 2, set())
    assert {tuple(each.ids) for each in source.measured(held_out=True)} == held


def test_held_out_text_reaches_neither_the_batches_nor_the_tokenizer(tmp_path):
    source, vocab = prepared(tmp_path, training.TEXT + "zz zz zz zz\n" * 8)
    assert [token for token in vocab if "z" in token] == ["z"]
    assert not any(vocab["z"] in ids for ids in drawn(source, False))
    assert sum(each.ids[1:].count(vocab["z"]) for each in source.measured(held_out=True)) == 64


def test_overfitting_shows_during_the_run_and_at_its_end(tmp_path):
    seen, notes = [], []
    options = {"steps": 80, "learning_rate": 0.02, "threads": 1}
    result = training.run(tmp_path, facts(20), on_step=seen.append, notes=notes, **options)
    curve = list(dict.fromkeys(status.held_out_loss for status in seen))
    assert len(curve) == 8 and curve[0] > min(curve) < curve[-1]
    assert result.held_out_loss > 5 * result.training_loss
    assert "2 of 20 examples" in notes[1] and f"({min(curve):.4f})" in notes[-1]
    again = []
    assert training.run(tmp_path, facts(20), notes=again, **options)[-2:] == result[-2:]
    assert again[-1] == notes[-1]


@pytest.mark.parametrize(
    ("data", "share", "says"),
    [(facts(9), None, True), ("A few words.", None, True), (facts(20), 0, False)],
    ids=["examples", "text", "asked for"],
)
def test_a_run_says_when_there_is_too_little_to_hold_out(tmp_path, data, share, says):
    result = training.run(tmp_path, data, notes=(notes := []), steps=1, hold_out=share)
    assert result.held_out_loss is None and result.training_loss > 0
    assert any("too small to hold any out" in note for note in notes) == says


def test_a_resumed_run_cannot_change_its_split(tmp_path):
    training.run(tmp_path, steps=1, hold_out=0)
    with pytest.raises(InputError, match="another --hold-out"):
        training.run(tmp_path, steps=2)


def test_a_version_1_run_does_not_report_what_it_has_trained_on_as_held_out(tmp_path):
    (tmp_path / "out").mkdir()
    state = Path(__file__).parent.parent / "fixtures/training-v1.state"
    shutil.copy(state, tmp_path / "out" / folder.STATE)
    for steps in (81, 82):
        assert training.run(tmp_path, steps=steps).held_out_loss is None
    source, _ = prepared(tmp_path, facts(500))
    source.split_as_version_1()
    source.prepare(source.tokenizer(400))
    assert len(source.measured(held_out=True)) == 10

import errno
import os
import random

import pytest

import atomic
from atomic._kernels import native
from support import tiny


@pytest.fixture
def saved(family, tiny_file, tmp_path):
    model = atomic.load(tiny_file(family))
    session = model.session()
    session.feed(tiny.ids(70))
    session.save(tmp_path / "saved")
    return model, tmp_path / "saved"


def test_restoring_computes_nothing(saved, monkeypatch):
    model, path = saved
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "_runner", object())
        session = model.session(path)
    assert (session.feed([1]) == model.session().feed([*tiny.ids(70), 1])).all()


@pytest.mark.parametrize("change", ["instruction set", "kernels"])
def test_other_arithmetic_reads_the_tokens_again(saved, change, monkeypatch):
    model, path = saved
    if change == "kernels":
        monkeypatch.setattr(native, "SOURCE_DIGEST", "another")
    else:
        monkeypatch.setenv("ATOMIC_ISA", "scalar")
    other = atomic.load(model.engine.plan.file.path)
    assert (other.session(path).feed([1]) == other.session().feed([*tiny.ids(70), 1])).all()


def test_rewound_tokens_leave_no_trace_in_the_file(saved, tmp_path):
    model, path = saved
    session = model.session()
    session.feed(tiny.ids(70) + [9] * 100)
    session.rewind(70)
    session.save(tmp_path / "rewound")
    assert (tmp_path / "rewound").read_bytes() == path.read_bytes()


def test_another_model_is_refused_even_if_one_weight_differs(saved, family, tmp_path):
    twin = tiny.FAMILIES[family]()
    twin.tensors["blk.1.ffn_up.weight"][40, 40] += 1
    with pytest.raises(atomic.InputError, match="another model"):
        atomic.load(twin.write(tmp_path / "twin.gguf", "q8_0")).session(saved[1])


def test_a_session_longer_than_the_context_is_refused(saved):
    model, path = saved
    with pytest.raises(atomic.ContextError, match="needs 70 tokens"):
        atomic.load(model.engine.plan.file.path, context=69).session(path)


def test_any_damage_is_noticed(saved):
    model, path = saved
    whole, rng = path.read_bytes(), random.Random(0)
    for at in [*range(20), *rng.sample(range(len(whole)), 40), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(atomic.InputError, match=r"damaged|not a saved session|upgrade"):
                model.session(path)


def test_a_failed_save_keeps_the_earlier_one(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(atomic.StorageError, match="free some disk space"):
        model.session().save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_bad_paths(saved, tmp_path):
    model, _ = saved
    with pytest.raises(atomic.InputError, match="does not exist"):
        model.session(tmp_path / "missing")
    with pytest.raises(atomic.StorageError, match="folder exists"):
        model.session().save(tmp_path / "missing" / "saved")
    with pytest.raises(atomic.InputError, match="not an ordinary file"):
        model.session().save(tmp_path)
    with pytest.raises(atomic.InputError, match="the model itself"):
        model.session().save(model.engine.plan.file.path)


@pytest.mark.parametrize("how", ["renamed over", "written over", "cut"])
def test_a_session_names_the_weights_that_were_loaded(tmp_path, how):
    path, other = (tiny.atomic(seed).write(tmp_path / f"{seed}.gguf") for seed in (0, 1))
    os.utime(path, (0, 0))
    session = atomic.load(path).session()
    session.feed([1, 2])
    if how == "renamed over":
        other.replace(path)
        session.save(tmp_path / "saved")
        with pytest.raises(atomic.InputError, match="another model"):
            atomic.load(path).session(tmp_path / "saved")
    else:
        path.write_bytes(other.read_bytes()[: 100 if how == "cut" else None])
        with pytest.raises(atomic.ModelError, match="written over"):
            session.save(tmp_path / "saved")

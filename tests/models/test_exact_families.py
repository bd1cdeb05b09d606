"""The same bits from every published family, and from windows and eight-bit keys and values."""

import random
from array import array

import numpy as np
import pytest

import atomic
from atomic.errors import Notice
from atomic.runtime import Feed, sequence
from support import families, tiny

IDS = tiny.ids(280)  # past a batch, a span of attention and two snapshots
pytestmark = pytest.mark.filterwarnings("ignore:the model starts to forget")


def check_exactness(path, folder, **options):
    expected = atomic.load(path, threads=1, **options).session().feed(IDS, all_logits=True)
    assert np.isfinite(expected).all() and len(np.unique(expected[-1])) > 200
    rng = random.Random(0)
    for threads, pack in [(3, False), (16, True)]:
        model = atomic.load(path, threads=threads, pack=pack, **options)
        session, other, at = model.session(), model.session(), 0
        while at < len(IDS):
            end = min(len(IDS), at + rng.choice([1, 1, 2, 5, 13, 90]))
            wanted = rng.randint(1, end - at)
            feeds = [
                Feed(other._sequence, array("i", IDS[:2]), 0),
                Feed(session._sequence, array("i", IDS[at:end]), wanted),
            ]
            assert model.engine.run(feeds).tobytes() == expected[end - wanted : end].tobytes()
            at = end
    session.save(folder / "session")
    for branch, length in [
        (session.fork(), 279),
        (model.session(folder / "session"), 70),
        (session, 250),
    ]:
        branch.rewind(length)
        assert branch.feed([IDS[length]]).tobytes() == expected[length].tobytes()
    session.save(folder / "session")
    assert model.session(folder / "session").feed(IDS[251:]).tobytes() == expected[-1].tobytes()


@pytest.mark.parametrize("name", families.CONFIGS)
def test_a_family(isa, name, tiny_file, tmp_path):
    check_exactness(tiny_file(name), tmp_path)


@pytest.mark.parametrize("name", ["qwen3", "lfm2", "gemma3"])
@pytest.mark.parametrize(("kv", "window"), [("q8_0", None), ("f16", 10), ("q8_0", 100)])
def test_smaller_memory(isa, name, kv, window, tiny_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sequence, "_REWIND_TOKENS", 20)
    check_exactness(tiny_file(name), tmp_path, kv=kv, window=window)


@pytest.mark.parametrize("name", ["qwen35moe", "mamba", "granitehybrid", "rwkv7", "gpt2", "gemma3"])
def test_instruction_sets_differ_only_by_rounding(isa, name, tiny_file, monkeypatch):
    actual = atomic.load(tiny_file(name, "f32")).session().feed(IDS[:30])
    monkeypatch.setenv("ATOMIC_ISA", "scalar")
    expected = atomic.load(tiny_file(name, "f32")).session().feed(IDS[:30])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)


def test_a_window_keeps_memory_flat_past_the_trained_context_and_says_so(tiny_file):
    session = atomic.load(tiny_file("qwen3"), window=100).session()
    whole = atomic.load(tiny_file("qwen3")).session().feed(IDS[:164])
    np.testing.assert_allclose(session.feed(IDS[:164]), whole, atol=0.1)
    with pytest.warns(Notice, match="starts to forget.* first 64 .* latest 100"):
        session.feed([1])
    sizes = []
    for _ in range(20):
        session.feed(IDS[:256])
        sizes.append(session._sequence.size)
    assert len(session.tokens) > 2048
    assert sizes[0] < sizes[8] == sizes[-1]


def test_eight_bit_keys_and_values_are_smaller_and_near(tiny_file):
    sessions = [atomic.load(tiny_file("qwen3", "f32"), kv=kv).session() for kv in ("f16", "q8_0")]
    np.testing.assert_allclose(*(session.feed(IDS) for session in sessions), atol=0.05)
    assert sessions[1]._sequence.size / sessions[0]._sequence.size == 9 / 16


def test_a_session_saved_with_other_options_is_read_again(tiny_file, tmp_path):
    session = atomic.load(tiny_file("qwen3"), kv="q8_0", window=10).session()
    session.feed(IDS[:-1])
    session.save(tmp_path / "session")
    model = atomic.load(tiny_file("qwen3"))
    assert (model.session(tmp_path / "session").feed(IDS[-1:]) == model.session().feed(IDS)).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 9}, "no window can slide"),
        ({"context": 2049}, "positions for 2,048"),
        ({"kv": "q4"}, "f16 or q8_0"),
    ],
)
def test_options_that_cannot_work(tiny_file, options, cause):
    with pytest.raises(atomic.InputError, match=cause):
        atomic.load(tiny_file("gpt2"), **options)

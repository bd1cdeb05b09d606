"""The same bits, whatever the threads, the batching or the history."""

import random
from array import array

import numpy as np
import pytest

import atomic
from atomic.runtime import Feed
from support import tiny

LENGTH = 300  # past a batch, a span of attention and two snapshots
IDS = tiny.ids(LENGTH)


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def cold(model, ids):
    logits = model.session().feed(ids, all_logits=True)
    assert np.isfinite(logits).all() and len(np.unique(logits[-1])) > 200
    return logits


@pytest.mark.parametrize("kind", tiny.TYPES)
def test_threads_splits_and_packing_do_not_matter(isa, family, kind, tiny_file):
    expected = cold(atomic.load(tiny_file(family, kind), threads=1), IDS)
    for threads, pack in [(1, False), (3, True), (16, True)]:
        session = atomic.load(tiny_file(family, kind), threads=threads, pack=pack).session()
        rng, at = random.Random(threads), 0
        while at < LENGTH:
            end = min(LENGTH, at + rng.choice([1, 1, 2, 3, 5, 13, 70 if at < 200 else 1]))
            if rng.random() < 0.5:
                assert same_bits(session.feed(IDS[at:end], all_logits=True), expected[at:end])
            else:
                assert same_bits(session.feed(IDS[at:end]), expected[end - 1])
            at = end


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_other_sequences_in_the_batch_do_not_matter(isa, family, threads, tiny_file):
    model = atomic.load(tiny_file(family, "mixed"), threads=threads)
    texts = [tiny.ids(length, seed=length) for length in (290, 40, 90, 9)]
    expected = [cold(model, text) for text in texts]
    sessions, rng = [model.session() for _ in texts], random.Random(0)
    sizes = [260, 1, 70, 2]
    while len(sessions[0].tokens) < len(texts[0]):
        feeds, rows = [], []
        for i in rng.sample(range(len(texts)), len(texts)):
            at = len(sessions[i].tokens)
            tokens = array("i", texts[i][at : at + sizes[i]])
            wanted = rng.randint(0, len(tokens))
            feeds.append(Feed(sessions[i]._sequence, tokens, wanted))
            rows.append(expected[i][at + len(tokens) - wanted : at + len(tokens)])
        assert same_bits(model.engine.run(feeds), np.concatenate(rows))
        sizes = [rng.choice([1, 1, 4]) for _ in texts]


def test_more_sequences_than_one_batch_holds(family, tiny_file):
    model = atomic.load(tiny_file(family))
    feeds = [Feed(model.session()._sequence, array("i", [token]), 1) for token in range(260)]
    expected = np.stack([model.session().feed([token]) for token in range(260)])
    assert same_bits(model.engine.run(feeds), expected)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_history_of_forks_rewinds_and_saves(isa, family, threads, tiny_file, tmp_path):
    model = atomic.load(tiny_file(family, "mixed"), threads=threads)
    rng, live = random.Random(threads), [(model.session(), [])]
    for step in range(40):
        session, ids = rng.choice(live)
        action = rng.choice(["feed", "feed", "fork", "rewind", "save"])
        if action == "feed":
            more = tiny.ids(rng.choice([1, 7, 64, 130]), seed=step)
            session.feed(more)
            ids += more
        elif action == "fork":
            live.append((session.fork(), list(ids)))
        elif action == "rewind":
            del ids[rng.choice([rng.randint(0, len(ids)), len(ids) // 64 * 64]) :]
            session.rewind(len(ids))
        else:
            session.save(tmp_path / "session")
            live.append((model.session(tmp_path / "session"), list(ids)))
        del live[:-4]
    for session, ids in live:
        assert session.tokens == ids
        assert same_bits(session.feed([5]), model.session().feed([*ids, 5]))


def test_a_fork_and_its_parent_do_not_disturb_each_other(family, tiny_file):
    model = atomic.load(tiny_file(family))
    parent = model.session()
    parent.feed(IDS[:150])
    child, rewound = parent.fork(), parent.fork()
    rewound.rewind(70)
    rewound.feed([1] * 100)
    parent.feed([2] * 5)
    assert same_bits(child.feed(IDS[150:160]), model.session().feed(IDS[:160]))
    parent.rewind(10)
    parent.feed([3] * 200)
    assert same_bits(child.feed(IDS[160:170]), model.session().feed(IDS[:170]))


@pytest.mark.parametrize("kind", ["f32", "f16"])
def test_instruction_sets_differ_only_by_rounding(isa, family, kind, tiny_file, monkeypatch):
    actual = cold(atomic.load(tiny_file(family, kind)), IDS[:70])
    monkeypatch.setenv("ATOMIC_ISA", "scalar")
    expected = cold(atomic.load(tiny_file(family, kind)), IDS[:70])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)

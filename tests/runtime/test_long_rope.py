"""LongRoPE changes its factors with the length of the text, and no history shows in the bits."""

import random
from array import array

import pytest

import atomic
from atomic.runtime import Engine, Feed, Sequence
from support import families, tiny

SHORT = 70  # past a page
IDS = tiny.ids(150)
pytestmark = pytest.mark.filterwarnings("ignore:the model starts to forget")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("phi") / "phi.gguf"
    return families.write_talking(path, "phi3", original_max_position_embeddings=SHORT)


def cold_logits(model):
    """After each token, from a session that has seen nothing else."""
    return [model.session().feed(IDS[: n + 1]).tobytes() for n in range(len(IDS))]


@pytest.mark.parametrize("window", [None, 20])
def test_batches_of_both_kinds_with_forks_and_rollbacks(path, window):
    model, rng = atomic.load(path, threads=1, window=window), random.Random(0)
    engine, expected = model.engine, cold_logits(model)
    sequences = [Sequence(engine.plan, long) for long in (False, True, False, True)]
    for _ in range(120):
        feeds, rows = [], []
        for index, sequence in enumerate(sequences):
            if len(sequence.tokens) > 100 or rng.random() < 0.2:
                source = rng.choice(sequences[index:])
                count = rng.randint(0, min(len(source.tokens), 80))
                sequence = sequences[index] = source.branch(count)
            start = len(sequence.tokens)
            end = start + rng.choice([1, 1, 2, 9, 40])
            wanted = rng.choice([0, 1, end - start, rng.randint(0, end - start)])
            sequence.checkpoint()
            feeds.append(Feed(sequence, array("i", IDS[start:end]), wanted))
            rows += expected[end - wanted : end]
        assert engine.run(feeds).tobytes() == b"".join(rows)
        for sequence in sequences:
            sequence.rollback(len(sequence.tokens) - rng.choice([0, 0, 1, 5]))


def test_ctrl_c_in_the_second_prefill_leaves_the_session_whole(path, monkeypatch):
    model = atomic.load(path, threads=1)
    session, calls = model.session(), iter(range(3))

    def batch_rows(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return 10

    session.feed(IDS[: SHORT - 1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "batch_rows", batch_rows)
        session.feed(IDS[SHORT - 1 : SHORT + 1])
    assert session.tokens == IDS[: SHORT - 1]
    for end in (SHORT, SHORT + 1):
        assert (session.feed([IDS[end - 1]]) == model.session().feed(IDS[:end])).all()


@pytest.mark.parametrize("kept", [30, SHORT, SHORT + 1])
def test_a_long_text_is_rewound_saved_and_restored(path, kept, tmp_path):
    model = atomic.load(path, threads=1)
    session = model.session()
    session.feed(IDS)
    session.rewind(kept)
    session.save(tmp_path / "session")
    expected = model.session().feed(IDS[: kept + 1])
    for each in (model.session(tmp_path / "session"), session):
        assert (each.feed([IDS[kept]]) == expected).all()


def test_the_prefix_cache_and_speculation_change_no_reply(path):
    plain = atomic.load(path, threads=1, cache_bytes=0, speculate=False)
    for model in (atomic.load(path, threads=1), atomic.load(path, threads=1, draft=path)):
        for repeats in (45, 20, 33, 45, 30):
            prompt, options = "xy" * repeats, {"max_tokens": 25, "temperature": 0}
            assert "".join(model.generate(prompt, **options)) == "".join(
                plain.generate(prompt, **options)
            )


def test_a_prompt_reuses_only_the_kv_cache_of_its_own_kind(path):
    model = atomic.load(path, threads=1)

    def cached(repeats):
        return model.generate_batch(["xy" * repeats], max_tokens=1)[0].usage.cached_tokens

    assert [cached(repeats) for repeats in (20, 45, 25, 50)] == [0, 0, 40, 90]


def test_draft_tokens_stop_short_of_the_change(path):
    engine = atomic.load(path, threads=1, context=100).engine
    assert [engine.draft_room(n) for n in (60, SHORT, SHORT + 1)] == [10, 0, 29]

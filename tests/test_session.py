import copy
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import atomic
from support import tiny


@pytest.fixture
def model(family, tiny_file):
    return atomic.load(tiny_file(family), threads=2)


def test_shapes_of_logits(tiny_file):
    session = atomic.load(tiny_file()).session()
    last, every = session.feed([1, 2]), session.feed(np.array([3, 4, 5]), all_logits=True)
    assert (last.shape, every.shape) == ((262,), (3, 262))
    assert last.dtype == every.dtype == np.float32
    assert session.tokens == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([1, 10**6], "token id 1000000 is out of range"),
        ([-1], "out of range"),
        ([2**70], "out of range"),
        ([1.5], "integers"),
        ([[1]], "integers"),
        ("text", "integers"),
        (7, "integers"),
        ([], "no tokens"),
    ],
)
def test_bad_ids_leave_the_session_as_it_was(model, ids, cause):
    session = model.session()
    session.feed([1])
    with pytest.raises(atomic.InputError, match=cause):
        session.feed(ids)
    assert session.tokens == [1]


@pytest.mark.parametrize("n", [-1, 3, 1.0, None])
def test_bad_rewinds(model, n):
    session = model.session()
    session.feed([1, 2])
    with pytest.raises(atomic.InputError, match="tokens to keep"):
        session.rewind(n)


def test_the_context_is_filled_exactly_and_never_cut(family, tiny_file):
    session = atomic.load(tiny_file(family), context=10).session()
    session.feed([1] * 8)
    with pytest.raises(atomic.ContextError, match="needs 11 tokens but the context holds 10"):
        session.feed([1] * 3)
    session.feed([1] * 2)
    assert len(session.tokens) == 10


def test_the_context_defaults_to_the_trained_one(tiny_file):
    with pytest.raises(atomic.ContextError, match="holds 2,048"):
        atomic.load(tiny_file("llama")).session().feed([1] * 2049)
    with pytest.warns(UserWarning, match="trained on 2,048"):
        atomic.load(tiny_file("llama"), context=4096)


def test_pages_are_allocated_as_they_fill_and_freed_by_rewinding(tiny_file):
    session, counts = atomic.load(tiny_file("llama")).session(), []
    for tokens in (1, 63, 1, 200):
        session.feed([1] * tokens)
        counts.append(len(session._sequence.pages))
    session.rewind(64)
    assert [*counts, len(session._sequence.pages)] == [1, 1, 2, 5, 1]


def test_recurrent_memory_stays_flat_and_rewinding_replays_little(tiny_file):
    model = atomic.load(tiny_file("atomic"))
    session, ids = model.session(), tiny.ids(20_000)
    session.feed(ids)
    sequence = session._sequence
    assert not sequence.pages and len(sequence._snapshots) == 8
    for back in (1, 300, 2000, 9000):
        replayed = len(ids) - back - len(sequence.rewound(len(ids) - back).tokens)
        assert replayed <= 256 + 3 * back
    session.rewind(17_001)
    assert (session.feed([1]) == model.session().feed([*ids[:17_001], 1])).all()


def test_an_interrupted_feed_leaves_a_whole_session(model, monkeypatch):
    ids, session, run_batch = tiny.ids(600), model.session(), model.engine._run_batch

    def interrupted(*arguments):
        run_batch(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine, "_run_batch", interrupted)
        session.feed(ids)
    done = len(session.tokens)
    assert 0 < done < 600
    assert (session.feed(ids[done:]) == model.session().feed(ids)).all()


def test_an_interrupted_rewind_loses_nothing(tiny_file, monkeypatch):
    model, ids = atomic.load(tiny_file("atomic")), tiny.ids(600)
    session = model.session()
    session.feed(ids)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine, "_run_batch", interrupted)
        session.rewind(599)
    assert (session.feed([1]) == model.session().feed([*ids, 1])).all()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(model, duplicate):
    session = model.session()
    session.feed([1])
    assert (duplicate(session).feed([2]) == session.feed([2])).all()


def test_batches_shrink_on_a_slow_machine_so_that_ctrl_c_is_seen(model, monkeypatch):
    sizes, clock, runner = [], [0.0], model.engine.runner

    class TenMillisecondsARow:
        def run(self, batch, logits):
            sizes.append(len(batch[0][1]))
            clock[0] += sizes[-1] / 100
            runner.run(batch, logits)

    monkeypatch.setattr(model.engine, "_runner", TenMillisecondsARow())
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model.session().feed(tiny.ids(600))
    assert sum(sizes) == 600 and 24 <= max(sizes[1:]) <= 50


def test_sessions_on_several_threads(model):
    texts = [tiny.ids(40, seed) for seed in range(8)]

    def one_by_one(ids):
        session = model.session()
        return [session.feed([token]) for token in ids][-1]

    with ThreadPoolExecutor(4) as pool:
        for ids, logits in zip(texts, pool.map(one_by_one, texts), strict=True):
            assert (logits == model.session().feed(ids)).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_sleep_when_idle_and_end_with_the_model(tiny_file):
    def threads():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    def asleep(thread):
        with open(f"/proc/self/task/{thread}/stat") as file:  # noqa: PTH123
            return file.read().rpartition(")")[2].split()[0] == "S"

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    before = threads()
    session = atomic.load(tiny_file(), threads=4).session()
    workers = threads() - before
    session.feed(tiny.ids(50))
    assert len(workers) == 3 and eventually(lambda: all(map(asleep, workers)))
    del session
    assert eventually(lambda: not workers & threads())


def test_a_forked_process_can_use_and_drop_the_model(tiny_file):
    program = f"""
import os, threading, atomic
model = atomic.load({str(tiny_file())!r}, threads=3)
expected = model.session().feed(range(50))
(feeding := threading.Thread(target=model.engine.workers.locks.here.acquire)).start()
feeding.join()
if os.fork() == 0:
    same = (model.session().feed(range(50)) == expected).all()
    del model
    os._exit(0 if same else 1)
raise SystemExit(os.wait()[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0

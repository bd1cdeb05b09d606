"""The models of a process share their threads."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

import atomic
from atomic.runtime import Workers
from support import tiny


def test_models_that_share_a_pool_load_and_run_at_once(tiny_file):
    paths = [tiny_file(name) for name in ("qwen3", "lfm2", "mamba")]

    def answer(path, threads=3):
        with atomic.load(path, threads=threads) as model:
            session = model.session()
            return [session.feed(tiny.ids(9)).tobytes() for _ in range(15)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, paths * 2)) == [answer(path, 1) for path in paths] * 2


def test_a_busy_caller_does_not_starve_another():
    workers, turns, start = Workers(2), [], threading.Barrier(2)

    def call(name):
        start.wait()
        for _ in range(40):
            workers.in_turn(lambda: (turns.append(name), time.sleep(0.003)))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, "ab"))
    assert len(list(groupby(turns))) > 20


def test_a_turn_may_be_taken_within_a_turn_while_another_waits():
    """As a signal's handler would."""
    workers = Workers(2)
    other = threading.Thread(target=workers.in_turn, args=[int])

    def outer():
        other.start()
        time.sleep(0.05)
        return workers.in_turn(lambda: "inner")

    assert workers.in_turn(outer) == "inner"
    other.join()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads")  # noqa: PTH112
def test_threads_are_shared_end_with_the_last_model_and_start_anew_after_a_fork(tiny_file):
    program = f"""
import os, time, atomic
def load(): return atomic.load({str(tiny_file())!r}, threads=4)
def count(): return len(os.listdir("/proc/self/task"))
atomic.load({str(tiny_file())!r}, threads=1)
before = count()
first, second = load(), load()
assert count() == before + 3
expected = first.session().feed(range(50))
first.close()
assert count() == before + 3 and (second.session().feed(range(50)) == expected).all()
del second
assert any(count() == before or time.sleep(0.01) for _ in range(3000))
inherited = load()
if os.fork() == 0:
    model = load()
    os._exit(int(count() != 4 or (model.session().feed(range(50)) != expected).any()))
assert os.wait()[1] == 0
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], timeout=120, check=True, env=environment)

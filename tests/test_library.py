"""Inside a program with threads and processes of its own: each use works or raises."""

import gc
import os
import pickle
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import atomic
from support import capped, families, tiny

HI = [{"role": "user", "content": "hi"}]


def test_two_models_on_several_threads(tiny_file):
    models = [atomic.load(tiny_file(family), threads=2) for family in tiny.FAMILIES]

    def reply(seed):
        messages = [{"role": "user", "content": "the same start " * 9 + str(seed)}]
        return models[seed % 2].chat(messages, max_tokens=20, seed=seed)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(reply, range(24)))
    models = [atomic.load(tiny_file(family), cache_bytes=0) for family in tiny.FAMILIES]
    assert together == [*map(reply, range(24))]


def test_threads_that_share_a_session_take_turns(family, tiny_file):
    model = atomic.load(tiny_file(family), threads=2)
    shared = model.session()

    def use(token):
        shared.feed([token] * 300)  # more than a batch
        branch = shared.fork()
        return branch.tokens, branch.feed([0])

    with ThreadPoolExecutor(4) as pool:
        for tokens, logits in pool.map(use, range(6)):
            assert tokens == [token for token in tokens[::300] for _ in range(300)]
            assert (logits == model.session().feed([*tokens, 0])).all()


def test_closing_frees_the_model_while_a_session_lives(tiny_file, tmp_path):
    with atomic.load(tiny_file(), threads=3, draft=tiny_file(kind="q4_0")) as model:
        session, pieces = model.session(), model.generate("a", seed=0, max_tokens=500)
        session.feed([1, 2])
        session.save(tmp_path / "saved")
        next(pieces)
        engines = model.engine, model.drafting.parts[0]
        held = [weakref.ref(part) for e in engines for part in (e.arena, e.plan.file.data)]
    assert [part() for part in held] == [None] * 4
    for use in (
        lambda: session.feed([1]),
        lambda: session.rewind(1),
        lambda: session.save(tmp_path / "other"),
        lambda: model.session(tmp_path / "saved"),
        lambda: model.chat(HI),
        lambda: list(pieces),
        session.fork,
        model.session,
    ):
        with pytest.raises(atomic.InputError, match="the model is closed"):
            use()
    model.close()
    assert session.tokens == [1, 2] and model.tokenizer.decode([104]) == "h"
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize("pack", [True, False])
def test_closing_while_other_threads_feed(tiny_file, pack):
    def feed_on(session):
        with pytest.raises(atomic.InputError, match="closed"):
            while True:
                session.feed(tiny.ids(200))
                started.set()

    for _ in range(10):
        model, started = atomic.load(tiny_file("atomic"), threads=3, pack=pack), threading.Event()
        with ThreadPoolExecutor(2) as pool:
            ends = pool.map(feed_on, [model.session(), model.session()])
            assert started.wait(120)
            model.close()
            list(ends)


def test_a_session_keeps_a_dropped_model(tiny_file):
    session = atomic.load(tiny_file(), pack=False).session()
    gc.collect()
    assert (session.feed([1]) == atomic.load(tiny_file()).session().feed([1])).all()


@pytest.mark.parametrize("pack", [True, False])
def test_a_file_that_is_replaced_by_rename(tiny_file, tmp_path, pack):
    path = shutil.copy(tiny_file(), tmp_path / "model.gguf")
    session = atomic.load(path, pack=pack).session()
    try:
        tiny.llama(seed=1, layers=1).write(tmp_path / "new.gguf").replace(path)
    except PermissionError:
        assert sys.platform == "win32"
    session.feed([1, 2])
    session.save(tmp_path / "saved")  # which names the model by its digest
    original = atomic.load(tiny_file())
    assert (session.feed([3]) == original.session().feed([1, 2, 3])).all()
    assert original.session(tmp_path / "saved").tokens == [1, 2]


def test_pickling_says_what_to_do(tiny_file):
    model = atomic.load(tiny_file())
    for thing in (model, model.session()):
        with pytest.raises(TypeError, match="load it in each process"):
            pickle.dumps(thing)
    assert pickle.loads(pickle.dumps(reply := model.chat(HI, max_tokens=3))) == reply


WORKER = """
import atomic
model = None
def reply(path):
    global model
    model = model or atomic.load(path, threads=2)
    return "".join(model.generate("the", max_tokens=30, seed=1))
"""
POOLS = """
import multiprocessing, threading
sys.path.insert(0, sys.argv[2])
import worker
expected, done = worker.reply(sys.argv[1]), threading.Event()
def keep_busy():
    while not done.is_set():
        worker.reply(sys.argv[1])
threading.Thread(target=keep_busy).start()
try:
    for method in ["fork"] * 8 * (sys.platform == "linux") + ["spawn"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map(worker.reply, [sys.argv[1]] * 3) == [expected] * 3
finally:
    done.set()
print("same")
"""


def test_fork_and_spawn_while_a_thread_generates(tiny_file, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    assert capped.python(POOLS, tiny_file(), tmp_path) == "same\n"


COLD = """
import os, signal, threading, time
model, hello = atomic.load(threads=1), [{"role": "user", "content": "hi"}]
importing = threading.Event()
class Slow:
    def find_spec(self, name, *_):
        if name == "jinja2.nodes":
            importing.set()
            time.sleep(0.5)
for name in [name for name in sys.modules if name.startswith("jinja2")]:
    del sys.modules[name]
sys.meta_path.insert(0, Slow())
threading.Thread(target=lambda: model.chat(hello, max_tokens=1)).start()
assert importing.wait(30)
if os.fork() == 0:
    signal.alarm(30)
    model.chat(hello, max_tokens=1)
    os._exit(0)
print(os.wait()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_while_another_thread_imports():
    assert capped.python(COLD) == "0\n"


WATCHED = """
import contextlib
class Watch:
    def find_spec(self, name, *_):
        if not atomic.platform.locks.importing._is_owned():
            print(name)
sys.meta_path.insert(0, Watch())
path, saved = sys.argv[1:]
hello = [{"role": "user", "content": "hi ç 世界"}]
for pack in (True, False):
    with atomic.load(path, pack=pack) as model:
        model.chat(hello, max_tokens=3, seed=1, repeat_penalty=1.1, logit_bias={1: 1.0})
        model.chat(hello, max_tokens=3, json_schema={"type": "object"})
        list(model.generate("a b " * 9, max_tokens=9, stop=["x"]))
        session = model.session()
        session.feed([1, 2, 3], all_logits=True)
        session.fork().rewind(1)
        session.save(saved)
        model.session(saved)
        for refused in (
            lambda: model.chat([{"role": "nobody", "content": ""}]),
            lambda: model.session(path),
            lambda: atomic.load(saved),
        ):
            with contextlib.suppress(atomic.AtomicError):
                refused()
                print("accepted")
print("done")
"""


@pytest.mark.parametrize("family", ["qwen3", "mamba2"])
def test_nothing_is_imported_where_a_fork_could_cut_it(family, tmp_path):
    strict = "{{ raise_exception('who?') if messages[0].role == 'nobody' else '' }}" + tiny.CHATML
    path = families.write_talking(tmp_path / "m.gguf", family, strict)
    assert capped.python(WATCHED, path, tmp_path / "saved") == "done\n"


IN_USE = """
import os, threading
session = atomic.load(sys.argv[1]).session()
inside, done = threading.Event(), threading.Event()
threading.Thread(target=session._alone, args=[lambda: inside.set() or done.wait()]).start()
inside.wait()
if os.fork() == 0:
    try:
        session.feed([1])
    except atomic.InputError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
done.set()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_session_that_was_in_use_at_a_fork(tiny_file):
    assert "in use when the process forked" in capped.python(IN_USE, tiny_file())


LOADS = """
import gc, os
def use():
    model = atomic.load(sys.argv[1], threads=3)
    list(model.generate("the", max_tokens=2))
def holdings():
    with open("/proc/self/maps") as maps, open("/proc/self/statm") as pages:
        return len(os.listdir("/proc/self/fd")), len(maps.readlines()), int(pages.read().split()[1])
gc.disable()  # the weights must not wait for the collector
for _ in range(50): use()
before = holdings()
for _ in range(1000): use()
print(*(after - start for start, after in zip(before, holdings())))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_loads_leak_nothing(family, tiny_file):
    files, maps, pages = map(int, capped.python(LOADS, tiny_file(family)).split())
    assert files == 0 and maps < 20 and pages < 1000  # less than a page for each load

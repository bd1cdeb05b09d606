"""A model's file that another program writes over, or shortens, while it is in use."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import atomic
from atomic.store.gguf import GGUF
from support import tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it refuses to cut a mapped file")
IDS = [5, 100, 200]


@pytest.fixture
def path(tmp_path):
    untied = tiny.llama()
    untied.matrix("output", *untied.tensors["token_embd.weight"].shape)
    os.utime(path := untied.write(tmp_path / "model.gguf"), (0, 0))
    return path


def refused():
    return pytest.raises(atomic.ModelError, match=r"model\.gguf: it has been written over")


@pytest.mark.parametrize("pack", [False, True])  # packed, it still reads embeddings from the file
@pytest.mark.parametrize("how", ["emptied", "halved", "zeros", "noise"])
def test_no_logits_come_from_a_changed_file(path, tmp_path, pack, how):
    original, saved = path.read_bytes(), tmp_path / "session"
    session = atomic.load(path, pack=pack, threads=2).session()
    session.feed(IDS)
    session.save(saved)
    before, size = saved.read_bytes(), len(original)
    noise = np.random.default_rng(0).bytes(size)
    changed = {"emptied": b"", "halved": original[: size // 2], "zeros": bytes(size)}
    path.write_bytes(changed.get(how, noise))
    with refused():
        session.feed(IDS)
    path.write_bytes(original)  # which does not mend the KV cache
    os.utime(path, (0, 0))
    with refused():
        session.feed(IDS)
    with refused():
        session.save(saved)
    assert saved.read_bytes() == before and atomic.load(path).session(saved).tokens == IDS


def test_a_reply_ends_in_the_error(path):
    model = atomic.load(path, pack=False)
    path.write_bytes(b"")
    with refused():
        "".join(model.generate("hello", max_tokens=5))


def test_a_fault_is_seen_where_the_size_and_time_show_nothing(path):
    original, file = path.read_bytes(), GGUF(path)
    path.write_bytes(b"")
    assert file.data[len(original) - 1] == 0
    path.write_bytes(original)
    os.utime(path, (0, 0))
    with refused():
        file.check_unchanged()


def test_a_file_that_is_renamed_over_goes_on(path, tmp_path):
    model = atomic.load(path, pack=False)
    expected = model.session().feed(IDS)
    tiny.atomic().write(tmp_path / "other.gguf").replace(path)
    assert np.array_equal(model.session().feed(IDS), expected)


def test_a_model_that_is_all_in_memory_goes_on(tmp_path):
    model = atomic.load(path := tiny.llama().write(tmp_path / "model.gguf"))  # tied embeddings
    expected = model.session().feed(IDS)
    path.write_bytes(b"")
    assert np.array_equal(model.session().feed(IDS), expected)


@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_a_bus_error_elsewhere_still_ends_the_program(path, tmp_path, flags):
    program = """if True:
        import mmap, resource, atomic
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model = atomic.load("model.gguf", threads=1)
        file = open("other", "w+b")
        file.truncate(1)
        other = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        other[0]
    """
    command = [sys.executable, *flags, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert done.returncode == -signal.SIGBUS and (b"Bus error" in done.stderr) == bool(flags)

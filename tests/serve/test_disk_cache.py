"""Long prompts on disk: they outlive the model that read them, and change no bit."""

import hashlib
import os
import shutil
import threading
from array import array
from contextlib import contextmanager
from pathlib import Path
from random import Random

import pytest

import atomic
from atomic.errors import StorageError
from atomic.generation import End, Logprob, Request
from atomic.runtime import session_file
from atomic.serve.disk_cache import CacheFolder, DiskCache
from support import adapters, families, tiny
from support.server import CHAT, Server, user, wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures"


def text(length, seed=0):
    return "".join(Random(seed).choices("abcdfg", k=length))  # a token each


SYSTEM = text(700)


def chat(question, system=SYSTEM):
    return {"messages": [{"role": "system", "content": system}, *user(question)]}


@contextmanager
def started(file, folder, most_bytes=1 << 30, **options):
    with atomic.load(file, threads=1, **options) as model:
        model.cache.backing = backing = DiskCache(CacheFolder(folder, most_bytes), model.engine)
        yield model
        backing.flush()


def ask(model, **subject):
    """Returns the cached tokens, and the reply with its exact logprobs."""
    endless = dict.fromkeys(model.tokenizer.vocabulary.endings - {None}, -100)
    request = Request(
        options={"max_tokens": 6, "seed": 1, "logit_bias": endless}, logprobs=2, **subject
    )
    events = [event for _, event in model.submit(request)]
    (end,) = (event for event in events if isinstance(event, End))
    return end.usage.cached_tokens, [event for event in events if isinstance(event, Logprob)]


def once(file, folder, subject, **options):
    with started(file, folder, **options) as model:
        return ask(model, **subject)


def sessions(folder):
    return sorted(folder.glob("*/*.session"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"window": 100, "kv": "q8_0"}),
        ("mamba2", {"cache_bytes": 0}),
        ("qwen35", {}),
        ("gemma3", {}),
        ("phi3", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::atomic.errors.Notice")
def test_a_shared_start_is_read_once_with_the_same_bits(family, options, tmp_path):
    file, options = families.write_talking(tmp_path / "m.gguf", family), options | {"context": 2048}
    plain = text(900, seed=1)
    with started(file, tmp_path, **options) as model:
        assert ask(model, **chat(text(400, seed=2)))[0] == 0
        ask(model, prompt=f"{plain} one question")
    with atomic.load(file, threads=1, **options | {"cache_bytes": 0}) as fresh:
        for least, subject in (
            (700, chat("another")),
            (1100, chat(text(400, seed=2))),
            (600, {"prompt": f"{plain}, or another"}),
        ):
            cached, reply = once(file, tmp_path, subject, **options)
            assert cached >= least and reply and reply == ask(fresh, **subject)[1]


def test_entries_are_kept_apart_and_private(tiny_file, tmp_path):
    folder, other = tmp_path / "new/cache", tiny.llama(seed=1).write(tmp_path / "other.gguf")
    with atomic.load(tiny_file(), threads=1) as base:
        adapter = adapters.for_every_matrix(tmp_path / "adapter.gguf", base.engine.plan)
    for least, most in ((0, 0), (700, 800)):
        for file, options, owner in (
            (tiny_file(), {}, ""),
            (tiny_file(), {}, "someone"),
            (tiny_file(), {"kv": "q8_0"}, ""),
            (tiny_file(), {"lora": adapter}, ""),
            (tiny_file(), {"lora": (adapter, 0.5)}, ""),
            (other, {}, ""),
        ):
            assert least <= once(file, folder, chat("a") | {"owner": owner}, **options)[0] <= most
    assert len(sessions(folder)) == 6
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))


def test_a_model_is_hashed_once_and_again_if_it_changes(tmp_path, monkeypatch):
    file = tiny.llama().write(tmp_path / "m.gguf")
    once(file, tmp_path, chat("a"))
    with monkeypatch.context() as patch:
        sha256 = hashlib.sha256
        patch.setattr(hashlib, "sha256", lambda data: sha256(data))  # a file's starts with no data
        assert once(file, tmp_path, chat("a"))[0] > 700
    assert once(shutil.copy(file, tmp_path / "copy.gguf"), tmp_path, chat("a"))[0] > 700
    before = file.stat()
    tiny.llama(seed=1).write(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert once(file, tmp_path, chat("a"))[0] == 0


@pytest.mark.parametrize("suffix", ["session", "tokens", "digest"])
def test_a_damaged_entry_is_read_again(suffix, tiny_file, tmp_path):
    _, reply = once(tiny_file(), tmp_path, chat("a"))
    (path,) = tmp_path.glob(f"*/*.{suffix}")
    whole = path.read_bytes()
    at = Random(0).randrange(len(whole))
    for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 128]) + whole[at + 1 :], None):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        cached, again = once(tiny_file(), tmp_path, chat("a"))
        assert again == reply and bool(cached) == (suffix == "digest")
        assert path.read_bytes() == whole


def test_the_least_recently_used_entry_makes_room(tiny_file, tmp_path):
    def cached(seed, most_bytes):
        return once(tiny_file(), tmp_path, {"prompt": text(600, seed)}, most_bytes=most_bytes)[0]

    assert not cached(0, 1000) and not sessions(tmp_path)
    cached(0, 1 << 30)
    (mine := tmp_path / "prefixes-v1/notes.txt").write_text("not an entry")
    bound = int(2.5 * sessions(tmp_path)[0].stat().st_size)
    hits = []
    for seed in (1, 0, 2, 0, 1):
        hits.append(cached(seed, bound) > 0)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= bound
    assert hits == [False, True, False, True, False] and mine.exists()


def test_a_growing_chat_keeps_one_entry(tiny_file, tmp_path):
    with started(tiny_file(), tmp_path) as model:
        for length in (100, 300, 500, 510):
            ask(model, prompt=text(length))
    (entry,) = sessions(tmp_path)
    assert entry.with_suffix(".tokens").stat().st_size == 4 * 500


def test_replies_wait_for_no_write_and_outlive_a_failed_one(tiny_file, tmp_path, monkeypatch):
    def full(*_):
        writing.set()
        assert answered.wait(60)
        raise StorageError("the disk is full")

    writing, answered = threading.Event(), threading.Event()
    monkeypatch.setattr(session_file, "save", full)
    with started(tiny_file(), tmp_path) as model:
        _, reply = ask(model, **chat("a"))
        assert writing.wait(60) and ask(model, **chat("a"))[1] == reply
        answered.set()
    monkeypatch.undo()
    assert once(tiny_file(), tmp_path, chat("a")) == (0, reply)


def test_an_abandoned_prefill_is_kept(tmp_path):
    file = tiny.llama(context=8192).write(tmp_path / "m.gguf")
    request = Request(prompt=text(8000))
    with started(file, tmp_path) as model, model.submit(request, streamed=True) as job:
        while (done := job.take()[-1][1].done) < 400:
            pass
    assert done < 8000 and once(file, tmp_path, {"prompt": text(done + 9)})[0] == done


def test_version_1(tmp_path):
    """The entry is found. Unless this very build wrote it, it is then read again and replaced."""
    file, subject = FIXTURES / "atomic-v1.gguf", {"prompt": [9, 10, 11] * 90}
    shutil.copytree(FIXTURES / "prefixes-v1", tmp_path / "prefixes-v1")
    (entry,) = sessions(tmp_path)
    with started(file, tmp_path) as model:
        assert model.session(entry).tokens == subject["prompt"][:269]
        assert model.cache.resume(array("i", subject["prompt"])).shared == 269
        reply = ask(model, **subject)[1]
    assert sessions(tmp_path) == [entry] and once(file, tmp_path, subject) == (269, reply)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="--cache-dir"):
        CacheFolder(tmp_path / "file", 1 << 20)


def test_a_killed_server_leaves_the_prompt_to_the_same_key(tiny_file, tmp_path):
    def cached(key, question):
        body, headers = chat(question) | {"max_tokens": 1}, {"x-api-key": key}
        usage = server.http.post(CHAT, json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    words = tiny_file(), "--cache-dir", tmp_path, "--api-key", "one,two"
    with Server(*words) as server:
        assert cached("one", "a") == 0
        wait_until(lambda: list(tmp_path.glob("*/*.tokens")))
    with Server(*words) as server:
        assert cached("two", "b") == 0 and cached("one", "b") > 700

"""The one-off benchmarks still run, and their own checks can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

import atomic
from bench.scripts import confidence, library_batching, speculation
from support import tiny


def run(script, *words):
    command = [sys.executable, "-m", f"bench.scripts.{script}", *map(str, words), "-t", "1"]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def lines(script, *words):
    done = run(script, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_auroc():
    assert confidence.auroc([0.9, 0.8], [0.1]) == 1 and confidence.auroc([0.1], [0.9]) == 0
    assert confidence.auroc([0.9, 0.5], [0.5, 0.7]) == 0.625


def test_confidence():
    assert any(
        line.startswith("together: 6 questions") for line in lines("confidence", "--limit", 2)
    )


def test_a_short_soak_has_no_failure(tiny_file):
    words = tiny_file(), tiny_file("llama", "f32"), "--max-memory", 8, "--distinct", 13, "-n", 80
    requests, failures, loads, *_ = lines("soak", *words)[-1].split()
    assert (requests, failures) == ("80", "0") and int(loads) >= 20


@pytest.mark.slow
def test_restart(tiny_file):
    rows = [line[25:].split() for line in lines("restart", tiny_file(), "-p", 400)[1:]]
    assert [int(cached) >= 400 for _, cached, *_ in rows] == [False, True, True]


@pytest.mark.slow
def test_serving(tiny_file):
    rows = [line[:37].split() for line in lines("serving", tiny_file(), "-n", 4, "-r", 1)[1:]]
    assert rows == [["library", "1"], ["atomic", "serve", "1"], ["atomic", "serve", "8"]]


@pytest.mark.slow
def test_tensor_types(tmp_path):
    source = tiny.llama(layers=1, width=256, heads=4, hidden=256).write(tmp_path / "m.gguf", "f16")
    flags = "--types", "iq1_m,q1_0", "-p", 4, "-n", 2, "-r", 1
    rows = [row.split() for row in lines("tensor_types", source, "--folder", tmp_path, *flags)[1:]]
    assert [row[0] for row in rows] == ["IQ1_M", "Q1_0"] and all(float(row[-1]) for row in rows)


def test_follow_up(tiny_file):
    rows = lines("follow_up", tiny_file(), "--tokens", 100, "-r", 2)
    assert [row[:16].strip() for row in rows] == ["cold", "warm", "after a restart"]


@pytest.mark.slow
def test_library_batching(tiny_file):
    rows = lines("library_batching", tiny_file(), "-n", 6, "-r", 1, "--long-prompt", 200)
    names = {row[:20].strip() for row in rows}
    assert {"chat_batch", "generate_batch", "achat", "8 threads", "behind 200 tokens"} <= names


def test_a_reply_that_batching_changed_fails(tiny_file, monkeypatch):
    chat_batch = atomic.Model.chat_batch
    monkeypatch.setattr(atomic.Model, "chat_batch", lambda *a, **k: chat_batch(*a, **k)[::-1])
    monkeypatch.setattr(sys, "argv", ["", str(tiny_file()), "-t1", "-n6", "--prompts=2"])
    with pytest.raises(SystemExit, match="chat_batch changed a reply"):
        library_batching.main()


def test_a_reply_that_speculation_changed_fails(tiny_file):
    plain = atomic.load(tiny_file(), threads=1, cache_bytes=0, speculate=False)
    model = atomic.load(tiny_file(), threads=1, cache_bytes=0, draft=tiny_file())
    assert speculation.compare(plain, model, ["a", "b"], 12).tokens == 24
    with pytest.raises(speculation.Mismatch):
        speculation.compare(plain, atomic.load(tiny_file("atomic"), threads=1), ["a", "b"], 12)


def test_the_share_of_draft_tokens(tmp_path, monkeypatch):
    path = tiny.scripted(tiny.llama(), [10, 65, 66, 10]).write(tmp_path / "m.gguf")
    plain, model = (atomic.load(path, threads=1, cache_bytes=0, speculate=s) for s in (False, True))
    monkeypatch.setattr(
        "atomic.generation.speculation.choose", lambda offers, _: [[66, 10] for _ in offers]
    )
    assert speculation.compare(plain, model, ["a"], 7).accepted_share == 4 / 7


def test_speculation(tiny_file):
    _, *rows, ceiling = lines("speculation", tiny_file(), "--prompts=2")
    assert float(ceiling.split()[-2].replace(",", "")) > 0
    assert [row[:14].strip() for row in rows] == [*speculation.PROMPTS, "sampled chat"]
    done = run("speculation", tiny_file(), "--draft", tiny_file("atomic"))
    assert done.returncode == 2 and "another vocabulary" in done.stderr

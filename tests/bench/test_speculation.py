import subprocess
import sys

import pytest

import atomic
from bench.scripts import speculation
from atomic.runtime.sequence import Sequence
from support import tiny


def test_a_changed_reply_fails(tiny_file, monkeypatch):
    model = atomic.load(tiny_file(), threads=1, cache_bytes=0, draft=tiny_file())
    monkeypatch.setattr("atomic.generation.speculation.Speculator.guess", lambda *_: [7])
    assert speculation.compare(model, ["a", "b"], 12).tokens == 24
    monkeypatch.setattr(Sequence, "settle", lambda *_: None)  # wrong guesses stay
    with pytest.raises(speculation.Mismatch):
        speculation.compare(model, ["a", "b"], 12)


def test_the_share_of_tokens_that_were_guessed(tmp_path, monkeypatch):
    path = tiny.scripted(tiny.llama(), [10, 65, 66, 10]).write(tmp_path / "m.gguf")
    model = atomic.load(path, threads=1, cache_bytes=0)
    monkeypatch.setattr("atomic.generation.speculation.Speculator.guess", lambda *_: [66, 10])
    assert speculation.compare(model, ["a"], 7).guessed_share == 4 / 7


def test_the_program(tiny_file):
    command = [sys.executable, "-m", "bench.scripts.speculation", tiny_file(), "-t", "1"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line[:14].strip() for line in lines[1:]] == list(speculation.PROMPTS)
    done = subprocess.run(
        [*command, "--draft", tiny_file("atomic")], capture_output=True, text=True
    )
    assert done.returncode == 2 and "another vocabulary" in done.stderr

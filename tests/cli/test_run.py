import os
import signal
import subprocess
from pathlib import Path

import pytest

import atomic
from support import tiny
from support.commands import Terminal, command, output, refusal, run


def letters(text):
    return [8 + ord(letter) for letter in text]


@pytest.fixture
def reasoner(tmp_path):
    """Thinks "a", an escape and "b", then answers "42"."""
    script = [*letters("\na\x1bb"), 5, 6, *letters("42"), 7, 3]
    return tiny.scripted(tiny.atomic(), script).write(tmp_path / "reasoner.gguf")


@pytest.fixture
def endless(tmp_path):
    return tiny.scripted(tiny.atomic(), [*letters("\n"), 5, *letters("aba")]).write(tmp_path / "e")


def test_flags_reach_the_library(tiny_file):
    flags = "--temp 1.5 -s 7 -n 30 --top-k 9 --top-p 0.9 --min-p 0.01 --repeat-penalty 1.3 -t 3"
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 30, "top_k": 9, "top_p": 0.9}
    options |= {"min_p": 0.01, "repeat_penalty": 1.3}
    model, words = atomic.load(tiny_file()), [tiny_file(), "-p", "the", *flags.split()]
    raw = "".join(model.generate("the", **options))
    reply = model.chat([{"role": "user", "content": "the"}], **options).text
    assert raw != reply
    assert output("run", *words, "--raw") == raw + "\n"
    assert output(*words, "--no-pack", program="atomic-run") == reply + "\n"


def test_a_prompt_from_a_file_or_a_pipe(tiny_file, tmp_path):
    words, saved = ["run", tiny_file(), "-s", 1, "-n", 20], "çay\r\nve\r\n".encode("utf-16")
    (tmp_path / "prompt").write_bytes(saved)
    expected = output(*words, "--prompt", "çay\nve")
    assert output(*words, "-f", tmp_path / "prompt") == output(*words, stdin=saved) == expected


def test_a_pipe_gets_the_answer_alone(reasoner):
    done = run("run", reasoner, "-p", "q")
    assert (done.returncode, done.stdout) == (0, "42\n")
    assert done.stderr.startswith("a\x1bb\n") and "reply: 9 tokens" in done.stderr
    assert output("run", reasoner, "-p", "q", "-r", "2") == "4\n"


def test_a_terminal_gets_colours_and_no_escapes_from_the_model(reasoner):
    with Terminal("run", reasoner, "-p", "q") as terminal:
        shown = terminal.read()
    assert "\x1b[36ma\x1b[0m\x1b[36m\\x1b\x1b[0m" in shown and "\x1b[1;32m4\x1b[0m" in shown
    with Terminal("run", reasoner, "-p", "q", env={"NO_COLOR": "1"}) as terminal:
        assert terminal.read().startswith("a\\x1bb\n\n42\nprompt: ")


def test_the_chat_survives_a_message_that_is_too_long(reasoner):
    with Terminal("run", reasoner, "-c", 40, env={"NO_COLOR": "1"}) as terminal:
        terminal.read("> ")
        for message, expected in [("one", "\n42\n"), ("x" * 50, "holds 40"), ("two", "\n42\n")]:
            terminal.type(message + "\n")
            assert expected in terminal.read("\n> ")
        terminal.type("\x04")
        terminal.read()
        assert terminal.process.wait() == 0


def test_ctrl_c_ends_a_reply_and_keeps_the_chat(endless):
    with Terminal("run", endless, env={"NO_COLOR": "1"}) as terminal:
        for _ in range(2):
            terminal.read("> ")
            terminal.type("go\n")
            terminal.read("abab")
            terminal.process.send_signal(signal.SIGINT)
            assert "Traceback" not in terminal.read("(interrupted)")


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 141)])
def test_stopping_is_quiet(endless, how, status):
    words = command("atomic", "run", endless, "-p", "q")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b"ab"
        if how == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert (process.wait(60), process.stderr.read()) == (status, b"")


@pytest.mark.parametrize("descriptor", [0, 1, 2])
def test_a_closed_stream_is_no_error(reasoner, descriptor):
    done = run("run", "-m", reasoner, "-p", "q", preexec_fn=lambda: os.close(descriptor))
    assert (done.returncode, done.stdout) == (0, "" if descriptor == 1 else "42\n")


def test_a_full_context_is_said(endless):
    done = run("run", endless, "-p", "q", "-c", 20)
    assert done.returncode == 0 and "the context is full" in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_output(endless):
    with Path("/dev/full").open("w") as full:
        words = command("atomic", "run", endless, "-p", "q")
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert done.returncode == 2 and "No space left" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "word " * 50, "-c", 64], "the context holds 64"),
        (["-p", " "], "the prompt is empty"),
        ([], "the prompt is empty"),
        (["-p", "a\udcff"], "not valid Unicode"),
        (["-f", "missing\n\x1b[2J.txt"], "missing\\n\\x1b[2J.txt does not exist"),
        (["-p", "a", "-f", "b"], "not allowed with"),
        (["-p", "a", "-t", 0], "at least 1"),
        (["-p", "a", "-t", 10**6], "at most 1024"),
        (["-p", "a", "--temp", "nan"], "temperature"),
        (["-p", "a", "--tem", 1], "unrecognized"),
    ],
)
def test_bad_input(tiny_file, flags, cause):
    assert cause in refusal("run", tiny_file(), *flags)


def test_running_imports_nothing_heavy(tiny_file):
    done = run("run", tiny_file(), "-p", "a", "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "gguf", "rich", "huggingface_hub"}

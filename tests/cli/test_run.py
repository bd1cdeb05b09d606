import json
import os
import re
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest

import atomic
from support import tiny
from support.commands import Terminal, Window, command, output, refusal, run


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
    with Window("run", reasoner, "-p", "q") as window:
        assert window.finish() == 0 and window.text.startswith("│ a\\x1bb\n\n42\n")
        assert (window.style_of("a\\").fg, window.style_of("42 " + " " * 9).fg) == ("cyan", "green")
    with Terminal("run", reasoner, "-p", "q", env={"NO_COLOR": "1"}) as terminal:
        shown = terminal.read()
    assert shown.startswith("a\\x1bb\n\n42\n") and "\x1b" not in shown


def test_json_and_the_scratchpads_flags(reasoner):
    def result(*flags):
        return json.loads(output("run", reasoner, "-p", "q", "-t", 1, "--json", *flags))

    whole = result()
    assert (whole["reasoning"], whole["answer"], whole["ending"]) == ("a\x1bb", "42", "turn")
    assert whole["reply_tokens"] == 9 and whole["first_token_seconds"] > 0
    for flags, reasoning in [(["--think-budget", 1], "a"), (["--think", "off"], "")]:
        assert result(*flags)["reasoning"] == reasoning
    hidden = run("run", reasoner, "-p", "q", "--think", "hide")
    assert hidden.stdout == "42\n" and hidden.stderr.startswith("prompt: ")


def test_a_schema_inline_or_in_a_file(tiny_file, tmp_path):
    schema, words = '{"enum": ["çay", 7]}', ["run", tiny_file(), "-p", "q", "-s", 1, "-t", 1]
    (tmp_path / "schema").write_bytes(schema.encode("utf-16"))
    answer = output(*words, "--json-schema", schema)
    assert json.loads(answer) in ("çay", 7)
    assert output(*words, "--json-schema", tmp_path / "schema") == answer


def test_piped_text_goes_before_the_prompt(tiny_file, tmp_path):
    words = ["run", tiny_file(), "-s", 1, "-n", 20, "-t", 1, "-p"]
    both, alone = output(*words, "notes\n\nSum up"), output(*words, "Sum up")
    assert output(*words, "Sum up", stdin=b"notes\n") == both != alone
    assert output(*words, "Sum up", "--no-stdin", stdin=b"notes\n") == alone
    (tmp_path / "lines").write_text("one\ntwo\n")
    with (tmp_path / "lines").open("rb", buffering=0) as lines:
        lines.read(4)  # as a `while read` loop has
        done = subprocess.run(command("atomic", *words, "Sum up"), stdin=lines, stdout=PIPE)
        assert (done.stdout.decode(), lines.read()) == (alone, b"two\n")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_a_pipe_is_left_to_a_loop_and_taken_through_a_wrapper(reasoner):
    def prompt_sizes(script):
        words = ["bash", "-c", script, "", *command("atomic", "run", reasoner, "--json", "-t", 1)]
        lines = subprocess.run(words, capture_output=True, check=True, text=True).stdout
        return [int(size) for size in re.findall(r'"prompt_tokens": (\d+)', lines)]

    first, second = prompt_sizes("""printf 'q\\nq\\n' | while read q; do "$@" -p $q; done""")
    assert prompt_sizes('echo xyz | timeout 60 "$@" -p q') == [first + len("xyz\n\n")]
    assert first == second


def test_a_silent_pipe_is_given_up_on_unless_it_is_asked_for(reasoner):
    words = command("atomic", "run", reasoner, "-p", "q", "--json")
    with (
        subprocess.Popen([*words, "--stdin"], stdin=PIPE, stdout=PIPE) as patient,
        subprocess.Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE) as hasty,
    ):
        assert hasty.wait(60) == 0 and b"--stdin waits" in hasty.stderr.read()
        without, late = json.load(hasty.stdout), json.loads(patient.communicate(b"xyz")[0])
    assert late["prompt_tokens"] == without["prompt_tokens"] + len("xyz\n\n")


def test_a_session_with_a_prompt(tiny_file, tmp_path):
    session = tmp_path / "chat"
    words = ["run", tiny_file(), "--session", session, "--temp", 0, "-n", 8, "-t", 1, "--json"]
    first = json.loads(output(*words, "-sys", "Be brief", "-p", "one", stdin=b"notes " * 50))
    second = json.loads(output(*words, "-p", "two"))
    said = [("system", "Be brief"), ("user", "notes " * 50 + "\n\none")]
    said += [("assistant", first["answer"]), ("user", "two")]
    messages = [{"role": role, "content": content} for role, content in said]
    cold = atomic.load(tiny_file(), threads=1).chat(messages, temperature=0, max_tokens=8)
    assert second["answer"] == cold.text and second["reused_tokens"] >= first["prompt_tokens"]
    session.write_bytes(damaged := session.read_bytes()[:-9])
    assert "damaged" in refusal(*words, "-p", "three") and session.read_bytes() == damaged


def test_the_chat_survives_a_message_that_is_too_long(reasoner):
    with Window("run", reasoner, "-c", 40, columns=200, env={"NO_COLOR": "1"}) as window:
        for message, expected in [("one", "\n42\n"), ("x" * 50, "/clear"), ("two", "\n42\n")]:
            assert expected in window.enter(message)
        window.type("\x04")
        assert window.finish() == 0


def test_ctrl_c_ends_a_reply_and_keeps_the_chat(endless):
    with Window("run", endless, "-t", 1) as window:
        window.wait_for("\n>")
        window.type("go\r")
        window.wait_for("abab")
        window.process.send_signal(signal.SIGINT)
        window.wait_for("(interrupted)")
        assert "main: 1 turn" in window.enter("/branch")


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
        (["-p", "a", "--raw", "-sys", "b"], "--raw has no messages"),
        (["-p", "a", "--json-schema", "{a"], "not valid JSON"),
        (["-p", "a", "--session", "missing/chat"], "cannot write"),
        (["-p", "a", "--tem", 1], "unrecognized"),
    ],
)
def test_bad_input(tiny_file, flags, cause):
    assert cause in refusal("run", tiny_file(), *flags)


def test_running_imports_nothing_heavy(tiny_file):
    done = run("run", tiny_file(), "-p", "a", "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {
        "torch",
        "transformers",
        "gguf",
        "rich",
        "prompt_toolkit",
        "huggingface_hub",
    }

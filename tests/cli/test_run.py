import json
import os
import pty
import select
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE

import pytest

import atomic
from atomic.runtime import session_file
from support import tiny
from support.chats import REWRITING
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
    off = result("--think", "off")
    assert (off["reasoning"], off["answer"]) == ("", "42")
    hidden = run("run", reasoner, "-p", "q", "--think", "hide")
    assert hidden.stdout == "42\n" and hidden.stderr.startswith("prompt: ")


def test_a_budget_closes_the_scratchpad(tmp_path):
    model = tiny.llama()
    model.keys["tokenizer.chat_template"] = REWRITING
    words = ["run", model.write(tmp_path / "m"), "-p", "q", "-s", 1, "-n", 30, "-t", 1, "--json"]
    runs = [run(*words, *flags) for flags in ([], ["--think-budget", 3], ["--think", "off"])]
    assert [done.returncode for done in runs] == [1, 0, 0]
    thought, cut, off = (json.loads(done.stdout) for done in runs)
    assert thought["reasoning"].startswith(cut["reasoning"][:1]) and not thought["answer"]
    assert cut["reasoning"] and cut["answer"] and off["answer"] and not off["reasoning"]


def test_a_reply_with_no_answer_is_said(reasoner, tmp_path):
    silent = tiny.scripted(tiny.atomic(), [*letters("\na"), 3]).write(tmp_path / "silent")
    for model, flags in [(silent, ["--think", "hide"]), (reasoner, ["--think-budget", 1])]:
        done = run("run", model, "-p", "q", *flags)
        assert (done.returncode, done.stdout) == (1, "") and "gave no answer" in done.stderr
    done = run("run", silent, "-p", "q", "--json")
    assert (done.returncode, json.loads(done.stdout)["ending"]) == (1, "no_answer")
    for said, *limit in [("cut off", "-n", 2), ("context", "-c", 32)]:
        done = run("run", "-p", "What is 347 times 26?", "--think", "off", "-t", 1, *limit)
        assert (done.returncode, done.stdout) == (1, "I cannot answer that\n")
        assert said in done.stderr


def test_an_encoding_is_named_or_asked_for(tmp_path):
    text, model = "Işık ağacın", tiny.llama().write(tmp_path / "m")
    saved, session = text.encode("cp1254"), tmp_path / "chat"
    for name, content in [("prompt", text), ("schema", f'{{"const": "{text}"}}')]:
        (tmp_path / name).write_bytes(content.encode("cp1254"))
    (tmp_path / "template").write_bytes((text + tiny.CHATML).encode("cp1254"))
    words, named = ["run", model, "-t", 1], ["--encoding", "Windows-1254"]
    flags = {"-f": "prompt", "-j": "schema", "--chat-template-file": "template"}
    every = [word for flag, name in flags.items() for word in (flag, tmp_path / name)]
    answer = output(*words, *every, *named, "--session", session, stdin=saved)
    assert json.loads(answer) == text
    loaded = atomic.load(model, threads=1)
    chat, state = session_file.restore_chat(loaded.engine, session)
    assert chat["branches"]["main"]["turns"][0] == {
        "document": text,
        "question": text,
        "answer": answer.removesuffix("\n"),
    }
    assert loaded.tokenizer.decode(state.tokens).startswith(text)
    for flag, name in flags.items():
        line = refusal(*words, flag, tmp_path / name, stdin=b"q")
        assert name in line and "--encoding" in line
    assert "--encoding" in refusal(*words, stdin=saved)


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
    (tmp_path / "notes").write_text("notes\n")
    (tmp_path / "question").write_text("Sum up\n")
    for script, expected in [
        ('cat notes | sh -c \'"$@" -p "Sum up"; true\' wrapper "$@"', both),
        ('cat notes | "$@" -f question', both),
        ('"$@" -p "Sum up" < notes', both),
        ('"$@" -f /dev/stdin < question', alone),
        ('"$@" -p "Sum up" 0> /dev/null', alone),  # as nohup leaves it
        ('cat question question | while read q; do "$@" --no-stdin -p "$q"; done', alone * 2),
    ]:
        shell = ["bash", "-c", script, "", *command("atomic", *words[:-1])]
        assert subprocess.check_output(shell, cwd=tmp_path).decode() == expected, script


def test_a_late_pipe_is_waited_for_and_the_terminal_is_told(reasoner):
    words, (ours, theirs) = ["run", reasoner, "-p", "q", "--json"], pty.openpty()
    with subprocess.Popen(
        command("atomic", *words), stdin=PIPE, stdout=PIPE, stderr=theirs
    ) as late:
        shown = b""
        while b"--no-stdin" not in shown:
            assert select.select([ours], [], [], 60)[0]
            shown += os.read(ours, 1000)
        tokens = json.loads(late.communicate(b"xyz")[0])["prompt_tokens"]
    os.close(ours)
    os.close(theirs)
    assert tokens == json.loads(output(*words))["prompt_tokens"] + len("xyz\n\n")


def test_programs_that_share_a_session_lose_no_turn(tiny_file, tmp_path):
    words = ["run", tiny_file(), "--session", tmp_path / "chat", "-n", 4, "-t", 1]
    with ExitStack() as running, Window(*words) as chat:
        chat.enter("first")
        streams = {"stdin": subprocess.DEVNULL, "stdout": PIPE, "stderr": PIPE}
        others = [
            running.enter_context(subprocess.Popen(command("atomic", *words, "-p", q), **streams))
            for q in "abc"
        ]
        for other in others:
            assert other.stderr.readline().startswith(b"waiting for another program")
        chat.enter("second")
        chat.process.kill()  # the lock must not outlive it
        assert [other.wait(120) for other in others] == [0, 0, 0]
    saved, _ = session_file.restore_chat(atomic.load(tiny_file()).engine, tmp_path / "chat")
    first, second, *rest = (turn["question"] for turn in saved["branches"]["main"]["turns"])
    assert (first, second, sorted(rest)) == ("first", "second", ["a", "b", "c"])
    assert [path.name for path in tmp_path.iterdir()] == ["chat"]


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
    words = command("atomic", "run", endless, "-p", "q", "--no-stdin")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b"ab"
        if how == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            assert len(process.stdout.read(1 << 20)) < 1 << 20  # or it goes on
        assert (process.wait(60), process.stderr.read()) == (status, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("think", ["show", "hide", "off"])
def test_a_signal_ends_an_endless_scratchpad(tmp_path, think, number):
    """One that is shown goes to a full pipe, which nobody reads."""
    model = tiny.scripted(tiny.atomic(), letters("\naba")).write(tmp_path / "m")
    words = command("atomic", "run", model, "-p", "q", "-t", 1, "--think", think, "--no-stdin")
    session, (ours, theirs) = tmp_path / "chat", os.pipe()
    os.set_blocking(theirs, False)
    with suppress(BlockingIOError):
        while think == "show":
            os.write(theirs, bytes(4096))
    os.set_blocking(theirs, True)
    with subprocess.Popen([*words, "--session", session], stderr=theirs) as process:
        try:
            while not session.exists():
                assert process.poll() is None
                time.sleep(0.02)
            time.sleep(0.3)  # into the reply; a signal that comes earlier must work too
            process.send_signal(number)
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chat", "m"]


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
        words = command("atomic", "run", endless, "-p", "q", "--no-stdin")
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert done.returncode == 2 and "No space left" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "word " * 50, "-c", 64], "the context holds 64"),
        (["-p", " "], "the prompt is empty"),
        ([], "the prompt is empty"),
        (["-p", "a\udcff"], "-p text is not valid Unicode"),
        (["-p", "a", "-sys", "\udcff"], "-sys text is not valid Unicode"),
        (["-f", "missing\n\x1b[2J.txt"], "missing\\n\\x1b[2J.txt does not exist"),
        (["-p", "a", "-f", "b"], "not allowed with"),
        (["-p", "a", "--prompt", "b"], "--prompt is given twice"),
        (["-p", "two", "words"], "'words' is a second prompt"),
        (["-p", "a", "-m", "b"], "two models are named"),
        (["-p", "a", "-t", 0], "at least 1"),
        (["-p", "a", "-t", 10**6], "at most 1024"),
        (["-p", "a", "--temp", "nan"], "--temperature: must be a number"),
        (["-p", "a", "--encoding", "base64"], "not an encoding"),
        (["-p", "a", "--raw", "-sys", "b"], "--raw has no messages"),
        (["-p", "a", "--json-schema", "{a"], "not valid JSON"),
        (["-p", "a", "--session", "missing/chat"], "cannot write"),
        (["-p", "a", "--tem", 1], "unrecognized"),
    ],
)
def test_bad_input(tiny_file, flags, cause):
    assert cause in refusal("run", tiny_file(), *flags)


def test_the_command_lines_of_ollama_and_llama_cpp(tiny_file, tmp_path):
    flags = "-t", 1, "-n", 8, "-s", 1
    done = run("run", tiny_file(), *flags, "Why", "is it", "-ngl", 99)
    assert done.stdout == run("run", tiny_file(), *flags, "-p", "Why is it").stdout != ""
    assert done.stderr.count("note: -ngl has no effect") == 1
    (grammar := tmp_path / "g.gbnf").write_text('root ::= "*a*"')
    assert run("run", tiny_file(), "a", *flags, "--grammar-file", grammar).stdout.strip() == "*a*"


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
        "filelock",
        "llguidance",
        "atomic.cli.serve",
    }

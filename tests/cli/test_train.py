import json
import re
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file

from atomic.train.settings import PRESETS
from support import training
from support.commands import BIN, TIMEOUT, Terminal, command, output, refusal, run


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "text.txt").write_text(training.TEXT)
    return ["train", "--data", tmp_path / "text.txt", "-c", 64, "--batch-tokens", 2048]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, flags):
    flags += ["--steps", 24, "--save-every", "0.001s"]
    output(*flags, "-o", tmp_path / "whole")
    state = tmp_path / "cut/training.state"
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        with subprocess.Popen(
            command("atomic", *flags, "-o", state.parent), stderr=subprocess.PIPE
        ) as process:
            written = set()
            while len(written) < 4 and process.poll() is None:
                written.add(state.exists() and state.stat().st_mtime_ns)
                time.sleep(0.005)
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == status
    assert "resuming at step" in run(*flags, "-o", state.parent).stderr
    assert (tmp_path / "cut/model.safetensors").read_bytes() == (
        tmp_path / "whole/model.safetensors"
    ).read_bytes()
    assert not list(state.parent.glob(".*"))


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path, flags):
    flags += ["--steps", 5, "--precision", "f32"]
    output(*flags, "-o", tmp_path / "one")
    launcher = [
        BIN / "torchrun",
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    words = [*launcher, "-m", "atomic.cli", *flags, "-o", tmp_path / "two"]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("wrote ") == 1
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert all(one[name].equal(two[name]) for name in one)  # a sum of two shards has one order


@pytest.mark.slow
def test_a_terminal_shows_loss_and_speed_on_the_built_in_tasks(tmp_path):
    with Terminal("train", "-o", tmp_path, "--steps", 3, "--batch-tokens", 1) as terminal:
        shown = terminal.read()
    assert all(part in shown for part in ("loss", "tok/s", "held-out loss", "wrote"))
    assert output("run", tmp_path / "model.gguf", "--raw", "-p", "Question: A", "-n", 3)


def test_the_bundled_model_is_a_start_and_both_losses_are_shown(tmp_path):
    rows = [{"question": f"Who has desk {n}?", "answer": "Ada"} for n in range(20)]
    (tmp_path / "new.json").write_text("\n".join(map(json.dumps, rows)))
    words = ["--from", "bundled", "--data", "new.json", "--steps", 2, "--batch-tokens", 1]
    done = run("train", *words, "-o", "bundled", "-t", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"2 of 20 examples \(new.json, line \d+, line \d+\)", done.stderr)
    assert re.search(r"step 2 \| loss [\d.]+ \| held-out [\d.]+ \|", done.stderr)
    assert re.search(r"; training loss [\d.]+; held-out loss [\d.]+\n", done.stderr)


@pytest.mark.parametrize("preset", ["micro", pytest.param("reasoning", marks=pytest.mark.slow)])
def test_presets_have_the_published_shapes(tmp_path, flags, preset):
    output(*flags, "-o", tmp_path / "out", "--preset", preset, "--steps", 1, "--batch-tokens", 1)
    config = json.loads((tmp_path / "out/config.json").read_text())
    shape = [config[key] for key in ("d_model", "n_layers", "n_heads", "d_head", "d_ffn")]
    assert shape == {"micro": [256, 6, 8, 32, 688], "reasoning": [384, 8, 8, 48, 1024]}[preset]
    assert config["vocab_size"] <= PRESETS[preset].vocab_size


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--time", "soon"], "not a time"),
        (["--lr", "nan"], "not a positive number"),
        (["--teacher-weight", "0.5"], "add --teacher"),
        (["--encoding", "cp1252"], "add --data"),
        (["--data", "missing.txt"], "does not exist"),
        (["--task", "mqar", "--data", "a"], "not allowed with"),
        (["--from", "bundled", "--preset", "micro"], "leave out --preset"),
        (["--from", "bundled", "--draft-for", "a"], "--from does not apply"),
        (["--from", "bundled", "--replay", "0.5"], "with --from and --data"),
        (["--from", "a", "--data", "a", "--task", "published", "--replay", "0"], "out --task"),
        (["--from", "a", "--data", "a", "--replay", "1"], "from 0 to 0.95"),
        (["--hold-out", "0.1"], "add --data"),
    ],
)
def test_bad_flags(tmp_path, words, cause):
    assert cause in refusal("train", "-o", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [["train", "-o", "out"], ["eval", "mqar"]])
def test_without_torch_the_extra_is_named(tmp_path, words):
    program = "import sys; sys.modules['torch'] = None; import atomic.cli; atomic.cli._main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=tmp_path
    )
    (line,) = done.stderr.splitlines()
    assert "atomic-slm[train]" in line


@pytest.mark.slow
def test_the_recall_command_runs_beside_a_transformer_and_on_a_file(tmp_path):
    compared = json.loads(output("eval", "mqar", "--steps", 2, "--sequences", 1, "--json"))
    assert [each["model"] for each in compared] == ["ATOMIC", "transformer"]
    assert compared[1]["recall"]["near"] < 0.2
    output("train", "--recipe", "mqar", "--steps", 2, "-o", tmp_path)
    (alone,) = json.loads(
        output("eval", "mqar", tmp_path / "model.gguf", "--sequences", 1, "--json")
    )
    assert alone["recall"].keys() == compared[0]["recall"].keys() == {"near", "far"}

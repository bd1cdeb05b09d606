"""The subcommands other than `run`."""

import json
import math
import re
import resource

import pytest
import torch

import atomic
from support import checkpoints, tiny
from support.commands import Terminal, output, refusal, run


@pytest.mark.parametrize(
    "words", [["run", "-p", "a"], ["bench"], ["info"], ["eval", "perplexity", "-f", __file__]]
)
def test_a_bad_model_gets_one_line(words, tmp_path):
    (tmp_path / "page.gguf").write_text("<!doctype html>")
    assert "is an HTML page" in refusal(*words, tmp_path / "page.gguf")


def test_no_command():
    assert "atomic --help" in refusal()
    assert output("--version") == f"atomic {atomic.__version__}\n"


def test_flags_may_stand_between_the_model_and_the_input(tiny_file, tmp_path):
    for model in ([tiny_file()], ["-m", tiny_file()], []):
        line = refusal("batch", *model, "-t", 1, tmp_path / "absent.jsonl", "-o", tmp_path / "out")
        assert "absent.jsonl does not exist" in line


@pytest.mark.parametrize(
    "words",
    [
        ["eval", "perplexity", "-c", 8, "--chunks", 2, "--json", "-f"],
        ["eval", "reasoning", "--mistakes", "-f"],
        ["quantize", "-o", "out.gguf", "--type", "q4_0", "--chunks", 8, "--json", "--calibrate"],
    ],
    ids=lambda words: words[1],
)
def test_a_named_encoding_gives_what_utf8_does(words, tmp_path):
    model = tiny.scripted(tiny.llama(), [10, 257]) if "reasoning" in words else tiny.llama()
    text = " ".join(f"Işık ağacın {number}" for number in range(5 if "eval" in words else 200))
    text = json.dumps({"question": text, "answer": "ı"}, ensure_ascii=False)
    for encoding in ("utf-8", "cp1254"):
        (tmp_path / encoding).write_text(text, encoding)
    more = [model.write(tmp_path / "m.gguf", "f16"), "-t", 1]
    expected = output(*words, "utf-8", *more, cwd=tmp_path)
    assert output(*words, "cp1254", *more, "--encoding", "cp1254", cwd=tmp_path) == expected
    assert "--encoding" in refusal(*words, "cp1254", *more, cwd=tmp_path)


def test_info(tiny_file):
    def facts(*words):
        lines = output("info", *words, env={"ATOMIC_ISA": "Scalar"}).splitlines()
        return dict(re.split("  +", line, maxsplit=1) for line in lines if line)

    assert facts()["kernels"].startswith("scalar (available: ") and int(facts()["threads"]) >= 1
    llama, recurrent = facts(tiny_file("llama")), facts(tiny_file("atomic"))
    assert (llama["layers"], llama["kv heads"], llama["context"]) == ("2", "2", "2,048")
    assert llama["tensor types"].startswith("Q8_0 ")
    assert llama["memory per token"] == "0.4 kB"  # 2 layers, 2 heads, 16 + 32 halves
    assert (recurrent["memory per token"], recurrent["context"]) == ("none", "no limit")


def test_convert_shows_progress_and_verifies(tmp_path):
    checkpoints.atomic_folder(tmp_path)
    with Terminal("convert", tmp_path, "-o", tmp_path / "m.gguf", "--type", "F32", "--verify") as t:
        shown = t.read()
    assert "blk.1.ffn_up.weight" in shown and "100%" in shown and "wrote and loaded" in shown
    assert abs(float(re.search(r"KL divergence (\S+), top-1 agreement 100.0%", shown)[1])) < 1e-8


@pytest.mark.parametrize("limit", [1000, 50_000])
def test_convert_on_a_full_disk_leaves_nothing(tmp_path, limit):
    checkpoints.atomic_folder(tmp_path / "model")
    line = refusal(
        *(tmp_path / "model", "-o", tmp_path / "m.gguf"),
        program="atomic-convert",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "cannot write" in line and "free some disk space" in line
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_convert_needs_torch_only_for_pickles_and_to_verify(tmp_path):
    model = checkpoints.atomic_folder(tmp_path)
    torch.save(model.state_dict(), tmp_path / "best_model.pt")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    words, env = ["convert", "-o", tmp_path / "m.gguf"], {"PYTHONPATH": str(tmp_path)}
    assert run(*words, tmp_path, env=env).returncode == 0
    assert "pip install torch" in refusal(*words, tmp_path / "best_model.pt", env=env)
    assert "pip install torch" in refusal(*words, tmp_path, "--verify", env=env)


def test_perplexity_and_divergence_against_pytorch(tiny_file, tmp_path):
    text = "Ölçü 12, " * 60
    (tmp_path / "text").write_text(text, "utf-8-sig")
    files = [tiny_file("llama", kind) for kind in ("q4_0", "f16")]
    words = ["eval", "perplexity", files[0], "-f", tmp_path / "text", "-c", 200, "--base", files[1]]
    result = json.loads(output(*words, "--chunks", 2, "--json"))
    assert json.loads(output(*words, "--chunks", 10**30, "--json"))["chunks"] > 2

    chunks = torch.tensor(list(text.encode()[:400])).reshape(2, 200)
    ours, base = (
        torch.cat([torch.tensor(m.session().feed(c.tolist(), True))[100:-1] for c in chunks])
        for m in map(atomic.load, files)
    )
    losses = [torch.nn.functional.cross_entropy(x, chunks[:, 101:].flatten()) for x in (ours, base)]
    assert result == pytest.approx(
        {
            "perplexity": math.exp(losses[0]),
            "base_perplexity": math.exp(losses[1]),
            "kl_divergence": checkpoints.kl(base, ours),
            "top1_agreement": (ours.argmax(1) == base.argmax(1)).double().mean().item(),
            "tokens": 198,
            "chunks": 2,
            "context": 200,
        },
        rel=1e-5,
    )
    assert "KL divergence" in output(*words)


def test_perplexity_refusals(tiny_file, tmp_path):
    (tmp_path / "text").write_text("short")
    words = ["eval", "perplexity", tiny_file(), "-f", tmp_path / "text"]
    assert "fewer than one chunk of 512" in refusal(*words)
    other = tiny.atomic().write(tmp_path / "other.gguf")
    assert "another vocabulary" in refusal(*words, "-c", 4, "--base", other)

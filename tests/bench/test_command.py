"""`atomic bench`, on its own and beside peers."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest

from atomic.bench.peers import short_names
from support.commands import output, refusal, run

# It logs each call, and takes its speeds for a setting from a list, one for each call.
PEER = """
import json, pathlib, sys
words, log = sys.argv[1:], pathlib.Path(sys.argv[0] + ".log")
if words == ["--help"]:
    sys.exit("\\n".join("  " + flag + ", --long <n>" for flag in FLAGS))
value = lambda flag: words[words.index(flag) + 1]
setting = "".join(value(flag) for flag in ("-rtr", "-fa") if flag in words)
with log.open("a") as file:
    print(setting, *words, file=file)
calls = sum(line.split()[0] == setting for line in log.read_text().splitlines())
speed = SPEEDS[setting][calls - 1] or sys.exit("first line\\nout of luck")
counts = [int(n) for flag in ("-p", "-n") for n in value(flag).split(",") if n != "0"]
counts += [int(words[i + 1].split(",")[1]) for i, word in enumerate(words) if word == "-gp"]
print("a log line", json.dumps([{"avg_ts": speed * count} for count in counts]))
"""


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{sys.executable} -S\n{text}")
    path.chmod(0o755)
    return path


def fake_peer(path, flags, speeds):
    return program(path, f"FLAGS, SPEEDS = {['-m', *flags]}, {speeds}\n{PEER}")


def calls_of(peer):
    return peer.with_name(f"{peer.name}.log").read_text().splitlines()


def bench(model, *words, **options):
    return json.loads(output("bench", model, "-t", 1, *words, "--json", **options))


def test_json(tiny_file):
    words = ["bench", tiny_file(), "-p", 20, "-n", 4, "-d", "70,0", "-t", 3, "-r", 2, "--json"]
    results = json.loads(output(*words, program="atomic-run"))
    assert [(r["test"], r["tokens"], r["depth"], r["threads"]) for r in results] == [
        ("pp", 20, 70, 3),
        ("tg", 4, 70, 3),
        ("pp", 20, 0, 3),
        ("tg", 4, 0, 3),
    ]
    for result in results:
        assert 0 < result["tok_s_min"] <= result["tok_s"] <= result["tok_s_max"]
        assert result["roofline_share"] == result["tok_s"] / result["roofline_tok_s"]
        assert result["isa"] and result["cpu"] and result["startup_seconds"] > 0
        assert result["peers"] == [] and "profile" not in result
    assert results[0]["first_token_seconds"] == 20 / results[0]["tok_s"]
    assert results[1]["state_bytes"] == 2 * results[3]["state_bytes"] > 0
    assert results[1]["peak_rss_bytes"] >= results[3]["peak_rss_bytes"] > 0


def test_several_sequences_and_the_profile(tiny_file):
    words = ["-p", 4, "-n", 3, "-d", 70, "-np", "1,5", "-r", 1, "--profile"]
    prompt, one, five = bench(tiny_file(), *words)
    assert [result["sequences"] for result in (prompt, one, five)] == [1, 1, 5]
    assert five["state_bytes"] == 5 * one["state_bytes"]
    for step in ("attention", "matmul logits", "matmul ffn_gate+ffn_up", "outside C"):
        assert five["profile"][step] > 0
    assert five["serial_share"] > 0 and 0 < five["waiting_share"] < 1 - five["serial_share"]
    assert list(five["simulated_seconds"]) == ["2", "4", "8", "16"]
    shown = output("bench", tiny_file(), "-t", 1, *words)
    assert re.search(r"tg3 ×5 +atomic +70 .*% .* kB .* MB\n", shown)
    assert re.search(r"matmul attn_q\+attn_k\+attn_v +[\d.,]+ +[\d.]+%\n", shown)
    assert re.search(r"of all that, serial .*%\n(.*\n)+simulated on 16 cores .*%\n", shown)


def test_refusals(tiny_file):
    assert "nothing to measure" in refusal("bench", tiny_file(), "-p", 0, "-n", 0)
    assert "at least 1" in refusal("bench", tiny_file(), "-np", "1,0")
    assert "too many sequences" in refusal("bench", tiny_file(), "-np", 10**9)


def test_a_peer_without_help_and_peers_that_fail(tiny_file, tmp_path):
    peer = program(tmp_path / "peer", "import sys; print('[{\"avg_ts\": 1%s}]' % sys.argv[-1])")
    silent = program(tmp_path / "silent", "print('[{\"avg_ts\": NaN}]')")
    words = ["-p", 0, "-n", 4, "-r", 1, "--against", peer, "--against", silent]
    words += ["--against", tmp_path / "missing"]
    (result,) = bench(tiny_file(), *words)
    found, speechless, missing = result["peers"]
    assert (found["setting"], found["tok_s"], found["ratio"]) == ("-fa 1", 11, result["tok_s"] / 11)
    assert found["peak_rss_bytes"] < result["peak_rss_bytes"] / 2  # its own, not ours
    assert "did not print a speed" in speechless["error"]
    assert "cannot be started" in missing["error"] and "tok_s" not in missing
    assert re.search(r"missing +0 +failed\n", output("bench", tiny_file(), "-t", 1, *words))


def test_only_the_best_two_settings_are_repeated(tiny_file, tmp_path):
    speeds = {"00": [None], "01": [9, 1, 2], "10": [3], "11": [5, 6, 7]}
    peer = fake_peer(tmp_path / "peer", ["-fa", "-rtr"], speeds)
    results = bench(tiny_file(), "-p", 10, "-n", 2, "-r", 3, "--against", peer)
    assert [call[:2] for call in calls_of(peer)] == [*speeds, "01", "11", "01", "11"]
    for result in results:
        (found,) = result["peers"]
        assert (found["setting"], found["tok_s"]) == ("-rtr 1 -fa 1", 6 * result["tokens"])


def test_a_peer_that_fails_later_has_no_number(tiny_file, tmp_path):
    peer = fake_peer(tmp_path / "peer", ["-fa"], {"0": [1, None], "1": [2, None]})
    (result,) = bench(tiny_file(), "-p", 0, "-n", 2, "-r", 2, "--against", peer)
    assert result["peers"] == [{"name": str(peer), "error": "failed with status 1: out of luck"}]


def test_depth_with_each_kind_of_peer(tiny_file, tmp_path):
    new, ik, old = (
        fake_peer(tmp_path / folder / "llama-bench", ["-fa", *flags], {"0": [1] * 2, "1": [2] * 2})
        for folder, flags in (("new", ["-d"]), ("ik", ["-gp"]), ("old", []))
    )
    words = ["-p", 3, "-n", 2, "-d", 9, "-np", "1,2", "-r", 1]
    words += [word for peer in (new, ik, old) for word in ("--against", peer)]
    speeds = [[peer.get("tok_s") for peer in r["peers"]] for r in bench(tiny_file(), *words)]
    assert speeds == [[6, None, None], [4, 4, None], [None, None, None]]
    assert "-p 3 -n 2 -d 9" in calls_of(new)[0] and "-p 0 -n 0 -gp 9,2" in calls_of(ik)[0]
    shown = output("bench", tiny_file(), "-t", 1, *words)
    assert re.search(r"pp3 +ik/llama-bench +9 +unsupported\n", shown)


def test_a_peer_faster_than_the_probes_raises_the_roofline(tiny_file, tmp_path):
    peer = fake_peer(tmp_path / "peer", ["-fa"], {"0": [1], "1": [1e12]})
    for result in bench(tiny_file(), "-p", 4, "-n", 4, "-r", 1, "--against", peer):
        assert result["peers"][0]["roofline_share"] == pytest.approx(1)


def test_short_names():
    names = ["/a/x/bin/b", "/a/y/bin/b", "pytorch", "./pytorch", "/c/d", "e/atomic"]
    shown = ["x/bin/b", "y/bin/b", "pytorch", "./pytorch", "d", "e/atomic"]
    assert list(short_names(names).values()) == shown


def test_llama_cpp_python_is_driven_as_llama_bench_is(tiny_file, tmp_path):
    (tmp_path / "llama_cpp.py").write_text(
        "class Llama:\n"
        "    def __init__(self, path, n_ctx, **_): self.size = n_ctx\n"
        "    def n_vocab(self): return 9\n"
        "    def reset(self): self.held = 0\n"
        "    def eval(self, ids): self.held += len(ids); assert self.held <= self.size == 8\n"
    )
    words = ["-p", 3, "-n", 2, "-d", 5, "-r", 1, "--against", "llama-cpp-python"]
    results = bench(tiny_file(), *words, env={"PYTHONPATH": str(tmp_path)})
    assert [result["peers"][0].get("error") for result in results] == [None, None]


@pytest.mark.peer
def test_the_real_llama_bench(tiny_file, llama_cpp):
    words = ["-p", 8, "-n", 4, "-d", "0,16", "-r", 1, "--against", llama_cpp("llama-bench")]
    assert all(result["peers"][0]["tok_s"] > 0 for result in bench(tiny_file("qwen3"), *words))


def test_plot(tiny_file, tmp_path):
    peer = fake_peer(tmp_path / "$a^<b>\x1b$", ["-fa", "-d"], {"0": [1, 1], "1": [2, 2]})
    words = ["-p", 4, "-n", 2, "-d", "0,9", "-r", 1, "--against", peer, "--against", "missing"]
    bench(tiny_file(), *words, "--plot", tmp_path / "plot.SVG")
    texts = set(ElementTree.parse(tmp_path / "plot.SVG").getroot().itertext())
    assert {"pp4", "tg2", "peak memory", "atomic", "$a^<b>\\x1b$"} <= texts
    assert "missing" not in texts


def test_a_plot_that_cannot_be_made_is_refused_before_measuring(tmp_path):
    words = ["bench", tmp_path / "no-model.gguf", "--plot"]
    assert "end its name in .svg or .png" in refusal(*words, tmp_path / "plot.gguf")
    assert "cannot write" in refusal(*words, tmp_path / "nowhere/plot.png")
    assert run(*words, tmp_path / "plot.png").returncode == 2 and not list(tmp_path.iterdir())
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    env = {"PYTHONPATH": str(tmp_path)}
    assert "atomic-slm[plot]" in refusal(*words, tmp_path / "plot.png", env=env)

"""MODEL as a name on the hub."""

import re
import signal
import subprocess
import sys
import termios
import threading
import time

import pytest
from huggingface_hub import constants, hf_hub_download

import atomic
from atomic.errors import Notice, StorageError
from atomic.store.names import locate
from support.commands import Terminal, refusal
from support.stores import content, error, sha256


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("", "m-Q4_K_M.gguf", ["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf"]),
        (":latest", "m.q4_k_m.gguf", ["m.q4_0.gguf", "config.json"]),
        ("", "m-Q8_0.gguf", ["m-F16.gguf", "m-Q2_K.gguf", "mmproj-Q4_K_M.gguf", "m-Q4_0_4_4.gguf"]),
        ("", "flora-f16.gguf", ["m-LoRA-Q4_K_M.gguf"]),
        ("", "long-model-name.gguf", ["imatrix.gguf"]),
        (":q8_0", "m-Q8_0.gguf", ["m-Q4_K_M.gguf"]),
        (":F16", "model-name-fp16.gguf", ["m-BF16.gguf", "mmproj-F16.gguf"]),
        (":Q6_K", "model-Q6_K.gguf", ["m-Q6_K_L.gguf"]),
        (":ud-q4_k_m", "m-UD-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        (":v2/m.gguf", "v2/m.gguf", ["m.gguf"]),
    ],
)
def test_the_file_is_chosen_and_then_cached(hub, tag, chosen, others):
    hub.offer(*others, chosen)
    assert content(f"Org/Repo{tag}") == chosen
    hub.requests.clear()
    assert content(f"org/repo{tag}") == content(f"hf.co/Org/Repo{tag}") == chosen
    assert not hub.requests


def test_a_split_file(hub):
    parts = [f"Q4_K_M/m-Q4_K_M-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    hub.offer(*reversed(parts), "m-Q8_0-00002-of-00002.gguf")
    for _ in range(2):  # the second time, a part is missing from the cache
        first = locate("Org/Repo").path
        paths = sorted(first.parent.iterdir())
        assert first == paths[0] and [f"Q4_K_M/{path.name}" for path in paths] == parts
        assert [path.read_text() for path in paths] == parts
        paths[2].unlink()
    assert "lacks the part m-Q8_0-00001-of-00002.gguf" in error("Org/Repo:Q8_0")


@pytest.mark.parametrize("down", [500, "silent"])
def test_another_cached_type_serves_only_without_the_hub(hub, down):
    hub.offer("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    locate("Org/Repo:Q8_0")
    hub.down = down
    with pytest.warns(Notice, match="using Org/Repo:Q8_0 from the cache"):
        assert content("Org/Repo") == "m-Q8_0.gguf"
    assert "network, or use Org/Repo:Q8_0 from the cache" in error("Org/Repo:Q4_K_M")
    hub.down = None
    assert content("Org/Repo") == "m-Q4_K_M.gguf"


def test_a_broken_download_is_not_taken_for_the_model(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's tries
    data = bytes(range(256)) * 20
    hub.repositories["Org/Repo"], hub.cut = {"m.gguf": data}, 3000
    assert "downloading it failed" in error("Org/Repo")
    hub.cut = hub.down = None
    assert locate("Org/Repo").path.read_bytes() == data


def test_another_programs_download_is_used(hub):
    hub.offer("m-Q4_K_M.gguf")
    path = hf_hub_download("Org/Repo", "m-Q4_K_M.gguf")
    hub.requests.clear()
    assert locate("org/repo").path.samefile(path) and not hub.requests


@pytest.mark.parametrize("damaged", [False, True])
def test_a_download_resumes(hub, tmp_path, damaged):
    data = bytes(range(256)) * 20
    hub.repositories["Org/Repo"], hub.cut = {"m.gguf": data}, 3000
    assert "downloading it failed" in error("Org/Repo")
    if damaged:
        next(tmp_path.rglob("*.incomplete")).write_bytes(bytes(3000))
    hub.cut = hub.down = None
    hub.requests.clear()
    assert locate("Org/Repo").path.read_bytes() == data
    ranges = [span for verb, path, span in hub.requests if verb == "GET" and "resolve" in path]
    assert ranges == ["bytes=3000-"] + [None] * damaged
    assert not list(tmp_path.rglob("*.incomplete"))


def test_wrong_bytes_over_a_connection_that_breaks_are_not_fetched_for_ever(hub, tmp_path):
    hub.repositories["Org/Repo"] = {"m.gguf": bytes(range(256)) * 20}
    hub.cut, hub.garbles = 3000, True
    assert "does not match its checksum" in error("Org/Repo")
    assert [span for verb, _, span in hub.requests if span] == ["bytes=3000-"]
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_a_cache_that_cannot_be_locked_is_not_blamed_on_the_network(hub, tmp_path):
    hub.offer("m.gguf")
    (tmp_path / f"hub/models--Org--Repo/blobs/.{sha256(b'm.gguf')}.lock").mkdir(parents=True)
    with pytest.raises(StorageError, match=r"^cannot write"):
        locate("Org/Repo")


def test_the_default_conversion_is_kept_beside_one_of_fewer_bits(hub, tmp_path):
    (folder := tmp_path / "cache/atomic/Org/Repo").mkdir(parents=True)
    for kind in ("Q4_0", "Q8_0"):
        (folder / f"{kind}.gguf").write_text(kind)
    assert (content("Org/Repo"), content("Org/Repo:q4_0")) == ("Q8_0", "Q4_0")
    assert not hub.requests


def test_a_gated_repository(hub, monkeypatch):
    hub.offer("m.gguf")
    hub.token = "hf_test"
    assert re.search("is gated.*HF_TOKEN", error("Org/Repo"))
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert content("Org/Repo") == "m.gguf"


def test_what_would_work(hub, tmp_path, monkeypatch):
    hub.offer("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf")
    hub.offer("m-lora-F16.gguf", name="Org/Adapter")
    hub.offer("config.json", name="Org/Checkpoint")
    assert error("Org/Repo:F16").endswith("use one of the tags Q4_K_M, Q8_0")
    assert "only projectors or adapters" in error("Org/Adapter")
    assert "Q8_0, Q4_0" in error("Org/Checkpoint:Q4_K_X")
    assert "neither a path nor a model" in error("Org/Other")
    assert "neither a path nor a model" in error("Org/a--b")
    assert "`atomic list`" in error("smol")
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file"))
    assert "set HF_HUB_CACHE" in error("Org/Repo")


def test_paths_never_reach_the_hub(hub, store, tmp_path):
    store.add("smol:latest", store.manifest(model=b"Ollama's"))
    (tmp_path / "Org").mkdir()
    for name in ("smol", "Org/Repo:Q8_0"):
        (tmp_path / name).write_text("mine")
        assert content(name) == "mine"
    for name in ("foo.gguf", "a/b.GGUF", "Org/typo", "./a/b", "/a/b", "a/b/c", "~/typo"):
        assert not locate(name).path.exists()
    line = refusal("run", "models/foo.gguf", "-p", "a")
    assert line.startswith("error: models/foo.gguf does not exist") and not hub.requests


def test_a_checkpoint_is_converted_once(hub, tmp_path):
    from support import checkpoints

    checkpoints.atomic_folder(tmp_path / "made")
    hub.repositories["Org/Repo"] = {p.name: p.read_bytes() for p in (tmp_path / "made").iterdir()}
    path = locate("Org/Repo").path
    assert path == tmp_path / "cache/atomic/Org/Repo/Q8_0.gguf" and atomic.load(path)
    hub.requests.clear()
    assert locate("org/repo").path == locate("Org/Repo:q8_0").path == path and not hub.requests
    hub.down = 500
    assert locate("Org/Repo:f16").path == path.with_name("F16.gguf")


@pytest.mark.slow
def test_a_conversion_shows_its_progress_on_a_terminal(hub, tmp_path):
    from support import checkpoints

    checkpoints.atomic_folder(tmp_path / "made")
    hub.repositories["Org/Repo"] = {p.name: p.read_bytes() for p in (tmp_path / "made").iterdir()}
    with Terminal("info", "Org/Repo") as terminal:
        termios.tcsetwinsize(terminal.fd, (24, 200))
        shown = terminal.read()
    assert "converting Org/Repo to Q8_0" in shown and "━" in shown and "architecture" in shown


def test_the_converters_error_is_passed_on(hub, tmp_path, capfd):
    hub.repositories["Org/Repo"] = {"config.json": b"{"}
    with pytest.raises(atomic.ModelError, match=r"config\.json is not valid JSON"):
        locate("Org/Repo")
    assert capfd.readouterr() == ("", "") and not list(tmp_path.glob("cache/atomic/Org/Repo/*"))


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_the_converter_ends_with_its_parent_and_leaves_nothing(hub, tmp_path, number):
    hub.offer("config.json")
    hub.stall = threading.Barrier(2, timeout=60)
    program = """if True:
        import logging, signal
        from atomic.store.names import locate
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.getLogger("atomic").setLevel("INFO")  # so that the converter holds stderr too
        locate("Org/Repo")
    """
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        hub.stall.wait()
        assert list(tmp_path.rglob("*.part"))
        parent.send_signal(number)
        parent.communicate(timeout=60)
    assert not [*tmp_path.glob("cache/atomic/Org/Repo/*"), *tmp_path.rglob("*.incomplete")]

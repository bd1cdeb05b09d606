"""`atomic list`, `pull` and `rm`, and names in the other commands."""

import json
import re
import termios
from argparse import Namespace

import pytest
from huggingface_hub import constants

import atomic
from atomic import model as model_module
from atomic.cli import pull, remove
from atomic.cli.listing import main
from atomic.store import drafters
from atomic.store.catalog import local_models
from atomic.store.names import locate
from support import adapters
from support.commands import Terminal, output, refusal
from support.stores import content, error


def test_list(hub, store, tmp_path, monkeypatch, capsys):
    def listing(as_json):
        capsys.readouterr()
        main(Namespace(json=as_json))
        return capsys.readouterr().out

    monkeypatch.setattr(model_module, "BUNDLED", tmp_path / "bundled.gguf")
    assert (listing(True), listing(False)) == ("[]\n", "")
    model_module.BUNDLED.write_text("1")
    split = [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.offer("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", *split)
    for tag in ("UD-Q4_K_M", "Q8_0"):
        locate(f"Org/Repo:{tag}")
    (tmp_path / "cache/atomic/Org/Small").mkdir()
    (tmp_path / "cache/atomic/Org/Small/F16.gguf").write_text("12")
    store.add("smol:1b", store.manifest(model=b"123"))
    store.add("cloud:latest", {})
    hub.requests.clear()
    models = json.loads(listing(True))
    assert [(model["name"], model["source"], model["bytes"]) for model in models] == [
        (None, "bundled", 1),
        ("Org/Repo:Q8_0", "hub", len("".join(split))),
        ("Org/Repo:m-UD-Q4_K_M", "hub", len("m-UD-Q4_K_M.gguf")),
        ("Org/Small:F16", "converted", 2),
        ("smol:1b", "ollama", 3),
    ]
    assert all(str(locate(model["name"]).path) == model["path"] for model in models[1:])
    assert (
        re.search(r"\nsmol:1b +ollama +[\d-]{10} +0.0 kB +0.0 kB\n", listing(False))
        and not hub.requests
    )


def test_the_commands(hub, tiny_file):
    hub.repositories["Org/Repo"] = {"m-Q8_0.gguf": tiny_file().read_bytes()}
    assert "unset HF_HUB_OFFLINE" in refusal("info", "Org/Repo", env={"HF_HUB_OFFLINE": "1"})
    assert not hub.requests
    with Terminal("info", "Org/Repo") as terminal:
        termios.tcsetwinsize(terminal.fd, (24, 80))
        shown = terminal.read()
    assert "100%" in shown and "architecture" in shown
    assert json.loads(output("bench", "Org/Repo", "-p", 2, "-n", 0, "-r", 1, "--json"))
    assert "Org/Repo:Q8_0" in output("list")


@pytest.mark.published
def test_a_published_checkpoint(tmp_path):
    words = ("HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "What is the capital of France?")
    home = constants.HF_HOME  # or it would follow the cache folder
    env = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": home}
    assert "Paris" in output("run", *words, "--temp", 0, "-n", 16, env=env)
    next(tmp_path.rglob("Q8_0.gguf")).unlink()


@pytest.fixture
def do(capsys):
    """Runs `pull` or `rm` in this process, and gives what it says."""

    def run(command, *models):
        capsys.readouterr()
        command.main(Namespace(models=models))
        return capsys.readouterr().err

    return run


def bytes_under(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if not path.is_symlink())
    return sum(path.stat().st_size for path in files if path.is_file())


def test_pull_fetches_and_updates_and_drops_the_old_version(hub, do, tmp_path):
    hub.offer("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    assert "Org/Repo:Q4_K_M is ready" in do(pull, "org/repo", "hf.co/Org/Repo:q8_0")
    hub.commit = "c1" * 20
    assert "Org/Repo:Q4_K_M is up to date" in do(pull, "Org/Repo")
    hub.commit, hub.repositories["Org/Repo"]["m-Q4_K_M.gguf"] = "c2" * 20, b"newer"
    hub.cut = 2
    with pytest.raises(atomic.ModelError, match="downloading it failed"):
        do(pull, "Org/Repo")
    with pytest.raises(atomic.ModelError, match="downloading it failed"):
        do(pull, "Org/Repo")  # with the hub down, where `run` would use the cache
    assert content("Org/Repo") == "m-Q4_K_M.gguf"
    hub.cut = hub.down = None
    assert "is ready" in do(pull, "Org/Repo")
    hub.down = 500
    assert (content("Org/Repo"), content("Org/Repo:Q8_0")) == ("newer", "m-Q8_0.gguf")
    assert bytes_under(tmp_path / "hub/models--Org--Repo/blobs") == len("newerm-Q8_0.gguf")


@pytest.mark.slow
def test_a_checkpoint_is_counted_converted_anew_and_removed(hub, do, tmp_path, capsys):
    from support import checkpoints

    def publish(seed):
        checkpoints.atomic_folder(made := tmp_path / "made", seed=seed)
        hub.repositories["Org/Repo"] = {path.name: path.read_bytes() for path in made.iterdir()}
        hub.commit = f"c{seed}" * 20

    publish(0)
    first = locate("Org/Repo").path.read_bytes()
    assert "Org/Repo:Q8_0 is up to date" in do(pull, "Org/Repo")
    publish(1)
    assert "is ready" in do(pull, "Org/Repo") and locate("Org/Repo").path.read_bytes() != first
    main(Namespace(json=True))
    listed = json.loads(capsys.readouterr().out)[-1]
    folders = tmp_path / "hub/models--Org--Repo", tmp_path / "cache"
    expected = len(first) + bytes_under(tmp_path / "made")
    assert expected <= listed["disk_bytes"] == bytes_under(*folders) < expected + 100
    assert f"frees {listed['disk_bytes'] / 1e3:.1f} kB" in do(remove, "Org/Repo")
    assert not bytes_under(*folders)


def test_rm_takes_one_model_with_all_its_parts_and_versions(hub, do, tmp_path):
    split = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    for name in ("Org/Repo", "Org/Fork"):  # with one commit, and so with one snapshot's name
        hub.offer("m-Q4_K_M.gguf", *split, name=name)
        do(pull, name, f"{name}:Q8_0")
    hub.commit = "c1" * 20
    do(pull, "Org/Repo:Q8_0")
    hub.requests.clear()
    for wrong in ("Org/Repo", "Org/Repo:F16"):
        with pytest.raises(atomic.ModelError, match="name Org/Repo:Q8_0 or Org/Repo:Q4_K_M"):
            do(remove, "Org/Fork:Q8_0", wrong)
    assert "removed Org/Repo:Q8_0" in do(remove, "org/repo:q8_0", "Org/Repo:Q8_0")
    assert bytes_under(tmp_path / "hub/models--Org--Repo/blobs") == len("m-Q4_K_M.gguf")
    do(remove, "Org/Repo")
    assert [model.name for model in local_models()] == ["Org/Fork:Q8_0", "Org/Fork:Q4_K_M"]
    assert not [*tmp_path.glob("hub/*Repo"), *tmp_path.glob("cache/*/*/Repo"), *hub.requests]


def test_an_unfinished_download_is_shown_and_removed(hub, do, tmp_path, capsys):
    hub.repositories["Org/Repo"], hub.cut = {"m.gguf": bytes(5000)}, 3000
    error("Org/Repo")
    main(Namespace(json=False))
    assert "download of Org/Repo has 3.0 kB" in capsys.readouterr().err
    with pytest.raises(atomic.ModelError, match="to remove all the repository's files"):
        do(remove, "Org/Repo:Q8_0")
    assert "frees 3.0 kB" in do(remove, "Org/Repo") and not list(tmp_path.glob("hub/models*"))


def test_a_trained_drafter_is_listed_and_removed(hub, do, capsys):
    paths = [drafters.path_for("llama", name) for name in ("one", "other")]
    paths[0].parent.mkdir(parents=True)
    for path in paths:
        path.write_bytes(bytes(2000))
    main(Namespace(json=True))
    listed = json.loads(capsys.readouterr().out)[-2]
    assert (listed["source"], listed["disk_bytes"]) == ("drafter", 2000) and not local_models()
    assert "frees 2.0 kB" in do(remove, listed["name"])
    assert drafters.of_kind("llama") == paths[1:]


def test_rm_and_pull_leave_ollamas_store_and_plain_files_alone(hub, store, do, tmp_path):
    store.add("smol:1b", store.manifest(model=b"123"))
    store.add("Org/Repo:Q8_0", store.manifest(model=b"hub"), "manifests/hf.co")
    (tmp_path / "m.gguf").write_text("mine")
    before = bytes_under(tmp_path)
    for command, name, problem in [
        (remove, "Smol:1b", "never changes; run `ollama rm smol:1b`"),
        (remove, "hf.co/Org/Repo:Q8_0", "never changes"),
        (remove, "m.gguf", "names a file"),
        (remove, "Org/Repo", "is not on this machine"),
        (remove, "../ollama", "is not a name on huggingface.co"),
        (remove, "", "is not a name on huggingface.co"),
        (pull, "qwen3:0.6b", "use owner/repo"),
    ]:
        with pytest.raises(atomic.AtomicError, match=problem):
            do(command, name)
    assert bytes_under(tmp_path) == before and not hub.requests
    assert "`ollama rm smol:1b`" in refusal("rm", "smol:1b")


def test_adapters_from_the_hub(hub, do, tiny_file, tmp_path):
    def digest(lora):
        return atomic.load(tiny_file(), lora=lora).engine.plan.digest

    folder = adapters.write_peft(tmp_path / "peft", {"model.layers.0.mlp.up_proj": (160, 96)})
    file = adapters.for_every_matrix(tmp_path / "a.gguf", atomic.load(tiny_file()).engine.plan)
    hub.repositories["Org/Peft"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.repositories["Org/Both"] = {"m-lora.gguf": file.read_bytes(), "m-Q8_0.gguf": b""}
    assert "give an adapter to --lora" in error("Org/Peft")
    for hub.down in (None, 500):
        assert digest("Org/Peft:0.5") == digest((folder, 0.5))
        assert digest("Org/Both") == digest(file)
    hub.down = None
    assert "Org/Peft is up to date" in do(pull, "Org/Peft")

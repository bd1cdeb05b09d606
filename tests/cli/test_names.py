"""MODEL as a name, against a hub on loopback and an Ollama store written here."""

import hashlib
import json
import re
import signal
import subprocess
import sys
import termios
import threading
import time
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

import atomic
from atomic import model as model_module
from atomic.cli.listing import main
from atomic.errors import Notice, StorageError
from atomic.store import ollama
from atomic.store.names import locate
from support import tiny
from support.commands import Terminal, output, refusal

COMMIT = "c0" * 20


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["Range"]))
        if hub.down:
            return None if hub.down == "silent" else self.reply(hub.down)
        found = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/\w+/(.+))?", self.path)
        name = next((name for name in hub.repositories if name.lower() == found[1].lower()), None)
        if name is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repositories[name]
        if not found[2]:
            siblings = [{"rfilename": file} for file in files]
            return self.reply(200, json.dumps({"id": name, "siblings": siblings}).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if hub.stall and self.command == "GET":
            hub.stall.wait()  # tells the test that the download has begun
            return self.rfile.read(1)
        data = files[found[2]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(data)}"'}
        data = bytes(len(data)) if hub.garbles else data
        if start := int(re.sub(r"\D", "", self.headers["Range"] or "0")):
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if hub.cut and self.command == "GET" and not hub.garbles:
            hub.down = 500
        return self.reply(206 if start else 200, data[start:], headers, hub.cut)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    down = None  # a status, or "silent"
    cut = None  # go down after so many bytes of a file
    garbles = False  # send wrong bytes, and stay up after a cut
    token = None
    stall = None  # a barrier, at which downloads hang

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.requests = {}, []

    def offer(self, *files, name="Org/Repo"):
        """Each file holds its own name."""
        self.repositories[name] = {file: file.encode() for file in files}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Also gives this process, and the commands that it starts, empty caches and stores."""
    server = Hub()
    url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "hub")
    for key, value in {
        "HF_ENDPOINT": url,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_CACHE": cache,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "XDG_CACHE_HOME": tmp_path / "cache",
        "OLLAMA_MODELS": tmp_path / "ollama",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(key, str(value))
    for key in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(key, raising=False)
    for key, value in {  # the client has read the environment already
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": cache,
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 1000,
    }.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def store(hub, tmp_path):
    return Store(tmp_path / "ollama")


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, data):
        (self.folder / "blobs" / f"sha256-{sha256(data)}").write_bytes(data)
        return f"sha256:{sha256(data)}"

    def manifest(self, **layers):
        return {
            "layers": [
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": self.blob(data)}
                for kind, data in layers.items()
            ]
        }

    def add(self, name, manifest, under="manifests/registry.ollama.ai/library"):
        path = self.folder / under / name.replace(":", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(manifest))


def content(name):
    return locate(name).path.read_text()


def error(name):
    with pytest.raises(atomic.AtomicError) as caught:
        locate(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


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


def test_ollama_names(hub, store):
    store.add("smol:latest", store.manifest(template=b"{{ .Prompt }}", model=b"latest"))
    store.add("smol:1b", store.manifest(model=b"1b"))
    store.add("me/smol:latest", store.manifest(model=b"mine"), "manifests/registry.ollama.ai")
    store.add("Org/Repo:Q8_0", store.manifest(model=b"hub"), "manifests/hf.co")
    assert content("smol") == content("registry.ollama.ai/library/smol:latest") == "latest"
    assert content("Smol:1B") == "1b" and content("me/smol") == "mine"
    assert content("hf.co/org/repo:q8_0") == content("huggingface.co/Org/Repo:Q8_0") == "hub"
    assert locate("smol").path.parent == store.folder / "blobs"
    assert "use smol:1b or smol:latest, or run `ollama pull smol:7b`" in error("smol:7b")
    assert not hub.requests


def test_ollama_manifests_for_several_runners(store):
    inner = store.blob(json.dumps(store.manifest(model=b"new")).encode())
    absent = f"sha256:{'0' * 64}"
    own = {"runner": "ggml", **store.manifest(model=b"own")}
    store.add("smol:a", store.manifest(model=b"old"))
    for name, digest in (("smol:a", inner), ("smol:b", absent)):
        runners = [
            {"runner": "mlx", "digest": absent},
            own,
            {"runner": "llamacpp", "digest": digest},
        ]
        store.add(name, {"manifests": runners}, "manifests-v2/ollama.com/library")
    assert (content("smol:a"), content("smol:b")) == ("new", "own")


def test_ollama_stores(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "_SERVICE_STORES", [str(tmp_path / "service")])
    for name, folder in (("mine", ".ollama/models"), ("shared", "service")):
        store = Store(tmp_path / folder)
        store.add(f"{name}:latest", store.manifest(model=name.encode()))
        assert content(name) == name


def test_ollama_models_that_cannot_run_as_they_are(store):
    store.add("cloud:latest", {"layers": None})
    store.add("damaged:latest", [1])
    store.add("lost:latest", store.manifest(model=b"lost"))
    locate("lost").path.unlink()
    assert "without a GGUF file" in error("cloud")
    assert "is damaged; run `ollama pull damaged:latest`" in error("damaged")
    assert "is missing; run `ollama pull lost:latest`" in error("lost")


def test_ollama_settings(store, tmp_path):
    parameters = {"temperature": 0, "top_k": 20, "top_p": 0.5, "min_p": 0.1, "seed": 0}
    parameters |= {"repeat_penalty": 1.5, "repeat_last_n": -1, "stop": ["<a>", "\n"]}
    parameters |= {"presence_penalty": 1, "frequency_penalty": 0.25}
    more = {"num_predict": 7, "num_ctx": 16, "num_gpu": 0, "use_mmap": False, "typical_p": 1.0}
    messages = [{"role": "user", "content": "Işık?"}, {"role": "assistant", "content": "Light."}]
    model = tiny.llama()
    data = model.write(tmp_path / "m.gguf").read_bytes()

    def found(parameters, **layers):
        layers["params"] = json.dumps(parameters).encode()
        store.add("smol:latest", store.manifest(model=data, license=b"MIT", **layers))
        return locate("smol")[1:-1]

    layers = {"system": "Kısa\r\n".encode(), "messages": json.dumps(messages).encode()}
    options = parameters | {"max_tokens": 7}
    expected = ("smol:latest", "Kısa\r\n", tuple(messages), options, 16, False)
    assert found(parameters | more, template=b"[{{ .Prompt }}]", **layers) == expected
    unset = {"seed": -1, "num_predict": -2, "num_ctx": 0, "mirostat": 0, "top_p": None, "top_k": -1}
    assert found(unset) == ("smol:latest", "", (), {"top_k": 0}, None, False)
    assert found({"num_predict": 0})[3] == {}  # no limit, in Ollama
    assert found({"num_ctx": 10**9})[4] == model.keys["llama.context_length"]


def test_an_ollama_model_replies_as_its_settings_say(store, tiny_file):
    history = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
    layers = {
        "model": tiny_file().read_bytes(),
        "system": b"Be brief.",
        "messages": json.dumps(history).encode(),
        "params": b'{"temperature": 0, "num_predict": 6, "repeat_penalty": 2}',
    }
    store.add("smol:latest", store.manifest(**layers))
    asked = [{"role": "user", "content": "Three"}]
    whole = [{"role": "system", "content": "Be brief."}, *history, *asked]
    options = {"temperature": 0, "max_tokens": 6, "repeat_penalty": 2}
    found = atomic.load("smol", threads=1).chat(asked)
    expected = atomic.load(locate("smol").path, threads=1).chat(whole, **options)
    assert (found.text, found.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_ollama_templates_that_the_file_lacks(store, tmp_path):
    plain = tiny.llama()
    del plain.keys["tokenizer.chat_template"]
    data = plain.write(tmp_path / "m.gguf").read_bytes()
    config = {"config": {"digest": store.blob(b'{"renderer": "qwen3"}')}}
    store.add("go:latest", store.manifest(model=data, template=b"[INST]{{ .Prompt }}"))
    store.add("renderer:latest", store.manifest(model=data) | config)
    store.add("raw:latest", store.manifest(model=data, template=b"{{ .Prompt }}\n"))
    lacking = [locate(name).lacks_template for name in ("go", "renderer", "raw")]
    assert lacking == [True, True, False]


@pytest.mark.parametrize(
    ("kind", "data", "problem"),
    [
        ("novelty", b"", "has the layer 'novelty', which Atomic cannot apply"),
        ("params", b'{"mirostat": 2}', "has the parameter mirostat = 2"),
        ("params", b'{"typical_p": 0.5}', "has the parameter typical_p = 0.5"),
        ("params", b'{"dry_base": 2}', "has the parameter dry_base"),
        ("messages", b'[{"role": "user", "images": ["AA=="]}]', "a message with 'images'"),
        ("params", b'{"seed": "1"}', "is damaged"),
        ("params", b"[1]", "is damaged"),
        ("messages", b'[{"role": "user", "content": 1}]', "is damaged"),
        ("system", b"\xff", "is damaged"),
    ],
)
def test_ollama_settings_that_are_refused(store, kind, data, problem):
    store.add("smol:latest", store.manifest(model=b"base", **{kind: data}))
    assert problem in error("smol")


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
    assert re.search(r"\nsmol:1b +ollama +0.0 kB\n", listing(False)) and not hub.requests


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

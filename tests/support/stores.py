"""A hub on loopback, and an Ollama store written here."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import atomic
from atomic.store.names import locate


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
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{sha256(data)}"'}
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
    commit = "c0" * 20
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
    from huggingface_hub import constants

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

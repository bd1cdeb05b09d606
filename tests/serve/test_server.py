"""The small routes, the limits, who may call, and how the server starts and stops."""

import socket
import subprocess
import sys

import openai
import pytest

from atomic.serve.access import Access
from atomic.serve.failures import Refusal
from support import commands, tiny
from support.server import CHAT, ENDLESS, TEXT, Server, error_of, send, upload, user, wait_until


@pytest.fixture(scope="module")
def boundless_file(tmp_path_factory):
    return tiny.llama(context=2**20).write(tmp_path_factory.mktemp("long") / "m.gguf")


@pytest.fixture(scope="module")
def narrow(boundless_file):
    with Server(boundless_file, "-np", 1, "--max-queue", 1, "-n", -1) as running:
        yield running


def test_models_health_and_what_is_not_there(server):
    (card,) = server.client.models.list()
    assert openai.types.Model.model_validate(card.to_dict(), strict=True).id == "llama-q8_0"
    assert server.client.models.retrieve("any/name").id == card.id
    assert server.http.get("/health").json() == {"status": "ok"}
    assert "moderations" in error_of(server.post("/v1/moderations", input="a"), 501)["message"]
    assert "POST" in error_of(server.http.get(CHAT), 405)["message"]
    for path in ("/docs", "/redoc", "/openapi.json", "/chat/completions"):
        error_of(server.http.get(path), 404)


def test_tokenize_and_detokenize(server):
    text = "<|im_end|> theé"
    ids = server.post("/tokenize", content=text).json()["tokens"]
    assert ids == [257, 261, 0xC3, 0xA9]
    assert server.post("/detokenize", tokens=ids).json() == {"content": text}
    assert 257 not in server.post("/tokenize", content=text, parse_special=False).json()["tokens"]
    pieces = server.post("/tokenize", content=text, with_pieces=True).json()["tokens"]
    assert pieces[1:3] == [{"id": 261, "piece": " the"}, {"id": 0xC3, "piece": [0xC3]}]
    error_of(server.post("/detokenize", tokens=[9999]), 400)
    error_of(server.post("/tokenize", content="a" * 250_001, with_pieces=True), 400)


def test_clients_do_not_retry_what_is_not_offered(server):
    before = server.metric("requests_total", status="501")
    with pytest.raises(openai.InternalServerError):
        server.client.with_options(max_retries=2).moderations.create(input="a")
    assert server.metric("requests_total", status="501") == before + 1


def test_metrics_count_tokens_and_requests(server):
    def read():
        return server.metric("generated_tokens_total"), server.metric("requests_total", route=TEXT)

    tokens, requests = read()
    server.complete("a", max_tokens=7, **ENDLESS)
    assert read() == (tokens + 7, requests + 1)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "NaN"),
        (b"[]", "object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested"),
        (b"[" * 500_000, "nested"),
    ],
    ids=range(6),
)
def test_bad_bodies(server, data, said):
    assert said in error_of(server.http.post(TEXT, content=data), 400)["message"]


def test_a_body_that_is_too_large(server):
    error_of(server.http.post(TEXT, content=b" " * (9 << 20)), 413)
    error_of(server.http.post(TEXT, content=iter([b" " * (1 << 20)] * 9)), 413)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(narrow, stream):
    def load():
        return narrow.metric("replies_running"), narrow.metric("replies_waiting")

    request = {"prompt": "a", "stream": stream, **ENDLESS}
    with send(narrow, TEXT, **request), send(narrow, TEXT, **request):
        wait_until(lambda: load() == (1, 1))
        refused = narrow.post(TEXT, **request)
        assert error_of(refused, 429)["code"] == "queue_full" and refused.headers["retry-after"]
        for route in ("/tokenize", "/detokenize"):
            error_of(narrow.post(route, content="a", tokens=[1]), 429)
        with upload(narrow, TEXT, b"{}", unsent=2) as unread:
            assert unread.recv(12) == b"HTTP/1.1 429"
    wait_until(lambda: load() == (0, 0))
    assert narrow.complete("a", max_tokens=2, **ENDLESS).choices[0].text == "aa"


def test_what_an_abandoned_request_had_read_is_kept(narrow):
    before = narrow.metric("prompt_tokens_total")
    with send(narrow, TEXT, prompt="z" * 200_000):
        wait_until(lambda: narrow.metric("replies_running"))
    wait_until(lambda: narrow.metric("prompt_tokens_total") > before)
    assert narrow.metric("prompt_tokens_total") < before + 200_000
    assert narrow.complete("z" * 12, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 9


def test_sigterm_finishes_the_running_and_the_waiting_replies(boundless_file):
    with Server(boundless_file, "-np", 1) as server:
        create = server.client.completions.create
        with send(server, TEXT, prompt="a", **ENDLESS):  # holds the slot until after the signal
            wait_until(lambda: server.metric("replies_running"))
            stream = create(model="", prompt="a", max_tokens=300, stream=True, **ENDLESS)
            server.process.terminate()
        assert "".join(chunk.choices[0].text for chunk in stream) == "a" * 300
        assert server.process.wait(commands.TIMEOUT) == 0


def test_a_connection_that_brings_no_request_is_closed(boundless_file):
    prelude = "import atomic.serve.connections as c; c.IDLE_SECONDS = 0.5"
    with Server(boundless_file, prelude=prelude) as server:
        address = server.http.base_url.host, server.http.base_url.port
        with upload(server, TEXT, b'{"prompt": "a", "max_tokens": 1}', unsent=1) as slow:
            with socket.create_connection(address, commands.TIMEOUT) as silent:
                silent.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
                assert silent.recv(1) == b""
            slow.sendall(b"}")  # it is older, but its request is under way
            assert slow.recv(12) == b"HTTP/1.1 200"
            slow.sendall(b"GET /hea")
            while slow.recv(1 << 16):
                pass


def test_other_hosts_and_web_pages_are_refused(server):
    assert server.url.startswith("http://127.0.0.1:")
    for headers in ({"Host": "example.test"}, {"Origin": "http://example.test"}):
        response = server.http.get("/v1/models", headers=headers)
        flag = "--allowed-hosts" if "Host" in headers else "--cors-origins"
        assert flag in error_of(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("name", "on_loopback", "on_all"),
    [
        ("LOCALHOST:80", True, True),
        ("[::1]:8080", True, True),
        ("given.test", True, True),
        ("192.0.2.1", False, True),
        ("service:8080", False, True),
        ("localhost.example.test", False, False),
        ("127.0.0.1.example.test", False, False),
    ],
)
def test_host_names(name, on_loopback, on_all):
    for host, allowed in (("127.0.0.1", on_loopback), ("0.0.0.0", on_all)):
        access = Access(host, ["given.test"])
        if allowed:
            access.check_sender({"host": name})
        else:
            with pytest.raises(Refusal):
                access.check_sender({"host": name})


def test_keys_their_own_caches_cors_and_a_quiet_log(tiny_file):
    page = {"Origin": "http://page.test"}
    words = "--cors-origins", "http://page.test/", "--alias", "mine"
    with Server(tiny_file(), *words, env={"ATOMIC_API_KEY": "other,client-key"}) as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/tokenize", "/nothing"):
            for headers in ({}, {"Authorization": "Bearer client-ke"}, {"x-api-key": "othe"}):
                error_of(server.http.get(path, headers=headers), 401)
        assert server.chat("a secret", max_tokens=1, extra_headers=page).model == "mine"
        asking = server.http.options(CHAT, headers=page | {"Access-Control-Request-Method": "POST"})
        assert asking.headers["access-control-allow-origin"] == page["Origin"]
        with pytest.raises(openai.BadRequestError):
            server.chat(user("a secret" * 999))

        def cached(key, **more):
            body = {"prompt": "a private text " * 9, "max_tokens": 1, **more}
            response = server.http.post(TEXT, json=body, headers={"Authorization": f"Bearer {key}"})
            return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached("other") == cached("client-key") == cached("other", cache_salt="s") == 0
        assert cached("other") == cached("client-key") == cached("other", cache_salt="s") > 100
        as_anthropic = {"x-api-key": "other", "Authorization": "Bearer none"}
        body = {"prompt": "a private text " * 9, "max_tokens": 1}
        usage = server.http.post(TEXT, json=body, headers=as_anthropic).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 100
        assert server.log == f"serving mine on {server.url}\n"


def test_bad_flags(server):
    assert "--port" in commands.refusal("serve", "--port", server.http.base_url.port)
    for said, *words in (
        ("65535", "--port", 70000),
        ("--api-key is empty", "--port", 0, "--api-key", ""),
        ("--escalate-to", "--port", 0, "--escalate-below", 0.5),
        ("--cache-dir", "--port", 0, "--cache-disk", 5),
    ):
        assert said in commands.refusal("serve", *words)


def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['uvicorn'] = None; import atomic.cli; atomic.cli._main()"
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True)
    assert "`serve` extra" in done.stderr and len(done.stderr.splitlines()) == 1

"""What any adapter gets from the server, shown on the route that the docs add and on an odd one."""

import json
import re
from pathlib import Path

import pytest

import atomic
from support import commands, tiny
from support.server import ENDLESS, Server, error_of, send, user, wait_until

DOCS = (Path(__file__).parents[2] / "docs/server.md").read_text("utf-8")
SHOUT = re.search(r"## Adding a route.*?```python\n(.*?)```", DOCS, re.S)[1]

# A protocol with its own errors and streams, and routes that no client could make fail so.
LINES = """
import asyncio, itertools
from atomic.generation.events import Text
from atomic.generation.request import Request
from atomic.generation.sampling import Sampler
from atomic.serve.body import encoded
from atomic.serve.protocol import Framing, Protocol
from atomic.serve.sampling import options_in

framing = Framing("application/x-ndjson", lambda item: encoded(item) + b"\\n")
protocol = Protocol(lambda refusal: {"problem": str(refusal)}, framing)
choose = Sampler.choose

def failing(self, logits, history, *others):
    if history[0] == ord("!"):
        raise KeyError("a" + " secret")
    return choose(self, logits, history, *others)

Sampler.choose = failing

@protocol.route("POST", "/lines")
async def lines(call):
    request = Request(prompt=call.body.require("text", str), options=options_in(call.body))
    replies = await call.generate(request, streamed=True)

    async def items():
        yield {"model": replies.model}
        async for step in replies.steps:
            text = "".join(event.text for _, event in step if isinstance(event, Text))
            yield {"text": text, "padding": " " * call.body.get("padding", int, 0)}

    return items()
"""
KEY = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny.llama(context=2**20).write(tmp_path_factory.mktemp("long") / "m.gguf")


def serving(file, stall=30):
    (file.parent / "shout.py").write_text(SHOUT)
    (file.parent / "lines.py").write_text(LINES)
    prelude = f"""
from atomic.serve import app, protocols, server
protocols.__path__.append({str(file.parent)!r})
protocols.PROTOCOLS += ["shout", "lines"]
app.STALL_SECONDS, server.FAREWELL_SECONDS = {stall}, 0.1
"""
    return Server(file, "-np", 2, "--max-queue", 0, "-n", -1, "--api-key", "k", prelude=prelude)


@pytest.fixture(scope="module")
def server(file):
    with serving(file) as running:
        running.http.headers.update(KEY)
        yield running


def test_the_route_in_the_docs_answers_and_refuses(server, file):
    options = {"seed": 1, "max_tokens": 20}
    expected = atomic.load(file, threads=1).chat(user("Hi"), **options).text.upper()
    assert server.post("/shout", question="Hi", **options).json() == {"answer": expected}
    assert error_of(server.post("/shout", question=1), 400)["param"] == "question"
    assert error_of(server.post("/shout", question="Hi", top_p=2), 400)["param"] == "top_p"
    error_of(server.http.post("/shout", headers={"Authorization": "Bearer other"}), 401)
    error_of(server.http.post("/shout", headers={"Origin": "http://page.test"}), 403)
    assert server.metric("requests_total", route="/shout", status="400") == 2


def test_the_route_in_the_docs_is_queued_and_cancelled(server):
    endless = {"question": "a", "key": "k", **ENDLESS}
    with send(server, "/shout", **endless), send(server, "/shout", **endless):
        wait_until(lambda: server.metric("replies_running") == 2)
        error_of(server.post("/shout", question="a"), 429)
    wait_until(lambda: server.metric("replies_running") == 0)
    assert server.metric("requests_total", route="/shout", status="499") == 2


def test_a_protocol_has_its_own_errors_and_streams(server):
    response = server.post("/lines", text="a", max_tokens=5, **ENDLESS)
    first, *rest = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert (first, "".join(item["text"] for item in rest)) == ({"model": "m"}, "aaaaa")
    assert "text" in server.post("/lines").json()["problem"]
    assert "key" in server.http.post("/lines", headers={"Authorization": ""}).json()["problem"]


def test_bugs_stalled_readers_and_the_end_of_the_farewell(file):
    with serving(file, stall=0.2) as server:
        server.http.headers.update(KEY)
        with send(server, "/lines", key="k", text="a", padding=1 << 20, **ENDLESS):
            wait_until(lambda: server.metric("requests_total", status="499"))
            wait_until(lambda: server.metric("replies_running") == 0)

        with server.http.stream("POST", "/lines", json={"text": "a", **ENDLESS}) as beside:
            wait_until(lambda: server.metric("replies_running"))
            failed = server.post("/generate", prompt="!")
            in_stream = server.post("/lines", text="!").text.splitlines()[-1]
            assert "KeyError" in error_of(failed, 500)["message"] and "KeyError" in in_stream
            assert server.post("/generate", prompt="a", max_tokens=2, **ENDLESS).is_success
            server.process.terminate()
            *_, last = beside.iter_lines()
        assert "stopping" in json.loads(last)["problem"]
        assert server.process.wait(commands.TIMEOUT) == 0
        assert "KeyError" in server.log and "a secret" not in server.log + failed.text + in_stream
        server.bugs = 2

"""A small model that answers, declines or guesses, in front of a larger one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

import atomic
from atomic.chat import DECLINED
from support import tiny
from support.server import CHAT, Server, error_of, streamed, user

SURE, DECLINE, GUESS = "S", "D", "G"
SEEDED = {"seed": 1, "max_tokens": 8}


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    """Says "ok" after S, declines after D, and finds all tokens alike after anything else."""
    model = tiny.llama()
    model.keys["tokenizer.chat_template"] = "{{ messages[-1].content }}"
    model.keys["tokenizer.ggml.tokens"][258] = DECLINED
    tiny.scripted(model, [*b"Sok", 257, ord(DECLINE), 258, 257])
    return model.write(tmp_path_factory.mktemp("small") / "small.gguf")


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, body))
        status, data = self.server.answer
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(data.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def recorded(small_file):
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        words = "--escalate-to", f"http://127.0.0.1:{upstream.server_port}", "--escalate-below", 0
        key = {"ATOMIC_ESCALATE_API_KEY": "upstream-key"}
        with Server(small_file, *words, "--escalate-model", "big", env=key) as server:
            yield server, upstream
        upstream.shutdown()


@pytest.mark.parametrize("by_url", [False, True], ids=["file", "url"])
def test_the_doubtful_go_to_the_larger_model(small_file, tiny_file, server, by_url):
    larger = atomic.load(tiny_file(), threads=1)
    target = f"{server.url}/v1" if by_url else tiny_file()
    with Server(small_file, "--escalate-to", target, "--api-key", "client-key,other") as front:
        front.http.headers["Authorization"] = "Bearer client-key"
        for question in (SURE, DECLINE, GUESS):
            expected = ("llama-q8_0", larger.chat(user(question), **SEEDED).text)
            if question == SURE:
                expected = ("small", "ok")
            whole = front.chat(question, **SEEDED)
            assert (whole.model, whole.choices[0].message.content) == expected
            assert whole.choices[0].logprobs is None
            chunks = front.chat(question, stream=True, **SEEDED)
            assert (*{chunk.model for chunk in chunks}, streamed(chunks)) == expected
        for reason in ("declined", "unsure"):
            assert front.metric("escalations_total", reason=reason) == 2

        def cached(key):
            asking = {"Authorization": f"Bearer {key}"}
            response = front.chat("x" * 99 + DECLINE, extra_headers=asking, **SEEDED)
            assert response.model == "llama-q8_0"
            details = response.usage.prompt_tokens_details
            return details and details.cached_tokens

        cached("client-key")
        own, others = cached("client-key"), cached("other")
        assert (own, others) == (None, None) if by_url else own > 99 and others == 0


def test_only_what_is_escalated_leaves_and_never_the_clients_key(recorded):
    server, upstream = recorded
    upstream.seen, upstream.answer = [], (200, '{"choices": [], "model": "small"}')
    server.chat(SURE)
    server.chat(GUESS, **SEEDED)
    server.chat(DECLINE, logit_bias={"5": 1})
    server.complete(DECLINE)
    assert upstream.seen == []
    response = server.client.chat.completions.create(
        model="small", messages=user(DECLINE), extra_body={"decline_below": 0.5}
    )
    assert response.model == f"127.0.0.1:{upstream.server_port}"
    ((path, headers, body),) = upstream.seen
    assert (path, body) == (CHAT, {"model": "big", "messages": user(DECLINE)})
    assert headers["Authorization"] == "Bearer upstream-key" and "client-key" not in str(headers)


@pytest.mark.parametrize("answer", [(401, "upstream-key"), (307, ""), (200, "<html>")])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_upstream(recorded, answer, stream):
    server, upstream = recorded
    upstream.seen, upstream.answer = [], answer
    response = server.post(CHAT, messages=user(DECLINE), stream=stream)
    assert error_of(response, 502)["code"] == "escalation_failed"
    assert len(upstream.seen) == 1 and "upstream-key" not in response.text + server.log


def test_a_stream_that_breaks_off_ends_in_an_error(recorded):
    server, upstream = recorded
    upstream.seen, upstream.answer = [], (200, 'data: {"choices": [], "id": "a\u2028b"}\r\n\r\n')
    stream = server.client.chat.completions.create(model="", messages=user(DECLINE), stream=True)
    assert next(stream).id == "a\u2028b"
    with pytest.raises(openai.APIError, match="broke off"):
        next(stream)

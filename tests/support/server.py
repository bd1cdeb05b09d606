"""A real `atomic serve` process, on a loopback port of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from support import commands

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"logit_bias": {"97": 100}}  # "aaa..." from a tiny model


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + commands.TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    bugs = 0  # that its log is to show

    def __init__(self, *words, env=None, prelude=None):
        """`prelude` is Python code to run in the server's process first."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = commands.command("atomic", "serve", "--port", 0, "-t", 1, *words)
        if prelude:
            run = "import runpy; runpy.run_module('atomic.cli', run_name='__main__')"
            command[:1] = sys.executable, "-c", f"{prelude}\n{run}"
        inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
        self.process = subprocess.Popen(
            command, stdout=self._log, stderr=self._log, env=inherited | (env or {})
        )

    def __enter__(self):
        def address():
            return self.log.partition(" on http://")[2]

        try:
            wait_until(lambda: "\n" in address() or self.process.poll() is not None)
            assert address(), self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://{address().split()[0]}"
        self.http = httpx2.Client(base_url=self.url, timeout=commands.TIMEOUT, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="client-key", max_retries=0, http_client=self.http
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        log = self.log
        self._log.close()
        assert log.count("internal error") == self.bugs and "Traceback" not in log, log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def post(self, route, **body):
        return self.http.post(route, content=json.dumps(body))

    def _created(self, route, whole, chunk, options):
        """Checked strictly against OpenAI's types, as its client does not."""
        made = route.create(**{"model": "any"} | options)
        if not options.get("stream"):
            return whole.model_validate(made.to_dict(), strict=True)
        return [
            chunk.model_validate(each.to_dict(), strict=True) if chunk else each for each in made
        ]

    def chat(self, messages, **options):
        options["messages"] = user(messages) if isinstance(messages, str) else messages
        route = self.client.chat.completions
        return self._created(route, ChatCompletion, ChatCompletionChunk, options)

    def complete(self, prompt, **options):
        # OpenAI's type for these chunks leaves out the null `finish_reason` that OpenAI sends.
        return self._created(
            self.client.completions, Completion, None, options | {"prompt": prompt}
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"atomic_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def upload(server, route, data, unsent=0, key=""):
    """Returns the socket of a request, with its last `unsent` bytes held back."""
    address = server.http.base_url.host, server.http.base_url.port
    connection = socket.create_connection(address, commands.TIMEOUT)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    head += f"Authorization: Bearer {key}\r\n" * bool(key)
    connection.sendall(f"{head}\r\n".encode() + data[: len(data) - unsent])
    return connection


def send(server, route, key="", **body):
    return upload(server, route, json.dumps(body).encode(), key=key)


def streamed(chunks, field="content", index=0):
    deltas = [c.delta for chunk in chunks for c in chunk.choices if c.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error

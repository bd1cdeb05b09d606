"""Another OpenAI-compatible server, which answers the escalated requests."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from urllib.parse import urlsplit

import httpx2

from atomic.errors import InputError
from atomic.serve.access import is_loopback
from atomic.serve.body import Json
from atomic.serve.failures import Refusal

_TIMEOUT = httpx2.Timeout(600, connect=10)
_ROUTE = "/chat/completions"
_PRIVATE_USAGE = ("prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details")


def _failed(problem: str) -> Refusal:
    """Never with the other server's words, which may quote its key."""
    message = f"the larger model's server {problem}; check the --escalate flags and its key"
    return Refusal(502, message, "escalation_failed")


async def _events(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Not by `aiter_lines`, which also ends a line at U+2028 inside a JSON string."""
    held = b""
    async for received in response.aiter_bytes():
        *lines, held = (held + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                if (data := line[5:].strip()) == b"[DONE]":
                    return
                yield data
    if held.split() != [b"data:", b"[DONE]"]:
        raise _failed("broke off its stream")


class Remote:
    """Gets the body alone: none of the client's headers, and so never the client's key."""

    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        try:
            parts = urlsplit(url)
            path = (parts.path.rstrip("/").removesuffix(_ROUTE) or "/v1") + _ROUTE
            self._url = httpx2.URL(parts._replace(path=path).geturl())
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except (ValueError, httpx2.InvalidURL):
            raise InputError("--escalate-to needs a URL such as http://localhost:8081/v1") from None
        self._model, self._address = model, parts.netloc.rpartition("@")[2]
        self._client = httpx2.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not is_loopback(parts.hostname),  # a proxy would take it off the machine
        )

    def _signed(self, data: bytes, small: str, private: bool) -> Json:
        try:
            event = json.loads(data)
        except ValueError:
            event = None
        if not isinstance(event, dict) or "choices" not in event:
            raise _failed("sent something other than a chat completion")
        if private:  # to that server all our keys are one, so its cache hits would tell of others
            event.pop("timings", None)
            if isinstance(usage := event.get("usage"), dict):
                event["usage"] = {key: usage[key] for key in _PRIVATE_USAGE if key in usage}
        # Some servers just echo the name in the request.
        named = event.get("model") not in (None, "", small)
        return event if named else event | {"model": self._address}

    async def _items(self, body: Json, small: str, private: bool) -> AsyncGenerator[Json, None]:
        body = {name: value for name, value in body.items() if name != "decline_below"}  # was ours
        content = json.dumps(body | {"model": self._model or body.get("model") or small})
        try:
            async with self._client.stream("POST", self._url, content=content) as response:
                if response.status_code != 200:
                    raise _failed(f"answered with status {response.status_code}")
                if not body.get("stream"):
                    yield self._signed(await response.aread(), small, private)
                    return
                async for data in _events(response):
                    yield self._signed(data, small, private)
        except httpx2.HTTPError as error:
            raise _failed(f"did not answer ({type(error).__name__})") from None

    async def answer(
        self, body: Json, small: str, private: bool
    ) -> Json | AsyncGenerator[Json, None]:
        """Returns the response, or its chunks. `small` names the model that did not answer."""
        if body.get("stream"):
            return self._items(body, small, private)
        async with aclosing(self._items(body, small, private)) as items:
            return await anext(items)

"""Ollama's API."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from atomic.errors import INT32_MAX
from atomic.generation import Logprob
from atomic.serve.body import Json, encoded
from atomic.serve.failures import invalid, naming, not_offered
from atomic.serve.models import seconds_in
from atomic.serve.protocol import Call, Content, Framing, Handler, Protocol, Response
from atomic.serve.protocols.embeddings import listed, on_thread
from atomic.serve.protocols.ollama.listing import card, description, running, timestamp
from atomic.serve.protocols.ollama.requests import chat_request, context_of, generate_request
from atomic.serve.protocols.openai.completions import answer_logprobs
from atomic.serve.protocols.parts import Part, Teller
from atomic.text import Tokenizer

_VERSION = "0.33.0"  # of Ollama, whose API this follows; clients choose their features by it
# A request never downloads or changes a model.
_INSTEAD = {
    ("POST", "/api/pull"): "run `atomic pull MODEL`, and serve it by name or with --all",
    ("DELETE", "/api/delete"): "run `atomic rm MODEL`",
    ("POST", "/api/create"): "make the model with `ollama create` or `atomic convert`",
    ("GET", "/api/blobs/{digest}"): "give the GGUF file to `atomic serve`",
    ("POST", "/api/blobs/{digest}"): "give the GGUF file to `atomic serve`",
    ("POST", "/api/copy"): "give a model another name with `atomic serve --alias`",
    ("POST", "/api/push"): "upload the GGUF file with `hf upload`",
}

protocol = Protocol(
    lambda refusal: {"error": str(refusal)},
    Framing("application/x-ndjson", lambda item: encoded(item) + b"\n"),
)


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by them


class _Clock:
    def __init__(self) -> None:
        self.started = self.loaded = time.perf_counter()

    def durations(self) -> Json:
        return {
            "total_duration": _nanoseconds(time.perf_counter() - self.started),
            "load_duration": _nanoseconds(self.loaded - self.started),
        }


def _keep_alive(call: Call) -> float | None:
    try:
        return None if (given := call.body.fields.get("keep_alive")) is None else seconds_in(given)
    except ValueError as error:
        raise invalid("keep_alive", str(error)) from None


async def _load(call: Call) -> _Clock:
    clock, seconds = _Clock(), _keep_alive(call)
    served = await call.load()
    if seconds is not None:
        call.models.keep(served, seconds)
    clock.loaded = time.perf_counter()
    return clock


async def _load_or_unload(call: Call) -> Json:
    """Answers a request that asks for nothing."""
    if unloading := _keep_alive(call) == 0:
        await call.models.unload(call.served)
    else:
        await _load(call)
    reason = "unload" if unloading else "load"
    head = {"model": call.served.name, "created_at": timestamp()}
    return head | {"done": True, "done_reason": reason}


class _Chat(Teller):
    def __init__(self, model: str, clock: _Clock) -> None:
        super().__init__(model)
        self._clock = clock

    def _joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def _calls(self, parts: list[Part]) -> list[Json]:
        calls, every = [], [part for part in self.parts if part.kind == "call"]
        for part in (part for part in parts if part.kind == "call"):
            with suppress(ValueError):  # a limit has cut it short, which `done_reason` says
                function = {"name": part.name, "arguments": json.loads(part.text)}
                calls.append({"id": part.id, "function": {"index": every.index(part)} | function})
        return calls

    def said(self, text: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | more}

    def _item(self, text: str, logprobs: list[Logprob], **more: object) -> Json:
        said = self.said(text, {name: value for name, value in more.items() if value})
        item = {"model": self.model, "created_at": timestamp()} | said | {"done": False}
        return item | ({"logprobs": answer_logprobs(logprobs)} if logprobs else {})

    def last(self) -> Json:
        usage = self.end.usage
        return self._clock.durations() | {
            "done": True,
            "done_reason": "length" if self.end.finish_reason == "length" else "stop",
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(usage.first_token_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(usage.decode_seconds),
        }

    def grown(self, part: Part, text: str, logprobs: list[Logprob]) -> Iterator[Json]:
        if part.kind != "call":
            yield (
                self._item(text, logprobs)
                if part.kind == "text"
                else self._item("", [], thinking=text)
            )

    def closed(self, part: Part) -> Iterator[Json]:
        if calls := self._calls([part]):
            yield self._item("", [], tool_calls=calls)

    def ended(self) -> Iterator[Json]:
        yield self._item("", self.logprobs) | self.last()

    def whole(self) -> Json:
        logprobs = [each for part in self.parts for each in part.logprobs] + self.logprobs
        more = {"thinking": self._joined("reasoning"), "tool_calls": self._calls(self.parts)}
        return self._item(self._joined("text"), logprobs, **more) | self.last()


class _Generation(_Chat):
    def __init__(
        self, model: str, clock: _Clock, tokenizer: Tokenizer, context: list[int] | None
    ) -> None:
        super().__init__(model, clock)
        self._tokenizer, self._context = tokenizer, context

    def said(self, text: str, more: Json) -> Json:
        return {"response": text} | more

    def last(self) -> Json:
        if self._context is None:
            return super().last()
        answer = context_of([self._joined("text")], self._tokenizer)
        return super().last() | {"context": self._context + answer}


@protocol.route("POST", "/api/chat", loads=False)
async def chat(call: Call) -> Response:
    if not call.body.get("messages", list):
        return await _load_or_unload(call) | {"message": {"role": "assistant", "content": ""}}
    clock, streamed = await _load(call), call.body.get("stream", bool, True)
    request = await call.run(chat_request, call.body, call.served.model)
    replies = await call.generate(request, streamed=streamed)
    return await _Chat(replies.model, clock).respond(call, replies, streamed)


@protocol.route("POST", "/api/generate", loads=False)
async def generate(call: Call) -> Response:
    if not any(call.body.fields.get(name) for name in ("prompt", "suffix", "images")):
        return await _load_or_unload(call) | {"response": ""}
    clock, streamed = await _load(call), call.body.get("stream", bool, True)
    request, texts = await call.run(generate_request, call.body, model := call.served.model)
    replies = await call.generate(request, streamed=streamed)
    context = await call.run(context_of, texts, model.tokenizer) if texts else None
    teller = _Generation(replies.model, clock, model.tokenizer, context)
    return await teller.respond(call, replies, streamed)


@protocol.route("POST", "/api/embed", loads=False)
async def embed(call: Call) -> Response:
    body, given = call.body, call.body.fields.get("input")
    if given in (None, "", []):
        return {"model": (await _load_or_unload(call))["model"], "embeddings": []}
    texts = listed(body, "input", given if isinstance(given, list) else [given])
    if not all(isinstance(text, str) for text in texts):
        raise invalid("input", "give a string, or a list of strings")
    truncate = body.get("truncate", bool, True)
    dimensions = body.count("dimensions", 0, INT32_MAX) or None
    clock = await _load(call)
    work = partial(call.served.model.encoder.embed, texts, truncate=truncate, normalize=True)
    vectors, tokens = await on_thread(partial(work, dimensions=dimensions))
    head = {"model": call.served.name, "prompt_eval_count": tokens} | clock.durations()
    return Content(await call.run(lambda: encoded(head | {"embeddings": vectors.tolist()})))


@protocol.route("POST", "/api/embeddings", loads=False)
async def embeddings(call: Call) -> Response:
    if not (text := call.body.get("prompt", str)):
        await _load_or_unload(call)
        return {"embedding": []}
    await _load(call)
    vectors, _ = await on_thread(partial(call.served.model.encoder.embed, [text], normalize=False))
    return {"embedding": vectors[0].tolist()}


@protocol.route("GET", "/api/tags")
async def tags(call: Call) -> Response:
    offered = call.models.listed
    return {"models": await call.run(lambda: [card(served) for served in offered])}


@protocol.route("GET", "/api/ps")
async def ps(call: Call) -> Response:
    states = [(served, running(served)) for served in call.models.loaded]
    return {"models": await call.run(lambda: [card(served) | state for served, state in states])}


@protocol.route("POST", "/api/show", loads=False)
async def show(call: Call) -> Response:
    served = call.models.find(call.body.get("model", str) or call.body.get("name", str))
    with naming(served.path, served.name):
        return await call.run(description, served)


@protocol.route("GET", "/api/version")
async def version(call: Call) -> Response:
    return {"version": _VERSION}


@protocol.route("GET", "/", public=True)
async def root(call: Call) -> Response:
    """Clients look for these words."""
    return Content(b"Ollama is running", "text/plain; charset=utf-8")


def _refusing(path: str, cure: str) -> Handler:
    async def refuse(call: Call) -> Response:
        raise not_offered(path, cure)

    return refuse


for (_method, _path), _cure in _INSTEAD.items():
    protocol.route(_method, _path, loads=False)(_refusing(_path, _cure))

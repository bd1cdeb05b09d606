"""OpenAI's chat completions, text completions and list of models."""

import time
from collections.abc import AsyncGenerator

from atomic.serve.body import Json, encoded
from atomic.serve.protocol import Call, Content, Protocol, Replies, Response
from atomic.serve.protocols.openai.completions import ChatCompletion, Completion, TextCompletion

_STARTED = int(time.time())

protocol = Protocol()


async def _chunks(completion: Completion, replies: Replies) -> AsyncGenerator[Json, None]:
    for chunk in completion.opening(replies.model):
        yield chunk
    async for step in replies.steps:
        for chunk in completion.chunks(replies.model, step):
            yield chunk


async def _complete(call: Call, kind: type[Completion]) -> Response:
    model = call.served.model
    completion = await call.run(kind, call.body, model.tokenizer, model.engine.longest)
    replies = await call.generate_or_relay(*completion.requests, streamed=completion.streamed)
    if not isinstance(replies, Replies):
        return await replies.answer(call.body.fields, call.served.name, private=bool(call.owner))
    if completion.streamed:
        return _chunks(completion, replies)
    events = await replies.all()
    return await call.run(lambda: Content(encoded(completion.response(replies.model, events))))


@protocol.route("POST", "/v1/chat/completions")
async def chat(call: Call) -> Response:
    return await _complete(call, ChatCompletion)


@protocol.route("POST", "/v1/completions")
async def text(call: Call) -> Response:
    return await _complete(call, TextCompletion)


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "atomic"}


@protocol.route("GET", "/v1/models")
async def models(call: Call) -> Response:
    return {"object": "list", "data": [_card(served.name) for served in call.models.listed]}


@protocol.route("GET", "/v1/models/{name:path}")
async def model(call: Call) -> Response:
    return _card(call.models.find(call.path["name"]).name)

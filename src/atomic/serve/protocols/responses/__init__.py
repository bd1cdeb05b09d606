"""OpenAI's Responses."""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, partial
from itertools import count

from atomic.generation import Request
from atomic.serve.body import Body, Json, encoded
from atomic.serve.failures import Refusal
from atomic.serve.protocol import NAMED_EVENTS, Call, Content, Protocol, Response
from atomic.serve.protocols.responses.output import Output, response_id_of
from atomic.serve.protocols.responses.requests import request_in
from atomic.serve.protocols.responses.store import Store

_MOST_REFERRED = 8 << 20  # bytes of the items that references stand for

_store = Store()
# Each request's task numbers its events as they are written, so that an error gets the next.
_numbers: ContextVar[Iterator[int]] = ContextVar("numbers")


def _frame(item: Json) -> bytes:
    """OpenAI documents an error's fields at the top, and its clients look for them in `error`."""
    event = item if "type" in item else item["error"] | item | {"type": "error"}
    return NAMED_EVENTS.frame(event | {"sequence_number": next(_numbers.get())})


protocol = Protocol(framing=NAMED_EVENTS._replace(frame=_frame))


def _missing(param: str) -> Refusal:
    message = (
        f"{param}: no such response is stored for this API key, and only the latest are kept; "
        "send the whole conversation as `input`"
    )
    if param == "previous_response_id":
        return Refusal(400, message, "previous_response_not_found", param)
    return Refusal(404, message, "not_found", param)


def _stored(call: Call, name: str, param: str) -> tuple[Json, list[Json]]:
    if not (found := _store.find(call.owner, name)):
        raise _missing(param)
    return found


def _inputs(call: Call) -> list[Body]:
    """Returns the items of `input`, each reference replaced by the stored item."""
    if isinstance(text := call.body.fields.get("input"), str):
        return [Body({"role": "user", "content": text})]
    items, size = call.body.parts("input"), 0
    outputs = cache(lambda name: {i["id"]: i for i in _stored(call, name, "input")[0]["output"]})
    for index, item in enumerate(items):
        if item.get("type", str) == "item_reference" or item.fields.keys() == {"id"}:
            name = item.require("id", str)
            if not (found := outputs(response_id_of(name)).get(name)):
                raise _missing("input")
            if (size := size + len(encoded(found))) > _MOST_REFERRED:
                raise call.body.invalid("input", "its references are too long; leave some out")
            items[index] = Body(found)
    return items


def _conversation(call: Call) -> tuple[Request, list[Json]]:
    items = _inputs(call)
    if previous := call.body.get("previous_response_id", str):
        response, inputs = _stored(call, previous, "previous_response_id")
        items[:0] = map(Body, inputs + response["output"])
    return request_in(call.body, items), [item.fields for item in items]


@protocol.route("POST", "/v1/responses")
async def create(call: Call) -> Response:
    request, inputs = await call.run(_conversation, call)
    streamed = call.body.get("stream", bool, False)
    replies = await call.generate(request, streamed=streamed)
    _numbers.set(count())
    output = Output(replies.model, call.body, partial(_store.keep, call.owner, inputs=inputs))
    return await output.respond(call, replies, streamed)


@protocol.route("POST", "/v1/responses/input_tokens")
async def input_tokens(call: Call) -> Response:
    request, _ = await call.run(_conversation, call)
    return {"object": "response.input_tokens", "input_tokens": await call.count(request)}


@protocol.route("GET", "/v1/responses/{id}")
async def retrieve(call: Call) -> Response:
    if call.query.get("stream") == "true":
        raise call.body.invalid("stream", "a stored response comes whole; leave it out")
    return await call.run(lambda: Content(encoded(_stored(call, call.path["id"], "id")[0])))


@protocol.route("DELETE", "/v1/responses/{id}")
async def delete(call: Call) -> Response:
    if not _store.drop(call.owner, call.path["id"]):
        raise _missing("id")
    return {"id": call.path["id"], "object": "response", "deleted": True}

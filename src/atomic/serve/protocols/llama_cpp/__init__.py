"""llama.cpp's own routes."""

from collections.abc import AsyncGenerator
from contextlib import suppress

from atomic import __version__
from atomic.generation import Request
from atomic.serve.body import Body, Json, encoded
from atomic.serve.failures import Refusal, error_body
from atomic.serve.protocol import SERVER_SENT_EVENTS, Call, Content, Protocol, Replies, Response
from atomic.serve.protocols.llama_cpp.completion import Completion, settings_of
from atomic.text import Tokenizer

_LONGEST_IN_PIECES = 250_000  # characters; each piece takes some 300 bytes of memory

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def _error_body(refusal: Refusal) -> Json:
    error = error_body(refusal)["error"]
    kind = "exceed_context_size_error" if refusal.code == "context_length_exceeded" else None
    kind = kind or _ERRORS.get(refusal.status, error["type"])
    return {"error": error | {"code": refusal.status, "type": kind}}


protocol = Protocol(_error_body, SERVER_SENT_EVENTS._replace(ending=b""))


async def _items(completion: Completion, replies: Replies) -> AsyncGenerator[Json, None]:
    async for step in replies.steps:
        for item in completion.results(replies.model, step):
            yield item


async def _complete(call: Call, infill: bool) -> Response:
    completion = await call.run(Completion, call.body, call.served.model, infill)
    replies = await call.generate_or_prefill(*completion.requests, streamed=completion.streamed)
    if completion.streamed:
        return _items(completion, replies)
    results = await call.run(completion.results, replies.model, await replies.all())
    return Content(await call.run(encoded, results if len(results) > 1 else results[0]))


@protocol.route("POST", "/completion")
@protocol.route("POST", "/completions")
async def completion(call: Call) -> Response:
    return await _complete(call, infill=False)


@protocol.route("POST", "/infill")
async def infill(call: Call) -> Response:
    return await _complete(call, infill=True)


@protocol.route("GET", "/props")
async def props(call: Call) -> Response:
    served = await call.load(call.models.find(call.query.get("model")))
    model, vocabulary = served.model, served.model.tokenizer.vocabulary
    settings = settings_of(model.preparer.params(Request()))
    return {
        "default_generation_settings": {"params": settings, "n_ctx": model.engine.longest},
        "total_slots": model.scheduler.slots,
        "model_alias": served.name,
        "model_path": served.path.name,  # the folders are none of a client's business
        "chat_template": model.chat_format.source,
        "bos_token": "" if vocabulary.bos is None else vocabulary.tokens[vocabulary.bos],
        "eos_token": "" if vocabulary.eos is None else vocabulary.tokens[vocabulary.eos],
        "modalities": {"vision": False, "audio": False},
        "build_info": f"atomic-{__version__}",
        "is_sleeping": False,
    }


def _piece(data: bytes) -> str | list[int]:
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


def _tokenized(body: Body, tokenizer: Tokenizer) -> Content:
    text, with_pieces = body.require("content", str), body.get("with_pieces", bool)
    if with_pieces and len(text) > _LONGEST_IN_PIECES:
        raise body.invalid(
            "content", f"with pieces, send at most {_LONGEST_IN_PIECES:,} characters"
        )
    ids = tokenizer.encode(text, special=body.get("parse_special", bool, True))
    if body.get("add_special", bool):
        ids = tokenizer.vocabulary.with_bos(ids)
    pieces = ({"id": each, "piece": _piece(tokenizer.bytes_of(each))} for each in ids)
    return Content(encoded({"tokens": list(pieces) if with_pieces else ids}))


@protocol.route("POST", "/tokenize")
async def tokenize(call: Call) -> Response:
    return await call.run(_tokenized, call.body, call.served.model.tokenizer)


@protocol.route("POST", "/detokenize")
async def detokenize(call: Call) -> Response:
    tokens = call.body.require("tokens", list)
    return {"content": await call.run(call.served.model.tokenizer.decode, tokens)}

"""The HTTP application."""

import asyncio
import time
from contextlib import suppress

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from atomic.serve import bodies
from atomic.serve.access import Access
from atomic.serve.bodies import EventStream, Whole
from atomic.serve.choices import Json
from atomic.serve.completions import CHAT, TEXT
from atomic.serve.failures import Refusal, not_offered
from atomic.serve.gate import Gate
from atomic.serve.requests import Detokenize, Tokenize, invalid
from atomic.serve.service import Service
from atomic.text.tokenizer import Tokenizer

# Parts of OpenAI's and llama.cpp's interfaces, by the first word of the path after /v1.
_NOT_OFFERED = {
    *("embeddings", "embedding", "rerank", "reranking", "infill", "responses", "messages"),
    *("audio", "images", "videos", "realtime", "moderations", "files", "uploads", "batches"),
    *("fine_tuning", "assistants", "threads", "vector_stores", "conversations"),
}

_LONGEST_IN_PIECES = 250_000  # characters; each piece takes some 300 bytes of memory

_router = APIRouter()
_STARTED = int(time.time())


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _body(request: Request) -> Json:
    return await asyncio.to_thread(bodies.parse, request.state.data)


async def _response(request: Request, url: str, body: Json) -> Json:
    ((response,),) = [step async for step in _service(request).answer(url, body)]
    return response


@_router.post(CHAT)
@_router.post(TEXT)
async def _complete(request: Request) -> Response:
    url, body = request.scope["path"], await _body(request)
    if body.get("stream"):
        return EventStream(_service(request).answer(url, body))
    return Whole(await _response(request, url, body))


@_router.post("/generate")
async def _generate(request: Request) -> Response:
    body = await _body(request)
    if body.get("stream") or body.get("n") not in (None, 1):
        raise not_offered("`stream` or `n` on /generate", f"use {TEXT}")
    if not isinstance(body.get("prompt"), str):
        raise invalid("prompt", "give the text to continue, as a string")
    response = await _response(request, TEXT, body)
    parts = response | response["choices"][0]
    return Whole({key: parts[key] for key in ("text", "finish_reason", "model", "usage")})


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    data = tokenizer.bytes_of(token)
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


@_router.post("/tokenize")
def _tokenize(request: Request) -> Response:
    asked = Tokenize.of(bodies.parse(request.state.data))
    if asked.with_pieces and len(asked.content) > _LONGEST_IN_PIECES:
        raise invalid("content", f"with pieces, send {_LONGEST_IN_PIECES:,} characters at most")
    tokenizer = _service(request).served.model.tokenizer
    ids = tokenizer.encode(asked.content, special=asked.parse_special)
    if asked.add_special:
        ids = tokenizer.vocabulary.with_bos(ids)
    if asked.with_pieces:
        return Whole({"tokens": [{"id": each, "piece": _piece(tokenizer, each)} for each in ids]})
    return Whole({"tokens": ids})


@_router.post("/detokenize")
def _detokenize(request: Request) -> Response:
    asked = Detokenize.of(bodies.parse(request.state.data))
    return Whole({"content": _service(request).served.model.tokenizer.decode(asked.tokens)})


def _card(request: Request) -> Json:
    name = _service(request).served.name
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "atomic"}


@_router.get("/v1/models")
async def _models(request: Request) -> Response:
    return Whole({"object": "list", "data": [_card(request)]})


@_router.get("/v1/models/{name:path}")
async def _model(request: Request) -> Response:
    return Whole(_card(request))


@_router.api_route("/health", methods=["GET", "HEAD"])
async def _health() -> Response:
    return Whole({"status": "ok"})


@_router.get("/metrics")
async def _metrics(request: Request) -> Response:
    text = generate_latest(_service(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    word = request.scope["path"].removeprefix("/v1").strip("/").partition("/")[0]
    if word in _NOT_OFFERED:
        raise not_offered(word, f"it generates text, at {CHAT}")
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow")
        response = bodies.failure(Refusal(405, f"this route takes {allowed}"))
        response.headers.update(error.headers or {})
        return response
    raise Refusal(404, "there is no such route; an OpenAI client's base URL ends in /v1")


def application(service: Service, access: Access) -> FastAPI:
    # No /docs, whose pages would load scripts from another site.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_router)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Gate, access, service.metrics)
    if access.origins:  # outside the gate: a browser asks leave without the key
        app.add_middleware(
            CORSMiddleware, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app

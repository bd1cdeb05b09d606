"""OpenAI's /v1/embeddings, and /v1/rerank in the form of Jina, Cohere and llama.cpp."""

import asyncio
import base64
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from atomic.errors import INT32_MAX
from atomic.generation import Results
from atomic.serve.body import Body, Json, encoded
from atomic.serve.protocol import Call, Content, Protocol, Response

_MOST_TEXTS = 2048  # in a request, as with OpenAI
_NOT_SUPPORTED = (
    "max_tokens_per_doc",
    "max_chunks_per_doc",
    "rank_fields",
    "truncate_prompt_tokens",
)

protocol = Protocol()


async def on_thread(work: Callable[..., Results]) -> Results:
    """Calls an encoder's `embed` or `rerank`, and stops it if the client leaves."""
    left = threading.Event()
    try:
        return await asyncio.to_thread(work, cancelled=left.is_set)
    finally:
        left.set()


def listed(body: Body, name: str, items: list[Any]) -> list[Any]:
    if len(items) > _MOST_TEXTS:
        raise body.invalid(name, f"it has {len(items):,} texts; send at most {_MOST_TEXTS:,}")
    return items


def _truncates(body: Body) -> bool:
    for name in _NOT_SUPPORTED:
        if body.fields.get(name) is not None:
            raise body.invalid(name, 'it is not supported; leave it out, or set "truncate"')
    return body.get("truncate", bool, False)


def _usage(results: Results) -> Json:
    return {"prompt_tokens": results.tokens, "total_tokens": results.tokens}


def _vectors(model: str, results: Results, form: str | None) -> Content:
    vectors = (
        base64.b64encode(vector.astype("<f4").tobytes()).decode()
        if form == "base64"
        else vector.tolist()
        for vector in results.values
    )
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    response = {"object": "list", "data": data, "model": model, "usage": _usage(results)}
    return Content(encoded(response))


@protocol.route("POST", "/embeddings")
@protocol.route("POST", "/v1/embeddings")
async def embeddings(call: Call) -> Response:
    body, given = call.body, call.body.fields.get("input")
    if not isinstance(given, str | list) or given == []:
        raise body.invalid("input", "give a string, token ids, or a list of either")
    is_one = isinstance(given, str) or type(given[0]) is int
    form = body.choice("encoding_format", "float", "base64")
    model, items = call.served.model, [given] if is_one else listed(body, "input", list(given))
    encoder = model.encoder
    if not all(encoder.is_framed(item) for item in items if type(item) is list and item):
        raise body.invalid(
            "input",
            "these token ids lack this model's special tokens, so they may be another tokenizer's; "
            "send strings (in LangChain, set check_embedding_ctx_length=False)",
        )
    work = partial(
        encoder.embed,
        items,
        truncate=_truncates(body),
        dimensions=body.count("dimensions", 1, INT32_MAX),
        normalize=body.get("normalize", bool),
    )
    return await call.run(_vectors, call.served.name, await on_thread(work), form)


def _ranking(model: str, results: Results, top: int | None, shown: list[str] | None) -> Content:
    scores = results.values.tolist()
    ranked: list[Json] = [
        {"index": i, "relevance_score": scores[i]}
        | ({"document": {"text": shown[i]}} if shown else {})
        for i in sorted(range(len(scores)), key=lambda i: -scores[i])[:top]
    ]
    response = {"object": "list", "results": ranked, "model": model, "usage": _usage(results)}
    return Content(encoded(response))


@protocol.route("POST", "/rerank")
@protocol.route("POST", "/v1/rerank")
@protocol.route("POST", "/v2/rerank")
async def rerank(call: Call) -> Response:
    body, model = call.body, call.served.model
    model.engine.plan.require_task("rerank")
    query, given = body.require("query", str), body.require("documents", list)
    documents: list[Any] = [
        each.get("text") if type(each) is dict else each
        for each in listed(body, "documents", given)
    ]
    top, shows = body.count("top_n", 1, INT32_MAX), body.get("return_documents", bool, False)
    work = partial(model.encoder.rerank, query, documents, truncate=_truncates(body))
    results = await on_thread(work)
    return await call.run(_ranking, call.served.name, results, top, documents if shows else None)

"""Atomic's own /generate: one plain continuation, in a flat response."""

from atomic.serve.failures import not_offered
from atomic.serve.protocol import Call, Protocol, Response
from atomic.serve.protocols.openai.completions import TextCompletion

protocol = Protocol()


@protocol.route("POST", "/generate")
async def generate(call: Call) -> Response:
    if call.body.fields.get("stream") or call.body.fields.get("n") not in (None, 1):
        raise not_offered("`stream` or `n` on /generate", "use /v1/completions")
    call.body.require("prompt", str)
    model = call.served.model
    completion = await call.run(TextCompletion, call.body, model.tokenizer, model.engine.longest)
    replies = await call.generate(*completion.requests)
    whole = await call.run(completion.response, replies.model, await replies.all())
    parts = whole | whole["choices"][0]
    keys = ("text", "finish_reason", "model", "usage", "logprobs")
    return {key: parts[key] for key in keys if parts[key] is not None}

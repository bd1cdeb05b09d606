"""Anthropic's Messages."""

import base64
import json
import uuid
from collections.abc import Iterator
from contextlib import suppress

from atomic.generation import End, Logprob, Progress, Usage
from atomic.serve.body import Json
from atomic.serve.failures import Refusal
from atomic.serve.protocol import NAMED_EVENTS, Call, Protocol, Response, Step
from atomic.serve.protocols.anthropic.requests import SIGNATURE, request_in
from atomic.serve.protocols.parts import Part, Teller

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    501: "invalid_request_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _error_body(refusal: Refusal) -> Json:
    other = "api_error" if refusal.status >= 500 else "invalid_request_error"
    # Agents shorten their conversation when they read these words.
    start = "prompt is too long: " * (refusal.code == "context_length_exceeded")
    error = {"type": _ERRORS.get(refusal.status, other), "message": f"{start}{refusal}"}
    return {"type": "error", "error": error}


protocol = Protocol(_error_body, NAMED_EVENTS)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


class _Message(Teller):
    def __init__(self, model: str, shows_thinking: bool) -> None:
        super().__init__(model)
        self._shows_thinking = shows_thinking

    def _signature(self, part: Part) -> str:
        hidden = "" if self._shows_thinking else part.text
        return SIGNATURE + base64.b64encode(hidden.encode()).decode()

    def _block(self, part: Part) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            shown = part.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": shown, "signature": self._signature(part)}
        arguments = {}
        with suppress(ValueError):  # they are yet to come, or a limit has cut them short
            arguments = json.loads(part.text)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}

    def _stop(self) -> Json:
        end = self.end
        if end.finish_reason == "length":
            reason = "model_context_window_exceeded" if end.cause == "context" else "max_tokens"
        elif end.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if end.stop_string else "end_turn"
        sequence = end.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self._block(part) for part in self.parts],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _delta(self, part: Part, kind: str, name: str, text: str) -> Json:
        delta = {"type": kind, name: text}
        return {"type": "content_block_delta", "index": part.index, "delta": delta}

    def begun(self, step: Step) -> Iterator[Json]:
        first = step[0][1]
        usage = Usage(first.total if isinstance(first, Progress) else 0)
        message = self._message(first.usage if isinstance(first, End) else usage)
        yield {"type": "message_start", "message": message}

    def waiting(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def opened(self, part: Part) -> Iterator[Json]:
        block = self._block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": part.index, "content_block": block}

    def grown(self, part: Part, text: str, logprobs: list[Logprob]) -> Iterator[Json]:
        if part.kind != "reasoning" or self._shows_thinking:
            yield self._delta(part, *_DELTAS[part.kind], text)

    def closed(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            yield self._delta(part, "signature_delta", "signature", self._signature(part))
        yield {"type": "content_block_stop", "index": part.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": _usage(self.end.usage)}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message(self.end.usage) | self._stop()


@protocol.route("POST", "/v1/messages")
async def messages(call: Call) -> Response:
    request, streamed = await call.run(request_in, call.body), call.body.get("stream", bool, False)
    shows_thinking = call.body.part("thinking").get("display", str) != "omitted"
    replies = await call.generate_or_prefill(request, streamed=streamed)
    return await _Message(replies.model, shows_thinking).respond(call, replies, streamed)


@protocol.route("POST", "/v1/messages/count_tokens")
async def count_tokens(call: Call) -> Response:
    return {"input_tokens": await call.count(await call.run(request_in, call.body))}

"""From a reply's parts to a response of OpenAI's, and to the events that build one."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from atomic.errors import AtomicError
from atomic.generation import Logprob
from atomic.serve.body import Body, Json
from atomic.serve.failures import refusal_of
from atomic.serve.protocol import Replies
from atomic.serve.protocols.openai.completions import answer_logprobs
from atomic.serve.protocols.parts import Part, Teller

# The fields of a request that its response repeats, with their defaults.
# fmt: off
_REPEATED: Json = {
    "instructions": None, "previous_response_id": None, "max_output_tokens": None,
    "temperature": None, "top_p": None, "top_logprobs": 0, "tools": [], "tool_choice": "auto",
    "parallel_tool_calls": True, "reasoning": None, "text": {"format": {"type": "text"}},
    "metadata": {}, "store": True, "user": None,
}
# fmt: on
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class Output(Teller):
    def __init__(self, model: str, body: Body, keep: Callable[[Json], bool]) -> None:
        """`keep` stores the finished response, and returns whether it could."""
        super().__init__(model)
        self._key, self._keep = uuid.uuid4().hex, keep
        reasoning = body.part("reasoning").fields
        # Many clients show a summary alone, so one that asks for it gets the scratchpad there.
        self._as_summary = bool(reasoning.get("summary") or reasoning.get("generate_summary"))
        self._namespaced = {
            f"{space.fields['name']}.{tool['name']}": {
                "namespace": space.fields["name"],
                "name": tool["name"],
            }
            for space in body.parts("tools")
            if space.fields["type"] == "namespace"
            for tool in space.get("tools", list, [])
        }
        for name, kind in {"store": bool, "metadata": dict, "user": str}.items():
            body.get(name, kind)  # nothing else checks these
        given = {name: body.fields[name] for name in _REPEATED if body.fields.get(name) is not None}
        self._response = _REPEATED | given
        self._response |= {"id": f"resp_{self._key}", "object": "response", "model": model}
        self._response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= {"error": None, "incomplete_details": None, "usage": None}
        self._response |= {"truncation": "disabled", "background": False}

    def _id(self, part: Part) -> str:
        return f"{_PREFIXES[part.kind]}_{self._key}_{part.index}"

    def _content(self, part: Part) -> Json:
        if part.kind == "reasoning":
            kind = "summary_text" if self._as_summary else "reasoning_text"
            return {"type": kind, "text": part.text}
        logprobs = answer_logprobs(part.logprobs)
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}

    def _item(self, part: Part, done: bool = True) -> Json:
        status = "in_progress" if not done else "completed" if part.whole else "incomplete"
        item: Json = {"id": self._id(part), "status": status}
        if part.kind == "call":
            item |= {"type": "function_call", "call_id": part.id, "arguments": part.text}
            return item | self._namespaced.get(part.name, {"name": part.name})
        contents = [self._content(part)] * done
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": contents}
        place = "summary" if self._as_summary else "content"
        return item | {"type": "reasoning", "summary": [], place: contents}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", **fields}

    def _within(self, part: Part, of_part: bool, verb: str, /, **fields: object) -> Json:
        """Returns an event about an item's one content part, or about the text of that."""
        if part.kind == "call":
            kind = "function_call_arguments"
        elif part.kind == "reasoning" and self._as_summary:
            kind, fields["summary_index"] = f"reasoning_summary_{'part' if of_part else 'text'}", 0
        else:
            text = "output_text" if part.kind == "text" else "reasoning_text"
            kind, fields["content_index"] = "content_part" if of_part else text, 0
        place = {"item_id": self._id(part), "output_index": part.index}
        return self._event(f"{kind}.{verb}", **place, **fields)

    def waiting(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response)

    def opened(self, part: Part) -> Iterator[Json]:
        item = self._item(part, done=False)
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._within(part, True, "added", part=self._content(part))

    def grown(self, part: Part, text: str, logprobs: list[Logprob]) -> Iterator[Json]:
        more = {"logprobs": answer_logprobs(logprobs)} if part.kind == "text" else {}
        yield self._within(part, False, "delta", delta=text, **more)

    def closed(self, part: Part) -> Iterator[Json]:
        item = self._item(part)
        if part.kind == "call":
            yield self._within(part, False, "done", name=item["name"], arguments=part.text)
        else:
            content = self._content(part)
            more = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._within(part, False, "done", **more)
            yield self._within(part, True, "done", part=content)
        yield self._event("output_item.done", output_index=part.index, item=item)

    def ended(self) -> Iterator[Json]:
        usage, cut = self.end.usage, self.end.finish_reason == "length"
        self._response = response = self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(part) for part in self.parts],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        response["store"] = response["store"] and self._keep(response)
        yield self._event(str(response["status"]), response=response)

    def whole(self) -> Json:
        return self._response

    async def stream(self, replies: Replies) -> AsyncGenerator[Json, None]:
        yield self._event("created", response=self._response)
        yield next(self.waiting())
        try:
            async with aclosing(super().stream(replies)) as items:
                async for item in items:
                    yield item
        except AtomicError as error:
            problem = {"code": "server_error", "message": str(refusal_of(error))}
            failed = self._response | {"status": "failed", "error": problem}
            yield self._event("failed", response=failed)
            raise

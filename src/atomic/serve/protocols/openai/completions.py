"""From events to OpenAI's responses and chunks. Batch jobs use these too."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator

from atomic.generation import End, Event, Logprob, Reasoning, Request, Text, ToolCallDelta
from atomic.serve.body import Body, Json
from atomic.serve.protocol import Step
from atomic.serve.protocols.openai.requests import chat_request, text_requests
from atomic.text import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's log of zero; JSON has no infinity


def _joined(events: list[Event], kind: type[Text | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def logprob_entry(logprob: Logprob) -> Json:
    value = max(_IMPOSSIBLE, logprob.logprob)
    return {"token": logprob.token, "logprob": value, "bytes": list(logprob.bytes)}


def answer_logprobs(events: Iterable[Event]) -> list[Json]:
    return [
        logprob_entry(event) | {"top_logprobs": list(map(logprob_entry, event.top))}
        for event in events
        if isinstance(event, Logprob) and event.in_answer
    ]


class Completion(ABC):
    """Translates one body. Submit its `requests`; their events go to `response` or `chunks`."""

    requests: list[Request]
    _names: tuple[str, str, str]  # the start of the id, and the `object` of a response and a chunk

    def __init__(self, body: Body, tokenizer: Tokenizer, longest: int | None = None) -> None:
        self.streamed = body.get("stream", bool, False)
        self._with_usage = body.part("stream_options").get("include_usage", bool)
        self._id, self._created = f"{self._names[0]}-{uuid.uuid4().hex}", int(time.time())
        self._ends: dict[int, End] = {}

    @abstractmethod
    def _whole(self, index: int, events: list[Event]) -> Json:
        """Returns a choice of the response."""

    @abstractmethod
    def _pieces(self, index: int, events: list[Event]) -> Iterator[Json]:
        """Yields a choice for each chunk."""

    def _choice(self, index: int, content: Json, logprobs: Json, last: bool = True) -> Json:
        end = self._ends.get(index) if last else None
        return {
            "index": index,
            **content,
            "logprobs": None if self.requests[0].logprobs is None else logprobs,
            "finish_reason": end and end.finish_reason,
        }

    def _by_choice(self, step: Step) -> list[tuple[int, list[Event]]]:
        events: dict[int, list[Event]] = {}
        for index, event in step:
            events.setdefault(index, []).append(event)
            if isinstance(event, End):
                self._ends[index] = event
        return sorted(events.items())

    def _usage(self) -> Json:
        replies = [end.usage for _, end in sorted(self._ends.items())]
        prompts = replies[:: self.requests[0].n]
        read = sum(usage.prompt_tokens for usage in prompts)
        made = sum(usage.completion_tokens for usage in replies)
        thought = sum(usage.reasoning_tokens for usage in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def _object(self, kind: str, model: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": model}
        return head | {"choices": choices}

    def _chunk(self, model: str, *choices: Json) -> Json:
        usage = {"usage": None} if self._with_usage else {}
        return self._object(self._names[2], model, list(choices)) | usage

    def response(self, model: str, events: Step) -> Json:
        choices = [self._whole(*each) for each in self._by_choice(events)]
        return self._object(self._names[1], model, choices) | {"usage": self._usage()}

    def opening(self, model: str) -> list[Json]:
        """Returns the chunks that need no token, so that the stream begins at once."""
        indices = range(len(self.requests) * self.requests[0].n)
        return [self._chunk(model, piece) for i in indices for piece in self._pieces(i, [])]

    def chunks(self, model: str, step: Step) -> list[Json]:
        pieces = (piece for each in self._by_choice(step) for piece in self._pieces(*each))
        chunks = [self._chunk(model, piece) for piece in pieces]
        if self._with_usage and len(self._ends) == len(self.requests) * self.requests[0].n:
            chunks.append(self._chunk(model) | {"usage": self._usage()})
        return chunks


class TextCompletion(Completion):
    _names = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body, tokenizer: Tokenizer, longest: int | None = None) -> None:
        super().__init__(body, tokenizer)
        self.requests = text_requests(body, tokenizer, longest)
        echoed = [r.prompt or "" for r in self.requests if body.get("echo", bool)]
        texts = [each if isinstance(each, str) else tokenizer.decode(each) for each in echoed]
        self._echoes = dict(enumerate(text for text in texts for _ in range(self.requests[0].n)))
        self._offsets = Counter[int]()

    def _whole(self, index: int, events: list[Event]) -> Json:
        tokens, offsets = [event for event in events if isinstance(event, Logprob)], []
        for each in tokens:
            offsets.append(self._offsets[index])
            # Continuation bytes start no character.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.bytes)
        table = {
            "tokens": [each.token for each in tokens],
            "token_logprobs": [max(_IMPOSSIBLE, each.logprob) for each in tokens],
            "top_logprobs": [
                {other.token: max(_IMPOSSIBLE, other.logprob) for other in (*each.top, each)}
                for each in tokens
            ],
            "text_offset": offsets,
        }
        text = self._echoes.pop(index, "") + _joined(events, Text)
        return self._choice(index, {"text": text}, table)

    def _pieces(self, index: int, events: list[Event]) -> Iterator[Json]:
        choice = self._whole(index, events)
        if choice["text"] or any(isinstance(event, End | Logprob) for event in events):
            yield choice


class ChatCompletion(Completion):
    _names = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, tokenizer: Tokenizer, longest: int | None = None) -> None:
        super().__init__(body, tokenizer)
        self.requests = [chat_request(body)]
        self._begun: set[int] = set()

    def _delta(self, events: list[Event]) -> Json:
        calls: dict[int, Json] = {}
        for event in events:
            if isinstance(event, ToolCallDelta):
                blank = {"index": event.index, "function": {"arguments": ""}}
                call = calls.setdefault(event.index, blank)
                if event.name is not None:
                    call |= {"id": event.id, "type": "function"}
                    call["function"]["name"] = event.name
                call["function"]["arguments"] += event.arguments
        delta = {
            "reasoning_content": _joined(events, Reasoning),
            "content": _joined(events, Text),
            "tool_calls": list(calls.values()),
        }
        return {name: value for name, value in delta.items() if value}

    def _whole(self, index: int, events: list[Event]) -> Json:
        delta = self._delta(events)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in delta else ""
        message = {"role": "assistant", "content": content, "refusal": None} | delta
        table = {"content": answer_logprobs(events), "refusal": None}
        return self._choice(index, {"message": message}, table)

    def _pieces(self, index: int, events: list[Event]) -> Iterator[Json]:
        def piece(delta: Json, entries: list[Json], last: bool = False) -> Json:
            table = {"content": entries, "refusal": None}
            return self._choice(index, {"delta": delta}, table, last)

        if index not in self._begun:
            self._begun.add(index)
            yield piece({"role": "assistant", "content": ""}, [])
        # Some clients read only one kind of content from a chunk, and none from the last.
        entries = answer_logprobs(events)
        deltas = [{k: v} for k, v in self._delta(events).items()] or [{}] * bool(entries)
        yield from (piece(delta, entries if delta is deltas[-1] else []) for delta in deltas)
        if index in self._ends:
            yield piece({}, [], last=True)


BY_URL: dict[str, type[Completion]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
}

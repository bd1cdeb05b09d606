"""One generation as one of a response's `choices`, whole or in steps."""

import uuid
from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING, Any, TypeVar

from atomic.chat import reasoning
from atomic.generation.generation import Generation
from atomic.generation.sampling import Scored
from atomic.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from atomic.chat.tools import CallDelta, ToolUse

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log of zero; JSON has no infinity
_Item = TypeVar("_Item")


def _taken(items: deque[_Item]) -> list[_Item]:
    """Another thread may be appending."""
    return [items.popleft() for _ in range(len(items))]


def finish_reason(generation: Generation) -> str:
    return "stop" if generation.ending in ("turn", "stop") else "length"


class Choice(ABC):
    """Read it either by `step` or by `whole`: both take what the generation has made."""

    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, logprobs: bool
    ) -> None:
        self.generation = generation
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs

    def _spelling(self, token: int) -> str:
        return self._tokenizer.bytes_of(token).decode("utf-8", "backslashreplace")

    def _finish_reason(self) -> str:
        return finish_reason(self.generation)

    def _framed(self, content: Json, logprobs: Json, last: bool) -> Json:
        return {
            "index": self._index,
            **content,
            "logprobs": logprobs if self._logprobs else None,
            "finish_reason": self._finish_reason() if last else None,
        }

    def _take(self) -> tuple[reasoning.Reply, list[Scored]]:
        said, scores = (
            reasoning.join(_taken(self.generation.pieces)),
            _taken(self.generation.scores),
        )
        return said, scores if self._logprobs else []

    @abstractmethod
    def step(self, last: bool) -> list[Json]:
        """The choices of the next chunks, one for each."""

    @abstractmethod
    def whole(self) -> Json: ...


class TextChoice(Choice):
    echo = ""  # goes before the text
    _offset = 0

    def _table(self, scores: list[Scored]) -> Json:
        tokens, offsets = [self._spelling(each.token) for each in scores], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [max(_IMPOSSIBLE, each.logprob) for each in scores],
            "top_logprobs": [
                {
                    self._spelling(token): max(_IMPOSSIBLE, logprob)
                    for token, logprob in (*each.top, (each.token, each.logprob))
                }
                for each in scores
            ],
            "text_offset": offsets,
        }

    def step(self, last: bool) -> list[Json]:
        said, scores = self._take()
        text, self.echo = self.echo + said.text, ""
        if not (text or scores or last):
            return []
        return [self._framed({"text": text}, self._table(scores), last)]

    def whole(self) -> Json:
        return self.step(last=True)[0]


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        logprobs: bool,
        tools: "ToolUse | None",
    ) -> None:
        super().__init__(index, generation, tokenizer, logprobs)
        self._parser = tools.parser() if tools else None
        self._begun = self._called = False

    def _finish_reason(self) -> str:
        called = self._called and self.generation.ending == "turn"
        return "tool_calls" if called else super()._finish_reason()

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling(token),
            "logprob": max(_IMPOSSIBLE, logprob),
            "bytes": list(self._tokenizer.bytes_of(token)),
        }

    def _table(self, scores: list[Scored]) -> Json:
        entries = [
            self._entry(each.token, each.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
            for each in scores
            if not each.thinking and self._spelling(each.token) not in reasoning.TAGS
        ]
        return {"content": entries, "refusal": None}

    def _calls(self, deltas: list["CallDelta"]) -> list[Json]:
        calls: dict[int, Json] = {}
        for delta in deltas:
            call = calls.setdefault(delta.index, {"function": {"arguments": ""}})
            if delta.name is not None:
                call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                call["function"]["name"] = delta.name
            call["function"]["arguments"] += delta.arguments
            self._called = True
        return [{"index": index, **call} for index, call in calls.items()]

    def _delta(self, last: bool) -> tuple[Json, Json]:
        said, scores = self._take()
        parts: list[str | CallDelta] = [said.text]
        if self._parser:
            parts = [*self._parser.push(said.text), *(self._parser.finish() if last else ())]
        delta = {
            "reasoning_content": said.reasoning,
            "content": "".join(part for part in parts if isinstance(part, str)),
            "tool_calls": self._calls([part for part in parts if not isinstance(part, str)]),
        }
        return {name: value for name, value in delta.items() if value}, self._table(scores)

    def step(self, last: bool) -> list[Json]:
        delta, table = self._delta(last)
        # Some clients read only one kind of content from a chunk, and none from the last.
        deltas = [{name: value} for name, value in delta.items()] or [{}] * bool(table["content"])
        if not self._begun:
            self._begun = True
            deltas.insert(0, {"role": "assistant", "content": ""})
        chunks = [
            self._framed({"delta": each}, table if each is deltas[-1] else self._table([]), False)
            for each in deltas
        ]
        return [*chunks, self._framed({"delta": {}}, self._table([]), True)] if last else chunks

    def whole(self) -> Json:
        delta, table = self._delta(last=True)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        blank = {"role": "assistant", "content": None if self._called else "", "refusal": None}
        return self._framed({"message": blank | delta}, table, True)

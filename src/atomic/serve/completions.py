"""From a request's body to generations, and from them to OpenAI's response or its chunks."""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from atomic.errors import ContextError, token_ids
from atomic.generation.generation import Constraint
from atomic.generation.grammar import ANSWER_SCHEMA, Grammar, answer_grammar
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import SamplingParams
from atomic.model import Model
from atomic.serve.choices import ChatChoice, Choice, Json, TextChoice
from atomic.serve.failures import not_offered
from atomic.serve.requests import ChatRequest, TextRequest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

_SLICE = 4096  # characters
_ESCAPE = re.compile(r"\\\\u[0-9a-fA-F]{4}")  # in arguments; far shorter in the prompt


def name_of(model: Model) -> str:
    return Path(model.engine.plan.file.path).stem


def _refuse_if_far_too_long(model: Model, texts: list[str]) -> None:
    """Tokenizing megabytes, only to refuse them, would take seconds."""
    longest, count = model.engine.longest, 0
    if sum(map(len, texts)) < 8 * longest:
        return
    for text in texts:
        for start in range(0, len(text), _SLICE):
            count += len(model.tokenizer.encode(text[start : start + _SLICE], special=True))
            if count > 2 * longest:
                raise ContextError(
                    f"the prompt needs over {2 * longest:,} tokens but the context holds "
                    f"{longest:,}; shorten it, or raise the context with -c"
                )


def _shown_texts(request: ChatRequest, messages: list[Json]) -> list[str]:
    """Those that every template puts in the prompt."""
    shown = [message.get("tool_calls") for message in messages]
    if request.tool_choice in (None, "auto", "required"):
        shown.append(request.tools)
    texts = [_ESCAPE.sub("", json.dumps(each, ensure_ascii=False)) for each in shown if each]
    return [*(message["content"] for message in messages), *texts]


def _constraints(
    model: Model, prompt: Prompt, settings: SamplingParams
) -> Callable[[], Constraint | None]:
    """Compiles the schema once, for all `n` choices."""
    if settings.json_schema is None:
        return lambda: None
    options = {ANSWER_SCHEMA: answer_grammar(settings.json_schema, prompt)}
    return partial(Grammar(model.tokenizer, options).constraint, prompt)


def _each_seed(settings: SamplingParams, count: int) -> list[SamplingParams]:
    seed = settings.seed
    return [
        replace(settings, seed=None if seed is None else (seed + i) % 2**64) for i in range(count)
    ]


class Completion:
    """Making one checks the request. Run `generations`, and read `response` or else `chunks`."""

    def __init__(
        self,
        model: Model,
        url: str,
        body: object,
        *,
        name: str | None = None,
        most_tokens: int | None = None,
        scored: bool = False,
    ) -> None:
        """With `scored`, a chat's generations keep scores even if the request asks for none."""
        if url not in (CHAT, TEXT):
            raise not_offered(repr(url), f"use {CHAT} or {TEXT}")
        self._model = model
        self.request = request = ChatRequest.of(body) if url == CHAT else TextRequest.of(body)
        settings = model._settings(request.options())
        if most_tokens and (settings.max_tokens is None or settings.max_tokens > most_tokens):
            settings.max_tokens = most_tokens
        self._choices: list[Choice]
        if isinstance(request, ChatRequest):
            self._choices = list(self._chat_choices(request, settings, scored))
            prefix, kind, self._chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
        else:
            self._choices = list(self._text_choices(request, settings))
            prefix, kind, self._chunk_kind = "cmpl", "text_completion", "text_completion"
        self.generations = [choice.generation for choice in self._choices]
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name or name_of(model),
        }

    def _chat_choices(
        self, request: ChatRequest, settings: SamplingParams, scored: bool
    ) -> Iterator[Choice]:
        model, messages, tools = self._model, request.conversation(), None
        _refuse_if_far_too_long(model, _shown_texts(request, messages))
        has_turns = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        if request.tools or has_turns or request.tool_choice not in (None, "none", "auto"):
            from atomic.chat.tools import prepare

            offer = request.tools, request.tool_choice or "auto", request.parallel_tool_calls
            tools = prepare(model.chat_format, messages, settings, *offer, **request.variables())
            prompt = tools.prompt
            constraint: Callable[[], Constraint | None] = tools.constraint
            if tools.required:  # there is no text to stop, only a call to break
                settings = replace(settings, stop=())
        else:
            prompt = model._chat_prompt(messages, settings, **request.variables())
            constraint = _constraints(model, prompt, settings)
        top = request.top_logprobs if request.logprobs or scored else None
        for index, own in enumerate(_each_seed(settings, request.n)):
            generation = model._generation(prompt, own, constraint(), top)
            yield ChatChoice(index, generation, model.tokenizer, request.logprobs, tools)

    def _text_choices(self, request: TextRequest, settings: SamplingParams) -> Iterator[Choice]:
        model, top = self._model, request.logprobs
        for number, given in enumerate(request.prompts()):
            if isinstance(given, str):
                _refuse_if_far_too_long(model, [given])
                prompt = model._plain_prompt(given)
            else:
                prompt = Prompt(token_ids(given, model.engine.plan.vocabulary).tolist())
            constraint = _constraints(model, prompt, settings)
            for index, own in enumerate(_each_seed(settings, request.n), number * request.n):
                generation = model._generation(prompt, own, constraint(), top)
                choice = TextChoice(index, generation, model.tokenizer, top is not None)
                if request.echo:
                    choice.echo = given if isinstance(given, str) else model.tokenizer.decode(given)
                yield choice

    def _usage(self) -> Json:
        figures = [generation.statistics for generation in self.generations]
        prompts = figures[:: self.request.n]
        read, made = sum(f.prompt_tokens for f in prompts), sum(f.tokens for f in figures)
        thought = sum(f.reasoning_tokens for f in figures)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(f.reused_tokens for f in prompts)},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def response(self) -> Json:
        """Once, when all the generations have ended."""
        choices = [choice.whole() for choice in self._choices]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, last: bool) -> list[Json]:
        """What is new since the call before. `last` says that all the generations have ended."""
        with_usage = self.request.stream_options.include_usage
        head = self._head | {"object": self._chunk_kind} | ({"usage": None} if with_usage else {})
        chunks = [head | {"choices": [step]} for c in self._choices for step in c.step(last)]
        if last and with_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

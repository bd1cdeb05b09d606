"""From the bodies of /completion and /infill to requests, and from events to their responses."""

import math
from itertools import chain
from typing import Any

from atomic.errors import token_ids
from atomic.generation import (
    MOST_LOGPROBS,
    End,
    Event,
    LineLimits,
    Logprob,
    Progress,
    Request,
    SamplingParams,
    Text,
    Usage,
)
from atomic.model import Model
from atomic.serve.body import Body, Json
from atomic.serve.protocol import Step
from atomic.serve.protocols.infill import Chunk, infilling
from atomic.serve.protocols.openai.completions import logprob_entry
from atomic.serve.protocols.openai.requests import MOST_CHOICES
from atomic.serve.sampling import options_in, with_default_filters
from atomic.text import within_reach

# Fields that the other routes refuse.
_OWN = ("n_indent", "t_max_predict_ms", "n_cmpl", "n_probs", "return_tokens", "response_fields")
_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "repeat_last_n", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "stop"),
)
_RANDOM_SEED = 2**32 - 1
_REPLY_ROOM = 256  # tokens that chunks leave free, if the reply has no limit


def settings_of(params: SamplingParams) -> Json:
    limit = -1 if params.max_tokens is None else params.max_tokens
    seed = _RANDOM_SEED if params.seed is None else params.seed
    own = {"n_predict": limit, "max_tokens": limit, "seed": seed, "grammar": params.grammar or ""}
    return {name: getattr(params, name) for name in _SETTINGS} | own


def _timings(usage: Usage) -> Json:
    timings: Json = {"cache_n": usage.cached_tokens}
    for name, count, seconds, speed in (
        ("prompt", usage.prefilled_tokens, usage.first_token_seconds, usage.prefill_speed),
        ("predicted", usage.completion_tokens, usage.decode_seconds, usage.decode_speed),
    ):
        timings |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds, f"{name}_per_second": speed}
        timings[f"{name}_per_token_ms"] = 1000 / (speed or math.inf)
    return timings


def _probabilities(logprob: Logprob) -> Json:
    top = [{"id": each.id} | logprob_entry(each) for each in logprob.top]
    return {"id": logprob.id} | logprob_entry(logprob) | {"top_logprobs": top}


def _picked(result: Json, paths: list[str]) -> Json:
    picked = {}
    for path in paths:
        value: object = result
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked


class Completion:
    """Translates one body. Submit its `requests`; their events go to `results`."""

    def __init__(self, body: Body, model: Model, infill: bool) -> None:
        self._body, self._model = body, model
        self.streamed = body.get("stream", bool, False)
        self._with_tokens = body.get("return_tokens", bool) or self.streamed
        self._with_progress = body.get("return_progress", bool) and self.streamed
        self._paths = body.get("response_fields", list, [])
        if len(self._paths) > 100 or not all(isinstance(path, str) for path in self._paths):
            raise body.invalid("response_fields", "give up to 100 names")
        options = with_default_filters(options_in(body, used=_OWN), model)
        if options.get("seed") == _RANDOM_SEED:
            del options["seed"]
        params = model.preparer.params(Request(options=options))
        self._settings, self._truncated = settings_of(params), False
        self._n = body.count("n_cmpl", 1, MOST_CHOICES) or body.count("n", 1, MOST_CHOICES) or 1
        self._prompts = [self._infilling(params.max_tokens)] if infill else self._plain_prompts()
        indent, wait = body.get("n_indent", int, 0), body.get("t_max_predict_ms", float, 0)
        seconds = min(wait, 1e12) / 1000 if wait > 0 else math.inf
        limits = LineLimits(indent, seconds) if indent > 0 or wait > 0 else None
        logprobs = body.count("n_probs", 0, MOST_LOGPROBS) or None
        self.requests = [
            Request(prompt=ids, options=options, n=self._n, logprobs=logprobs, line_limits=limits)
            for ids in self._prompts
        ]
        self._shown = [model.tokenizer.decode(ids) for ids in self._prompts]
        self._lined: set[int] = set()  # the replies that have a line end

    def _ids(self, prompt: Any) -> list[int]:
        tokenizer, pieces = self._model.tokenizer, prompt if isinstance(prompt, list) else [prompt]
        if not all(type(piece) in (str, int) for piece in pieces):
            raise self._body.invalid("prompt", "give text, a list of text and ids, or several")
        lazy = (
            tokenizer.encode_lazily(piece, special=True)
            if isinstance(piece, str)
            else token_ids([piece], tokenizer.vocabulary.rows)
            for piece in pieces
        )
        ids = within_reach(chain.from_iterable(lazy), self._model.engine.longest)
        return tokenizer.vocabulary.with_bos(ids) if pieces and type(pieces[0]) is str else ids

    def _plain_prompts(self) -> list[list[int]]:
        prompts = self._body.fields.get("prompt")
        if not (prompts and isinstance(prompts, list)) or int in map(type, prompts):
            prompts = [prompts]
        if len(prompts) * self._n > MOST_CHOICES:
            raise self._body.invalid("prompt", f"ask for at most {MOST_CHOICES} replies in all")
        return [self._ids(prompt) for prompt in prompts]

    def _infilling(self, limit: int | None) -> list[int]:
        body, longest = self._body, self._model.engine.longest
        chunks = [
            Chunk(chunk.get("filename", str, "tmp"), chunk.require("text", str))
            for chunk in body.parts("input_extra")
        ]
        # The line so far, which llama.cpp's source puts here, and its README after the suffix.
        prefix = body.require("input_prefix", str) + body.get("prompt", str, "")
        room = longest - min(limit or _REPLY_ROOM, longest // 4)
        suffix, tokenizer = body.require("input_suffix", str), self._model.tokenizer
        ids, self._truncated = infilling(tokenizer, prefix, suffix, longest, chunks, room)
        return ids

    def _piece(self, index: int, events: list[Event]) -> Json:
        text = "".join(event.text for event in events if isinstance(event, Text))
        if "\n" in text:
            self._lined.add(index)
        piece = {"index": index, "content": text, "tokens": [], "id_slot": -1, "stop": False}
        if logprobs := [_probabilities(each) for each in events if isinstance(each, Logprob)]:
            piece["completion_probabilities"] = logprobs
        progress = [event for event in events if isinstance(event, Progress)]
        if self._with_progress and progress:
            total = len(self._prompts[index // self._n])
            cached = total - progress[-1].total
            done = cached + progress[-1].done
            piece["prompt_progress"] = {"total": total, "cache": cached, "processed": done}
        return piece

    def _last(self, piece: Json, model: str, end: End) -> Json:
        kind = "word" if end.stop_string else "eos" if end.cause == "turn" else "limit"
        result = piece | {
            "tokens": end.tokens if self._with_tokens else [],
            "stop": True,
            "model": model,
            "tokens_predicted": end.usage.completion_tokens,
            "tokens_evaluated": end.usage.prompt_tokens,
            "tokens_cached": end.usage.cached_tokens,
            "generation_settings": self._settings,
            "prompt": self._shown[piece["index"] // self._n],
            "has_new_line": piece["index"] in self._lined,
            "truncated": self._truncated or end.cause == "context",
            "stop_type": kind,
            "stopping_word": end.stop_string,
            "timings": _timings(end.usage),
        }
        return _picked(result, self._paths) if self._paths else result

    def results(self, model: str, step: Step) -> list[Json]:
        """Returns a stream's next items or, from all the events, the whole of each reply."""
        by_index: dict[int, list[Event]] = {}
        for index, event in step:
            by_index.setdefault(index, []).append(event)
        results = []
        for index, events in sorted(by_index.items()):
            piece, blank = self._piece(index, events), self._piece(index, [])
            if self.streamed and piece != blank:  # clients read no text from the last item
                results.append(piece)
                piece = blank
            if isinstance(end := events[-1], End):
                results.append(self._last(piece, model, end))
        return results

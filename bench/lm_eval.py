"""Atomic as a model of EleutherAI's lm-evaluation-harness. It follows the `hf` back end's rules."""

import os
import random
from array import array
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from atomic.bench.perplexity import predictions_after
from atomic.errors import ContextError, InputError, whole_number
from atomic.generation import Messages, Request, reply_of, shared_start
from atomic.model import load

__all__ = ["AtomicLM"]

# The harness sends these of its own accord.
_IGNORED = ("batch_size", "max_batch_size", "device", "trust_remote_code")
_MOST_NEW_TOKENS = 256
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_last_n": -1}

_Scoring = tuple[tuple[str, str] | None, list[int], list[int]]  # texts, context, continuation


def _options_of(asked: dict[str, Any]) -> dict[str, Any]:
    """Translates the harness's generation keywords."""
    asked = {name: value for name, value in asked.items() if value is not None}
    given = dict(normalize_gen_kwargs(asked, _MOST_NEW_TOKENS))
    options: dict[str, Any] = _UNFILTERED | {
        "max_tokens": given.pop("max_gen_toks"),
        "stop": [text for text in given.pop("until") if text],
        "temperature": float(given.pop("do_sample")),
        "repeat_penalty": given.pop("repetition_penalty", None),
        "seed": random.getrandbits(64),  # the harness seeds this generator
    }
    if given.pop("num_beams", 1) != 1:
        raise InputError("the task asks for beam search; pass --gen_kwargs num_beams=1")
    return options | given


class AtomicLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` names the model, and the other keywords are those of `atomic.load`.

    Longer inputs lose their start; `max_length` defaults to the model's context.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | None = None,
        *,
        max_length: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        keywords = {k: value for k, value in keywords.items() if k not in _IGNORED}
        known = ["pretrained", "max_length", *(load.__kwdefaults__ or ())]
        if unknown := keywords.keys() - known:
            raise InputError(f"there is no argument {min(unknown)!r}; use {', '.join(known)}")
        self._model = load(pretrained, **keywords)
        self._vocabulary = self._model.tokenizer.vocabulary
        self._context = self._model.session()  # the last context; the next often starts alike
        longest = self._model.engine.longest
        self.max_length = whole_number(
            "max_length", longest if max_length is None else max_length, 1, longest
        )

    @property
    def eot_token_id(self) -> int | None:
        return self._vocabulary.eos

    @property
    def prefix_token_id(self) -> int:
        for token in (self._vocabulary.bos, self._vocabulary.eos):
            if token is not None:
                return token
        raise InputError("this model has no token to start a text with; give the task a context")

    @property
    def tokenizer_name(self) -> str:
        """The harness's key for cached prompts."""
        return self._model.engine.plan.file.path.name

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.chat_format.source if chat_template else None

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        return self._model.chat_format.text(chat_history, go_on=not add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = self._model.tokenizer.encode(string, special=True)
        return ids if add_special_tokens is False else self._vocabulary.with_bos(ids)

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether greedy decoding would give it."""
        if len(continuation) > self.max_length:
            raise ContextError(
                f"an answer has {len(continuation):,} tokens; raise max_length to as many"
            )
        room = self.max_length + 1 - len(continuation)  # the last token is never fed
        *start, last = context[-room:] or [self.prefix_token_id]
        kept = shared_start(array("i", self._context.tokens), array("i", start))
        self._context.rewind(kept)
        if kept < len(start):
            self._context.feed(start[kept:])
        session, total, greedy = self._context.fork(), 0.0, True
        for predicted, token in predictions_after(self._model, session, [last, *continuation]):
            total += float(predicted[token])
            greedy &= int(predicted.argmax()) == token
        return total, greedy

    def _loglikelihood_tokens(
        self, requests: list[_Scoring], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores = {}
        order = sorted(range(len(requests)), key=lambda index: requests[index][1])
        for index in tqdm(order, "Scoring answers", disable=disable_tqdm):
            texts, context, continuation = requests[index]
            scores[index] = self._score(context, continuation)
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, scores[index])
        return [scores[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, "Scoring texts", disable=disable_tqdm):
            ids = self.tok_encode(*request.args)
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            totals.append(sum((self._score(*make_disjoint_window(w))[0] for w in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        replies = []
        for request in tqdm(requests, "Generating", disable=disable_tqdm):
            context, options = request.args[0], _options_of(request.args[1])
            if (room := self.max_length - options["max_tokens"]) < 1:
                raise ContextError(
                    f"{options['max_tokens']:,} new tokens leave no room for a prompt; "
                    "raise max_length, or lower max_gen_toks in --gen_kwargs"
                )
            ids = self.tok_encode(context)[-room:] or [self.prefix_token_id]
            job = self._model.submit(Request(prompt=ids, options=options))
            replies.append(reply_of(event for _, event in job).text)
            self.cache_hook.add_partial("generate_until", request.args, replies[-1])
        return replies

"""From texts to vectors, and from a query and documents to scores."""

import math
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atomic.errors import ContextError, InputError, token_ids, whole_number
from atomic.plan import EncoderPlan
from atomic.runtime import Engine, Text, TextRunner
from atomic.text import Encoded, Frame, Tokenizer, checked_text

Input = str | Sequence[int]
Cancelled = Callable[[], bool] | None

# Every text is checked before any is run. Past so many tokens, it is tokenized again in its turn.
_KEPT_TOKENS = 1 << 20
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
# The lines before the first blank, those with the blanks, and what follows the document.
_TEMPLATE_PARTS = re.compile(r"(.*\n|)([^\n]*)\{query\}(.*)\{document\}(.*)", re.DOTALL)


class Results(NamedTuple):
    values: NDArray[np.float32]  # a vector or a score for each text
    tokens: int  # of all the texts, as they were run


def _listed(name: str, given: Any) -> Sequence[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list, not {type(given).__name__}")
    return given if isinstance(given, list | tuple) else list(given)


def _checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be true or false, not {value!r:.40}")
    return bool(value)


def _as_text(encoded: Encoded, what: str) -> Text:
    if not encoded.ids:
        raise InputError(f"{what} has no tokens; leave it out")
    return Text(array("i", encoded.ids), encoded.second)


class Encoder:
    """An embedding or reranking model. Threads may share it."""

    def __init__(self, engine: Engine, plan: EncoderPlan, tokenizer: Tokenizer | None) -> None:
        self._engine, self._plan, self._tokenizer = engine, plan, tokenizer
        self._runner = TextRunner(engine, plan)
        self.width, self.max_tokens = plan.result.width, engine.longest
        file, prefix = plan.file, plan.key("prompt.")
        # What the model's authors put before queries, documents and so on.
        self.prompts = {
            key.removeprefix(prefix): file.get(key, str)
            for key in file.keys
            if key.startswith(prefix)
        }
        self._default_prompt = file.get(plan.key("default_prompt"), str, "")
        self._normalizes = file.get(plan.key("normalize_embeddings"), bool, True)
        self._lowers = file.get(plan.key("lowercase"), bool, False)
        self._has_sigmoid = file.get(plan.key("classifier.sigmoid"), bool, False)
        self._template = file.get(_RERANK_TEMPLATE, str, "") if plan.task == "rerank" else ""
        if plan.task == "rerank" and self.width != (2 if self._template else 1):
            raise file.error(f"this classifier has {self.width} labels; use a reranker")
        if self._template and not _TEMPLATE_PARTS.fullmatch(self._template):
            raise file.damaged("its rerank template lacks {query} and then {document}")

    def close(self) -> None:
        self._runner.close()

    def try_out(self) -> None:
        """Runs one token, which raises `ModelError` if the weights are unusable."""
        list(self._runner.run([Text(array("i", [0]), 1)]))

    @property
    def _words(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self._plan.file.error("it has no tokenizer; give it token ids")
        return self._tokenizer

    def _checked(self, text: Any, what: str, prompt: str = "") -> str:
        if not checked_text(text, what):
            raise InputError(f"{what} is empty; leave it out")
        whole: str = prompt + text
        return whole.lower() if self._lowers else whole

    def tokenize(
        self, item: Input, what: str, truncate: bool = False, prompt: str | None = None
    ) -> Text:
        """Checks one input of `embed`. Errors call it `what`."""
        if isinstance(item, str):
            text = self._checked(item, what, self._default_prompt if prompt is None else prompt)
            return _as_text(
                self._words.encode_input(
                    text, longest=self.max_tokens, truncate=truncate, what=what
                ),
                what,
            )
        if isinstance(item, bytes | Mapping) or not isinstance(item, Iterable):
            raise InputError(f"{what} must be a string or token ids, not {type(item).__name__}")
        if prompt:
            raise InputError(f"{what} is token ids, which take no prompt; leave that out")
        try:
            ids = token_ids(item, self._plan.vocabulary)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        if not ids:
            raise InputError(f"{what} is empty; leave it out")
        if len(ids) > self.max_tokens and not truncate:
            raise ContextError(
                f"{what} needs {len(ids):,} tokens but the model reads at most "
                f"{self.max_tokens:,}; shorten it, or ask for truncation"
            )
        del ids[self.max_tokens - 1 : -1]  # the last token closes the text
        return Text(ids, len(ids))

    def is_framed(self, ids: list[int]) -> bool:
        """Whether they start and end as every text of this model's does."""
        if self._tokenizer is None:
            return True
        opening, _, closing, _ = self._tokenizer.vocabulary.frame
        return ids[: len(opening)] == opening and ids[len(ids) - len(closing) :] == closing

    def _pair(self, query: str, document: Any, what: str, truncate: bool) -> Text:
        document, words = self._checked(document, what), self._words
        what += " with the query"
        if not (parts := _TEMPLATE_PARTS.fullmatch(self._template)):
            return _as_text(
                words.encode_input(
                    query, document, longest=self.max_tokens, truncate=truncate, what=what
                ),
                what,
            )
        opening, closing = (words.encode(parts[i], special=True) for i in (1, 4))
        body = words.encode_lazily(parts[2] + query + parts[3] + document)
        frame = Frame(opening, [], closing, typed=False)
        return _as_text(frame.around([body], self.max_tokens, truncate, what), what)

    def _run(
        self,
        text_at: Callable[[int], Text],
        out: NDArray[np.float32],
        finish: Callable[[NDArray[np.float32]], NDArray[np.float32]],
        cancelled: Cancelled,
    ) -> Results:
        self._engine.check_open()
        kept, tokens = [], 0
        for index in range(len(out)):
            if cancelled and cancelled():
                break  # and the runner says so
            tokens += len((text := text_at(index)).ids)
            if tokens <= _KEPT_TOKENS:
                kept.append(text)
        texts, done = chain(kept, map(text_at, range(len(kept), len(out)))), 0
        for values in self._runner.run(texts, cancelled):
            out[done : (done := done + len(values))] = finish(values)
        return Results(out, tokens)

    def embed(
        self,
        texts: Iterable[Input],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt: str | None = None,
        normalize: bool | None = None,
        cancelled: Cancelled = None,
    ) -> Results:
        """As `Model.embed`. It stops with an error soon after `cancelled()` turns true."""
        self._plan.require_task("embed")
        items, truncate = _listed("texts", texts), _checked_flag("truncate", truncate)
        width = self.width
        if dimensions is not None:
            width = whole_number("dimensions", dimensions, 1, width)
        if prompt is not None:
            checked_text(prompt, "the prompt")
        normalizes = (
            self._normalizes if normalize is None else _checked_flag("normalize", normalize)
        )

        def finish(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
            cut = vectors[:, :width].astype(np.float64)
            if normalizes:
                cut /= np.maximum(np.sqrt((cut * cut).sum(1, keepdims=True)), 1e-12)
            return cut.astype(np.float32)

        out = np.empty((len(items), width), np.float32)
        return self._run(
            lambda i: self.tokenize(items[i], f"text {i}", truncate, prompt), out, finish, cancelled
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        cancelled: Cancelled = None,
    ) -> Results:
        """As `Model.rerank`."""
        self._plan.require_task("rerank")
        items, truncate = _listed("documents", documents), _checked_flag("truncate", truncate)
        query = self._checked(query, "the query")

        def finish(logits: NDArray[np.float32]) -> NDArray[np.float32]:
            if self._template:  # of "yes" and of "no"
                return _sigmoid(logits[:, 0] - logits[:, 1])
            return _sigmoid(logits[:, 0]) if self._has_sigmoid else logits[:, 0]

        out = np.empty(len(items), np.float32)
        return self._run(
            lambda i: self._pair(query, items[i], f"document {i}", truncate), out, finish, cancelled
        )


def _sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """One at a time, as NumPy's vector loop and its tail need not round alike."""
    return np.array([1 / (1 + math.exp(min(-x, 700))) for x in logits.tolist()], np.float32)

"""A loaded model, and `load`."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

from atomic import platform
from atomic.chat import reasoning
from atomic.chat.reasoning import Reply
from atomic.chat.template import ChatFormat, Messages
from atomic.errors import InputError, ModelError, Notice, StorageError, whole_number
from atomic.generation import prefix_cache
from atomic.generation.generation import Constraint, Generation, Reader
from atomic.generation.prefix_cache import PrefixCache
from atomic.generation.prompt import Prompt
from atomic.generation.sampling import Options, SamplingParams, defaults_in
from atomic.generation.speculation import Draft, Drafter, NgramDrafter
from atomic.models.registry import plan_for
from atomic.plan.kv import KV_TYPES, SINKS, KVOptions
from atomic.plan.plan import Plan
from atomic.platform.locks import cached, importing
from atomic.runtime import sequence, session_file
from atomic.runtime.engine import Engine, Workers
from atomic.session import Session
from atomic.store import files
from atomic.store.gguf import GGUF
from atomic.text.tokenizer import Tokenizer, tokenizer_of

BUNDLED = Path(__file__).with_name("reasoner.gguf")

_MAX_THREADS = 1024
_MAX_WINDOW = 2**30
_HEADROOM = 200 << 20  # bytes, for the tokenizer and the first sessions


class Model:
    """Made by `load`. Its weights are read-only, and all its sessions share them."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        cache_bytes: int = prefix_cache.DEFAULT_BYTES,
        guesser: Callable[[], Drafter] | None = None,
        draft: Engine | None = None,
    ) -> None:
        self.engine, self._draft = engine, draft
        self._tokenizer = tokenizer
        self.cache = PrefixCache(engine.plan, cache_bytes)
        self._guesser = guesser

    def close(self) -> None:
        """Gives back the threads, the memory and the file now, even if sessions remain.

        Whatever needs the weights then raises `InputError`. Dropping every reference frees as much.
        """
        self.engine.close()
        if self._draft:
            self._draft.close()
        self.cache.close()
        self._guesser = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self.engine.plan.file.error("it has no tokenizer; feed a session token ids")
        return self._tokenizer

    @cached
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.engine.plan.file, self.tokenizer)

    def session(self, file: str | os.PathLike[str] | None = None) -> Session:
        """An empty session, or the one that `Session.save` wrote to `file`."""
        self.engine.check_open()
        if file is None:
            return Session(self.engine, sequence.Sequence(self.engine.plan))
        return Session(self.engine, session_file.restore(self.engine, files.as_path(file)))

    def _settings(self, options: Options) -> SamplingParams:
        return SamplingParams.of(options, defaults_in(self.engine.plan.file))

    def _plain_prompt(self, text: str) -> Prompt:
        return Prompt(self.tokenizer.vocabulary.with_bos(self.tokenizer.encode(text, special=True)))

    def _chat_prompt(
        self, messages: Messages, settings: SamplingParams, **variables: Any
    ) -> Prompt:
        if settings.think is not None:
            variables["enable_thinking"] = settings.think
        return self.chat_format.prompt(messages, **variables)

    def _generation(
        self,
        prompt: Prompt,
        settings: SamplingParams,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
    ) -> Generation:
        """A `constraint` takes the place of the settings' schema."""
        self.engine.check_open()
        if constraint is None and settings.json_schema is not None:
            with importing:
                from atomic.generation.grammar import json_constraint

            constraint = json_constraint(self.tokenizer, settings.json_schema, prompt)
        reader = Reader(self.engine, self.tokenizer, self.cache, self._guesser)
        return Generation(reader, prompt, settings, constraint, top_logprobs)

    def _continue(self, text: str, settings: SamplingParams) -> Generation:
        return self._generation(self._plain_prompt(text), settings)

    def _answer(self, messages: Messages, settings: SamplingParams) -> Generation:
        return self._generation(self._chat_prompt(messages, settings), settings)

    def generate(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Continues `prompt` as it is, in pieces of whole characters."""
        pieces = self._continue(prompt, self._settings(options)).with_notice()
        return (piece.text for piece in pieces)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Reply: ...

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[Options]
    ) -> Iterator[Reply]: ...

    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[Options]
    ) -> Reply | Iterator[Reply]:
        """Answers `[{"role": "user", "content": ...}, ...]` through the file's chat template."""
        pieces = self._answer(messages, self._settings(options)).with_notice()
        return pieces if stream else reasoning.join(pieces)


def _plan_that_fits(file: GGUF, pack: bool, context: int | None, kv: KVOptions) -> Plan:
    plan, room = plan_for(file, pack, context, kv), platform.available_memory()
    if (needed := plan.arena.size + _HEADROOM) <= room or plan.arena.size < _HEADROOM:
        return plan
    problem = f"{file.path} needs {needed / 1e6:,.0f} MB of memory and {room / 1e6:,.0f} MB is free"
    mapped = plan_for(file, False, context, kv) if pack else plan
    if mapped.arena.size > room:
        raise StorageError(f"{problem}; free some, or use a smaller model")
    if pack:
        warnings.warn(f"{problem}, so it runs from the file, more slowly", Notice, stacklevel=3)
    return mapped


def _context_of(plan: Plan, asked: int | None) -> int | None:
    trained = plan.context
    if plan.context_is_hard and (plan.window or (asked or 0) > (trained or 0)):
        if plan.window:
            raise InputError(
                "this model's positions are learnt, so no window can slide; leave it out"
            )
        raise InputError(
            f"this model has positions for {trained:,} tokens; ask for no more context"
        )
    reach = SINKS + plan.window if plan.window else asked
    if reach and trained and reach > trained:
        warning = f"the model was trained on {trained:,} tokens and will degrade beyond them"
        warnings.warn(warning, Notice, stacklevel=3)
    return asked or (None if plan.window else trained)


def _draft_for(engine: Engine, tokenizer: Tokenizer | None, file: GGUF, pack: bool) -> Engine:
    plan = _plan_that_fits(file, pack, engine.context, KVOptions(engine.plan.kv.type))
    ours, theirs = (
        t and t.vocabulary.tokens for t in (tokenizer, tokenizer_of(file, plan.vocabulary))
    )
    if ours != theirs or plan.vocabulary != engine.plan.vocabulary:
        raise ModelError(
            f"the draft {file.path} has another vocabulary than {engine.plan.file.path}; "
            "use a smaller model of the same family"
        )
    return Engine(plan, engine.workers, plan.context)


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    context: int | None = None,
    pack: bool = True,
    kv: str = "f16",
    window: int | None = None,
    cache_bytes: int = prefix_cache.DEFAULT_BYTES,
    speculate: bool = True,
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a GGUF file, by default the bundled reasoning model.

    `threads` defaults to the performance cores that this process may use, and `context` to the
    length that the model was trained on. With `pack=False` the weights stay in the mapped file,
    shared between processes: slower, with the same results. `kv="q8_0"` keeps attention's keys and
    values in half the memory. With a `window`, attention sees only the first tokens and so many of
    the latest, and the context has no limit.

    `generate` and `chat` keep what they read in a prefix cache of `cache_bytes`; 0 turns it off.
    Unless `speculate` is false they guess ahead, from the text so far or with a smaller `draft`
    model. Neither changes a reply.
    """
    if threads is None:
        threads = platform.default_threads()
    threads = whole_number("threads", threads, 1, _MAX_THREADS)
    if context is not None:
        context = whole_number("context", context, 1)
    if kv not in KV_TYPES:
        raise InputError(f"kv must be {' or '.join(KV_TYPES)}, not {kv!r}")
    if window is not None:
        window = whole_number("window", window, 1, _MAX_WINDOW)
    cache_bytes = whole_number("cache_bytes", cache_bytes, 0, 2**63)
    if draft is not None and not speculate:
        raise InputError("a draft model is only for speculation; leave it out, or speculate")

    file = GGUF(BUNDLED if path is None else files.as_path(path))
    plan = _plan_that_fits(file, pack, context, KVOptions(kv, window))
    tokenizer = tokenizer_of(file, plan.vocabulary)
    engine = Engine(plan, Workers(threads), _context_of(plan, context))
    if draft is None:
        return Model(engine, tokenizer, cache_bytes, NgramDrafter if speculate else None)
    small = _draft_for(engine, tokenizer, GGUF(files.as_path(draft)), pack)
    share = cache_bytes // 4
    guesser = partial(Draft, small, PrefixCache(small.plan, share))
    return Model(engine, tokenizer, cache_bytes - share, guesser, small)

"""A loaded model, and `load`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from atomic import _checks, _files, _os, _sequence, _session_file
from atomic._engine import Engine
from atomic._errors import InputError, Notice, StorageError
from atomic._generation import Generation
from atomic._gguf import GGUF
from atomic._sampling import Options, Settings, defaults_in
from atomic._session import Session
from atomic._text import reply
from atomic._text.chat import ChatFormat
from atomic._text.reply import Reply
from atomic._text.tokenizer import Tokenizer, tokenizer_of
from atomic.models._kv import KV_TYPES, SINKS, KVOptions
from atomic.models._plan import Plan
from atomic.models._registry import plan_for

BUNDLED = Path(__file__).with_name("reasoner.gguf")

_MAX_THREADS = 1024
_MAX_WINDOW = 2**30
_HEADROOM = 200 << 20  # bytes, for the tokenizer and the first sessions

Messages = Sequence[Mapping[str, Any]]


class Model:
    """Made by `load`. Its weights are read-only, and all its sessions share them."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self._engine.plan.file.error("it has no tokenizer; feed a session token ids")
        return self._tokenizer

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self._engine.plan.file, self.tokenizer)

    def session(self, file: str | os.PathLike[str] | None = None) -> Session:
        """An empty session, or the one that `Session.save` wrote to `file`."""
        if file is None:
            return Session(self._engine, _sequence.Sequence(self._engine.plan))
        return Session(self._engine, _session_file.restore(self._engine, _files.as_path(file)))

    def _settings(self, options: Options) -> Settings:
        return Settings.of(options, defaults_in(self._engine.plan.file))

    def _continue(self, prompt: str, settings: Settings) -> Generation:
        ids = self.tokenizer._vocabulary.with_bos(self.tokenizer.encode(prompt, special=True))
        return Generation(self.session(), self.tokenizer, ids, settings)

    def _answer(
        self, messages: Messages, settings: Settings, session: Session
    ) -> tuple[Generation, Iterator[Reply]]:
        ids, thinking = self._chat_format.prompt(messages)
        generation = Generation(session, self.tokenizer, ids, settings)
        return generation, reply.split(generation, thinking, self._chat_format.spaced)

    def generate(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Continues `prompt` as it is, in pieces of whole characters."""
        generation = self._continue(prompt, self._settings(options))
        return generation.with_notice(generation)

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
        generation, pieces = self._answer(messages, self._settings(options), self.session())
        pieces = generation.with_notice(pieces)
        return pieces if stream else reply.join(pieces)


def _plan_that_fits(file: GGUF, pack: bool, context: int | None, kv: KVOptions) -> Plan:
    plan, room = plan_for(file, pack, context, kv), _os.available_memory()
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


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    context: int | None = None,
    pack: bool = True,
    kv: str = "f16",
    window: int | None = None,
) -> Model:
    """Opens a GGUF file, by default the bundled reasoning model.

    `threads` defaults to the performance cores that this process may use, and `context` to the
    length that the model was trained on. With `pack=False` the weights stay in the mapped file,
    shared between processes: slower, with the same results. `kv="q8_0"` keeps attention's keys and
    values in half the memory. With a `window`, attention sees only the first tokens and so many of
    the latest, and the context has no limit.
    """
    if threads is None:
        threads = _os.default_threads()
    threads = _checks.whole_number("threads", threads, 1, _MAX_THREADS)
    if context is not None:
        context = _checks.whole_number("context", context, 1)
    if kv not in KV_TYPES:
        raise InputError(f"kv must be {' or '.join(KV_TYPES)}, not {kv!r}")
    if window is not None:
        window = _checks.whole_number("window", window, 1, _MAX_WINDOW)

    file = GGUF(BUNDLED if path is None else _files.as_path(path))
    plan = _plan_that_fits(file, pack, context, KVOptions(kv, window))
    tokenizer = tokenizer_of(file, plan.vocabulary)
    return Model(Engine(plan, threads, _context_of(plan, context)), tokenizer)

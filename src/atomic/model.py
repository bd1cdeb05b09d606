"""A loaded model, and `load`."""

import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from atomic import platform
from atomic.chat import ChatFormat, Preparer
from atomic.errors import AtomicError, InputError, whole_number
from atomic.generation import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_SLOTS,
    Assembler,
    Drafting,
    Encoder,
    Job,
    Messages,
    Options,
    PrefixCache,
    Reply,
    Request,
    Resources,
    Scheduler,
    checked,
    defaults_in,
)
from atomic.plan import KV_TYPES, EncoderPlan, KVOptions
from atomic.platform.locks import cached, importing
from atomic.runtime import Engine, Workers, context_of, plan_that_fits, session_file
from atomic.runtime import Sequence as TokenSequence
from atomic.session import Session
from atomic.store.files import as_path
from atomic.store.gguf import GGUF
from atomic.store.names import Adapters, Located, locate, locate_adapters
from atomic.text import Tokenizer, tokenizer_of

BUNDLED = Path(__file__).with_name("reasoner.gguf")

_MAX_THREADS = 1024
_MAX_WINDOW = 2**30

Name = str | os.PathLike[str]


class BatchOptions(Options, total=False):
    logprobs: int | None


class ChatOptions(BatchOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None


def _request(keywords: Mapping[str, Any], kind: type, **subject: Any) -> Request:
    """Sorts the keywords that `kind` lists into sampling options and the request's own fields."""
    own = kind.__annotations__.keys() - Options.__annotations__.keys()
    options = {name: value for name, value in keywords.items() if name not in own}
    fields = {name: keywords[name] for name in own if keywords.get(name) is not None}
    return Request(options=options, **fields, **subject)


def _chat_request(messages: Messages, keywords: Mapping[str, Any]) -> Request:
    return _request(keywords, ChatOptions, messages=() if messages is None else messages)


def _pieces(job: Job, request: Request) -> Iterator[Reply]:
    assembler = Assembler(request.options.get("json_schema"))
    with job:
        yield from filter(None, (assembler.push(event) for _, event in job))


def _items(name: str, given: object) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list, not {type(given).__name__}")
    return list(given)


@contextmanager
def _as_item(index: int) -> Iterator[None]:
    try:
        yield
    except AtomicError as error:
        raise type(error)(f"item {index} of the batch: {error}") from error.__cause__


class AsyncPieces(AsyncIterator[Reply]):
    """For `async for`, with or without an `await` before."""

    def __init__(self, pieces: AsyncGenerator[Reply, None]) -> None:
        self._pieces, self.aclose = pieces, pieces.aclose

    async def __anext__(self) -> Reply:
        return await anext(self._pieces)

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self


class Model:
    """Made by `load`. Its weights are read-only, and all its sessions and requests share them."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        origin: Located,
        cache_bytes: int,
        drafting: Drafting | None,
        template: str | None,
        slots: int,
    ) -> None:
        self.engine, self.origin = engine, origin
        self._tokenizer, self._template, self._slots = tokenizer, template, slots
        self.drafting, share = drafting, drafting.cache_bytes if drafting else 0
        self.cache = PrefixCache(engine.plan, cache_bytes - share)
        self._parts: list[Engine | PrefixCache | Encoder] = [engine, self.cache]
        self.task = engine.plan.task  # "generate", "embed" or "rerank"
        if isinstance(engine.plan, EncoderPlan):
            self._encoder = Encoder(engine, engine.plan, tokenizer)
            self._parts.append(self._encoder)
        self._parts += drafting.parts if drafting else []

    def close(self) -> None:
        """Gives back the threads, the memory and the file now, even if sessions remain.

        Whatever needs the weights then raises `InputError`. Dropping every reference frees as much.
        """
        for part in self._parts:
            part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self.engine.plan.file.error("it has no tokenizer; feed a session token ids")
        return self._tokenizer

    @property
    def _shared(self) -> Resources:
        self.engine.plan.require_task("generate")
        return Resources(self.engine, self.tokenizer, self.cache, self.drafting)

    @cached
    def preparer(self) -> Preparer:
        defaults = defaults_in(self.engine.plan.file) | checked(self.origin.options)
        return Preparer(self._shared, self.origin, defaults, self._template)

    @property
    def chat_format(self) -> ChatFormat:
        return self.preparer.chat_format

    @cached
    def scheduler(self) -> Scheduler:
        return Scheduler(self._shared, self.preparer.tasks, self._slots)

    @property
    def encoder(self) -> Encoder:
        self.engine.plan.require_task("embed", "rerank")
        return self._encoder

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt: str | None = None,
        normalize: bool | None = None,
    ) -> NDArray[np.float32]:
        """Returns a vector for each text, or list of token ids, by the model's own pooling.

        A text past the model's limit raises `ContextError`, unless it may `truncate`. Only the
        first `dimensions` are kept. `prompt` goes before each text, and `normalize` gives vectors
        of length 1; by default both are as the model's files say.
        """
        return self.encoder.embed(
            texts, truncate=truncate, dimensions=dimensions, prompt=prompt, normalize=normalize
        ).values

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Returns a score for each document, in their order. The higher, the better it answers."""
        self.engine.plan.require_task("rerank")
        return self.encoder.rerank(query, documents, truncate=truncate).values

    def session(self, file: Name | None = None) -> Session:
        """An empty session, or the one that `Session.save` wrote to `file`."""
        self.engine.check_open()
        self.engine.plan.require_task("generate")
        if file is None:
            return Session(self.engine, TokenSequence(self.engine.plan))
        return Session(self.engine, session_file.restore(self.engine, as_path(file)))

    def submit(self, *requests: Request, streamed: bool = False) -> Job:
        """Checks the requests and returns their job. Every front end comes through here."""
        job = Job(self.scheduler, streamed)
        for request in requests:
            job.add(request)
        return job

    def generate(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Continues `prompt` as it is, in pieces of whole characters."""
        request = _request(options, Options, prompt=prompt)
        pieces = _pieces(self.submit(request, streamed=True), request)
        return (piece.text for piece in pieces if piece.text)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Reply: ...

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Iterator[Reply]: ...

    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Reply | Iterator[Reply]:
        """Answers `[{"role": "user", "content": ...}, ...]` through the file's chat template."""
        request = _chat_request(messages, options)
        if stream:
            return _pieces(self.submit(request, streamed=True), request)
        assembler = Assembler(options.get("json_schema"))
        with self.submit(request) as job:
            for _, event in job:
                assembler.push(event)
        return assembler.whole

    def _batch(self, requests: list[Request], keywords: Mapping[str, Any]) -> list[Reply]:
        checked(requests[0].options if requests else {})  # a fault there is no item's
        assemblers = [Assembler(keywords.get("json_schema")) for _ in requests]
        with self.submit() as job:
            for index, request in enumerate(requests):
                with _as_item(index):
                    job.add(request)
            for index, event in job:
                with _as_item(index):
                    assemblers[index].push(event)
        return [assembler.whole for assembler in assemblers]

    def chat_batch(
        self, conversations: Iterable[Messages], **options: Unpack[ChatOptions]
    ) -> list[Reply]:
        """Answers them together. Each reply is the one that `chat` would give."""
        items = _items("conversations", conversations)
        return self._batch([_chat_request(each, options) for each in items], options)

    def generate_batch(
        self, prompts: Iterable[str], **options: Unpack[BatchOptions]
    ) -> list[Reply]:
        """Continues them together. Each reply's text is the one that `generate` would give."""
        items = _items("prompts", prompts)
        return self._batch([_request(options, BatchOptions, prompt=p) for p in items], options)

    async def _apieces(
        self, request: Request, assembler: Assembler, streamed: bool
    ) -> AsyncGenerator[Reply, None]:
        with importing:
            import asyncio

        with await asyncio.to_thread(self.submit, request, streamed=streamed) as job:
            while job.unfinished:
                for _, event in await job.atake():
                    if piece := assembler.push(event):
                        yield piece

    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Coroutine[Any, Any, Reply]: ...

    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncPieces: ...

    def achat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Coroutine[Any, Any, Reply] | AsyncPieces:
        """As `chat`, for asyncio. Cancelling it stops the reply."""
        assembler = Assembler(options.get("json_schema"))
        pieces = self._apieces(_chat_request(messages, options), assembler, stream)

        async def whole() -> Reply:
            async for _ in pieces:
                pass
            return assembler.whole

        return AsyncPieces(pieces) if stream else whole()


def load(
    path: Name | None = None,
    *,
    threads: int | None = None,
    context: int | None = None,
    pack: bool = True,
    kv: str = "f16",
    window: int | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    speculate: bool = True,
    draft: Name | None = None,
    lora: Adapters = None,
    chat_template: str | None = None,
    parallel: int = DEFAULT_SLOTS,
) -> Model:
    """Opens a GGUF file, a name on the hub or one of Ollama's; by default, the bundled model.

    `threads` defaults to the performance cores that this process may use, and `context` to the
    length that the model was trained on. With `pack=False` the weights stay in the mapped file,
    shared between processes: slower, with the same results. `kv="q8_0"` keeps the KV cache in half
    the memory. With a `window`, attention sees only the first tokens and so many of the latest,
    and the context has no limit. `chat_template` is Jinja text, in place of the file's.
    `lora` is a GGUF adapter or a PEFT folder, a pair of one and its scale, or a list of those.

    Up to `parallel` replies share a pass. They keep their state in a prefix cache of
    `cache_bytes`; 0 turns it off. Unless `speculate` is false, passes verify draft tokens, from
    the text so far and from a `draft`: a trained drafter, a published draft head or a smaller
    model. By default that is a drafter that was trained for this model here, or else the head that
    came with it. None of these changes a reply.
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
    parallel = whole_number("parallel", parallel, 1)
    if draft is not None and not speculate:
        raise InputError("a draft model is only for speculation; leave it out, or speculate")
    if chat_template is not None and not (isinstance(chat_template, str) and chat_template.strip()):
        raise InputError("chat_template must be the text of a Jinja template")

    origin = locate(BUNDLED if path is None else path)
    context = context or origin.context
    file = GGUF(origin.path)
    plan = plan_that_fits(file, pack, KVOptions(kv, window))
    if draft is not None or chat_template is not None:
        plan.require_task("generate")
    if adapters := [*((path, 1.0) for path in origin.adapters), *locate_adapters(lora)]:
        with importing:
            from atomic.models.lora import apply

        template = apply(plan, adapters)
        chat_template = chat_template or template
    tokenizer = tokenizer_of(file, plan.vocabulary)
    drafting = None
    if speculate and plan.task == "generate":
        drafting = Drafting(plan, None if draft is None else locate(draft).path, origin.draft)
    engine = Engine(plan, Workers(threads), context_of(plan, context))
    if drafting:
        drafting.start(engine, tokenizer, pack, cache_bytes)
    return Model(engine, tokenizer, origin, cache_bytes, drafting, chat_template, parallel)

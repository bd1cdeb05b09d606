"""The models that the server offers: finding one by name, loading it, and making room for it."""

import asyncio
import gc
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeVar

from atomic import platform
from atomic.errors import AtomicError
from atomic.generation import End
from atomic.model import Model
from atomic.plan import Plan
from atomic.serve.details import Details, details_of
from atomic.serve.failures import Refusal, invalid
from atomic.store.names import Located

if TYPE_CHECKING:
    from atomic.serve.remote import Remote

_HEADROOM = 256 << 20  # of the machine's memory, for the replies under way
_TOKEN_BYTES = 700  # of a tokenizer and its grammars, for each token of its vocabulary
_SCAN_SECONDS, _SCAN_SECONDS_IF_LOADED = 1, 30  # at least, between two looks for models
_HUB_HOST = r"^(hf|huggingface)\.co/"
_FOR_EVER = 100 * 365 * 86400  # seconds; a date much later could not be written
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"

_Result = TypeVar("_Result")


def seconds_in(value: object) -> float:
    """Reads Ollama's `keep_alive`: seconds, or a text such as "1h30m". Negative means for ever."""
    seconds: float
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,20}", value):
        seconds = int(value)
    elif isinstance(value, str) and len(value) < 99 and re.fullmatch(f"[-+]?({_SPAN})+", value):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, value))
        seconds *= -1 if value.startswith("-") else 1
    else:
        raise ValueError('give a number of seconds, or a duration such as "5m"')
    return seconds if 0 <= seconds < _FOR_EVER else math.inf


def key_of(name: str) -> str:
    """Returns what all the spellings of a model's name have in common."""
    return name.lower().removesuffix(":latest")


class Served:
    """A model, loaded or not. `plan` tells what `load` is going to take, at little cost."""

    def __init__(
        self, name: str, origin: Located, load: Callable[[], Model], plan: Callable[[], Plan]
    ) -> None:
        self.name, self.origin, self.path = name, origin, origin.path
        self._load, self._plan = load, plan
        self._model: Model | None = None
        self._details: Details | None = None
        self._size = 0
        # `Models` works on these, on the event loop:
        self._holders: set[ExitStack] = set()  # one for each call
        self._waiters: set[ExitStack] = set()
        self._arrival: asyncio.Task[None] | None = None  # lets the waiters in
        self._used = 0.0  # Unix time
        self._keep_alive = math.inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def loaded(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Model:
        """For a call that holds it."""
        assert self._model
        return self._model

    @property
    def memory(self) -> int:
        """In bytes, with its prefix cache."""
        return self._size + model.cache.size if (model := self._model) else 0

    @property
    def expires(self) -> float:
        """The Unix time at which it is unloaded if no other call comes."""
        return (time.time() if self._holders else self._used) + self._keep_alive

    def details(self) -> Details:
        if not (self._details and self._details.size):
            self._details = details_of(self.path)
        return self._details


def _size_of(plan: Plan) -> int:
    """Returns about the bytes that a loaded model takes, packed or mapped."""
    mapped = sum(tensor.size for tensor in plan.file.tensors.values())
    return max(plan.arena.size, mapped) + _TOKEN_BYTES * plan.vocabulary


def _generates(model: Model) -> bool:
    return model.task == "generate"


def _close(models: list[Model]) -> None:
    """Takes the model out of the list, so that nothing refers to it when memory is given back."""
    model = models.pop()
    while _generates(model) and model.scheduler.running_count():  # cancelled, in their last pass
        time.sleep(0.005)
    if model.cache.backing:
        model.cache.backing.flush()
    model.close()
    del model
    gc.collect()
    platform.return_freed_memory()


class Models:
    """Used on the event loop. Models load and leave one at a time, on a thread.

    `named` are those of the command line, and `scan` gives any others. Together the loaded ones
    take no more than `most_bytes`, nor more than the machine has.
    """

    def __init__(
        self,
        named: Sequence[Served],
        scan: Callable[[], Iterable[Served]] | None = None,
        most_bytes: float = math.inf,
        token_limit: int | None = None,
        larger: "Served | Remote | None" = None,
        escalate_below: float | None = None,
        decline_below: float | None = None,
    ) -> None:
        self.token_limit = token_limit  # of a reply
        self.larger = larger  # answers the chats that the served model is in doubt about
        self.escalate_below = escalate_below  # the threshold of that doubt
        self.decline_below = decline_below  # for chats, in place of each file's
        self.on_end: Callable[[End], None] = lambda _: None
        self.on_load: Callable[[], None] = lambda: None
        self._named, self._scan, self._most_bytes = named, scan, most_bytes
        self._by_key, self._scanned_at = self._scanned(), time.monotonic()
        self._scanning: asyncio.Task[None] | None = None
        self._loaded: list[Served] = []
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1, "loader")
        self._released = asyncio.Event()
        self._leaving: Served | None = None  # takes no more calls, so that it comes to be idle
        self._tidying: set[asyncio.Task[None]] = set()

    @property
    def listed(self) -> list[Served]:
        return list(self._by_key.values())

    @property
    def loaded(self) -> list[Served]:
        return list(self._loaded)

    @property
    def generating(self) -> list[Model]:
        """The loaded models that have a scheduler."""
        return [each.model for each in self.loaded if _generates(each.model)]

    def _scanned(self) -> dict[str, Served]:
        found: dict[str, Served] = {}
        for each in (*self._named, *(self._scan() if self._scan else ())):
            found.setdefault(key_of(each.name), each)
        return found

    async def _rescan(self) -> None:
        try:
            self._by_key = await asyncio.to_thread(self._scanned)
        finally:
            self._scanning, self._scanned_at = None, time.monotonic()
        for gone in set(self._loaded).difference(self.listed):  # updated or removed
            self.keep(gone, 0)

    async def refresh(self, name: object) -> None:
        """Looks at the machine's models again. A request for a loaded one does not wait for it."""
        is_loaded = isinstance(name, str) and self._match(name) in self._loaded
        pause = _SCAN_SECONDS_IF_LOADED if is_loaded else _SCAN_SECONDS
        if self._scan and time.monotonic() - self._scanned_at >= pause:
            self._scanning = self._scanning or asyncio.create_task(self._rescan())
            if not is_loaded:
                await asyncio.shield(self._scanning)

    def _match(self, name: str) -> Served | None:
        """A name on the hub may come with its host, and without a tag if only one fits."""
        if served := self._by_key.get(key := key_of(name)):
            return served
        key = re.sub(_HUB_HOST, "", key)
        short = ((re.sub(_HUB_HOST, "", known), each) for known, each in self._by_key.items())
        fitting = [each for known, each in short if key in (known, known.partition(":")[0])]
        return fitting[0] if len(fitting) == 1 and "/" in key else None

    def find(self, name: str | None) -> Served:
        """Returns the model that a request names. With one model, any name means it."""
        if served := self._match(name or ""):
            return served
        listed = self.listed
        if len(listed) == 1 or (self._named and not name):
            return listed[0]
        names = ", ".join(each.name for each in listed)
        if not name:
            raise invalid("model", f"it is missing; give one of {names}")
        message = f"there is no model named {name[:80]!r}; give one of {names}"
        raise Refusal(404, message, "model_not_found", "model")

    def measure(self, served: Served) -> int:
        """Returns the bytes that a model needs. Refuses one that cannot run, or can never fit."""
        if (size := _size_of(served._plan())) > self._most_bytes:
            raise Refusal(
                507,
                f"{served.name} needs {math.ceil(size / 2**20):,} MB of memory; "
                "raise --max-memory, or use a smaller model",
            )
        return size

    def _opened(self, served: Served) -> Model:
        model = served._load()
        try:
            if _generates(model):
                chat = model.chat_format  # a file with no tokenizer is refused here
                with suppress(AtomicError):  # compiles the template ahead of the first request
                    chat.prompt([{"role": "user", "content": "Hello"}])
                model.scheduler.on_end = lambda end: self.on_end(end)
        except AtomicError:
            model.close()
            raise
        return model

    def _seat(self, served: Served, model: Model) -> None:
        served._model, served._size, served._details = model, _size_of(model.engine.plan), None
        served._used, served._keep_alive = time.time(), math.inf
        self._loaded.append(served)

    def preload(self, served: Served) -> None:
        """Loads a model before the server starts."""
        if self._most_bytes < math.inf:
            self.measure(served)
        self._seat(served, self._opened(served))

    async def hold(self, served: Served, until: ExitStack) -> Served:
        """Loads a model if need be, and keeps it loaded until the stack is closed."""
        if until in served._holders:  # it would wait for itself if the model were leaving
            return served
        until.callback(self._release, served, until)
        if served.loaded and served is not self._leaving:
            served._holders.add(until)
            return served
        served._waiters.add(until)
        if not served._arrival:
            served._arrival = asyncio.create_task(self._admit(served))
            # Or asyncio would log an error that nobody waits for any more.
            served._arrival.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(served._arrival)
        return served

    def keep(self, served: Served, seconds: float) -> None:
        """Unloads a loaded model once it has been idle for so long."""
        served._keep_alive, served._used = seconds, time.time()
        self._set_timer(served)

    async def unload(self, served: Served) -> None:
        """Returns once an idle model has left. A busy one leaves after its last call."""
        self.keep(served, 0)
        if served.loaded and not served._holders:
            await asyncio.shield(self._tidy_soon(served))

    def _release(self, served: Served, call: ExitStack) -> None:
        served._holders.discard(call)
        served._waiters.discard(call)
        served._used = time.time()
        self._released.set()
        self._set_timer(served)
        if not self._tidying and len(self.loaded) > 1 and self._is_short(0):  # prefix caches grow
            self._tidy_soon()

    def _set_timer(self, served: Served) -> None:
        if served._timer:
            served._timer.cancel()
        if served.loaded and not served._holders and served._keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            served._timer = loop.call_later(served._keep_alive, self._tidy_soon, served)

    def _is_short(self, needed: int) -> bool:
        allowed = self._most_bytes - sum(each.memory for each in self.loaded)
        return needed > min(allowed, platform.available_memory() - _HEADROOM)

    def _in_order_of_leaving(self) -> list[Served]:
        movable = (each for each in self.loaded if each is not self.larger)
        return sorted(movable, key=lambda each: (bool(each._holders), each._used))

    async def _on_thread(self, work: Callable[..., _Result], argument: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, argument)

    async def _unload(self, served: Served) -> None:
        models, served._model = [served.model], None
        self._loaded.remove(served)
        self._set_timer(served)
        await self._on_thread(_close, models)

    def _tidy_soon(self, expired: Served | None = None) -> asyncio.Task[None]:
        self._tidying.add(task := asyncio.create_task(self._tidy(expired)))
        task.add_done_callback(self._tidying.discard)
        return task

    async def _tidy(self, expired: Served | None) -> None:
        async with self._turn:
            # A millisecond allows for the difference between the timer's clock and this one.
            if expired and expired.loaded and expired.expires <= time.time() + 0.001:
                if not expired._holders:
                    await self._unload(expired)
            elif expired:
                self._set_timer(expired)
            while len(order := self._in_order_of_leaving()) > 1 and self._is_short(0):
                if order[0]._holders:
                    break
                await self._unload(order[0])

    async def _make_room(self, served: Served, size: int) -> None:
        try:
            while served._waiters and (order := self._in_order_of_leaving()):
                if not self._is_short(size):
                    break
                if order[0]._holders:
                    self._leaving = self._leaving if self._leaving in order else order[0]
                    self._released.clear()
                    await self._released.wait()
                else:
                    await self._unload(order[0])
        finally:
            self._leaving = None

    async def _admit(self, served: Served) -> None:
        try:
            async with self._turn:
                if not served.loaded:
                    size = await self._on_thread(self.measure, served)
                    await self._make_room(served, size)
                    if served._waiters:
                        self._seat(served, await self._on_thread(self._opened, served))
                        self.on_load()
                served._holders |= served._waiters  # before the next in turn can unload it
        finally:
            served._waiters, served._arrival = set(), None

"""The one thread that runs models, and the jobs that the event loop hands to it."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from atomic.errors import AtomicError
from atomic.generation.batch import Batch
from atomic.generation.generation import Generation
from atomic.runtime.engine import Engine
from atomic.serve.failures import reported

# Waking the event loop and the client takes a core from the engine's threads, so tokens that come
# faster than this travel together.
_WAKE_SECONDS = 0.025


class Job:
    """The generations of one request. Made and awaited on the event loop."""

    def __init__(self, engine: Engine, generations: list[Generation], streamed: bool) -> None:
        self.engine, self.generations, self.streamed = engine, generations, streamed
        self.changed = asyncio.Event()
        # The scheduler's thread writes these:
        self.left = len(generations)
        self.error: AtomicError | None = None
        self.woken = 0.0

    async def progress(self) -> bool:
        """Waits for more text, or for the end. Returns whether all has ended."""
        await self.changed.wait()
        self.changed.clear()
        ended = not self.left  # read first: an error is set before the count falls
        if self.error:
            raise self.error
        return ended


def _wake(jobs: set[Job]) -> None:
    for job in jobs:
        job.changed.set()


class Scheduler:
    """Runs so many generations of each model at a time, in the order of their arrival.

    Models take turns on the one thread, or their threads would fight for the cores.
    """

    def __init__(self, slots: int, on_end: Callable[[Generation], None]) -> None:
        self._slots, self._on_end = slots, on_end
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._batches: dict[Engine, Batch] = {}
        self._waiting: dict[Engine, deque[Generation]] = {}
        self._jobs: dict[Generation, Job] = {}  # of those running or waiting

    def running_count(self) -> int:
        return sum(len(batch.running) for batch in list(self._batches.values()))

    def waiting_count(self) -> int:
        return sum(map(len, list(self._waiting.values())))

    @contextmanager
    def started(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._work, args=[loop], name="scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._orders.put(None)
            thread.join()

    @contextmanager
    def running(self, job: Job) -> Iterator[Job]:
        """Leaving the block early stops the job."""
        self._orders.put(partial(self._add, job))
        try:
            yield job
        finally:
            if job.left:
                self._orders.put(partial(self._drop, job))

    def _add(self, job: Job) -> None:
        self._batches.setdefault(job.engine, Batch(job.engine))
        self._waiting.setdefault(job.engine, deque()).extend(job.generations)
        self._jobs.update(dict.fromkeys(job.generations, job))

    def _drop(self, job: Job) -> None:
        for generation in job.generations:
            if self._jobs.pop(generation, None):
                with suppress(ValueError):
                    self._waiting[job.engine].remove(generation)
                self._batches[job.engine].cancel(generation)
                self._on_end(generation)

    def _step(self, engine: Engine) -> set[Job]:
        """One pass. Returns the jobs that have something to tell."""
        batch, waiting, news = self._batches[engine], self._waiting[engine], set[Job]()
        while waiting and len(batch.running) < self._slots:
            batch.add(waiting.popleft())
        if not batch.running:
            return news
        for generation, error in batch.step().items():
            self._on_end(generation)
            job = self._jobs.pop(generation)
            if error:
                job.error = reported(error.__cause__) if error.__cause__ else error
            job.left -= 1
            news.add(job)
        now = time.monotonic()
        for generation in batch.running:
            job = self._jobs[generation]
            if job.streamed and generation.pieces and now - job.woken >= _WAKE_SECONDS:
                job.woken = now
                news.add(job)
        return news

    def _abandon_all(self, error: Exception) -> set[Job]:
        """After a failure that is no one generation's, none of their states can be trusted."""
        failure = error if isinstance(error, AtomicError) else reported(error)
        jobs = set(self._jobs.values())
        for job in jobs:
            job.error = failure
        for table in (self._jobs, self._batches, self._waiting):
            table.clear()
        return jobs

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            news: set[Job] = set()
            try:
                while not self._jobs or not self._orders.empty():
                    if (order := self._orders.get()) is None:
                        return
                    order()
                for engine in self._batches:
                    news |= self._step(engine)
            except Exception as error:
                news |= self._abandon_all(error)
            if news:
                loop.call_soon_threadsafe(_wake, news)

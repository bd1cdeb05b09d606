"""Runs whatever is in flight for one model, from any thread or coroutine, in shared passes.

A caller that is alone runs its passes itself, so it pays for no hand-over and Ctrl-C reaches it.
For several callers, or a coroutine, a thread runs them, and ends when nothing is left to run.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

from atomic.errors import InputError
from atomic.generation.batch import Batcher
from atomic.generation.events import End, Event, Failure
from atomic.generation.generation import Generation, Resources, Task
from atomic.generation.request import Request
from atomic.platform.locks import importing

DEFAULT_SLOTS = 16

# Waking a caller takes a core from the engine's threads, so faster tokens travel together.
_WAKE_SECONDS = 0.025

Indexed = tuple[int, Event]


class Job:
    """The replies that one caller waits for, numbered from 0. Leaving its `with` stops them.

    Nothing runs before the first wait. Iterating it gives each event with its reply's number.
    """

    def __init__(self, scheduler: "Scheduler", streamed: bool) -> None:
        self._scheduler, self._streamed = scheduler, streamed
        self.backlog: float = 256  # unread events, at which a stream pauses and lends its slots
        self.count = 0  # of its replies
        self._open: set[int] = set()  # replies whose last event has not been taken
        # The scheduler works on these:
        self._waiting: deque[tuple[int, Task]] = deque()
        self._running: dict[Generation, int] = {}
        self._mailbox: deque[Indexed] = deque()
        self._wake: Callable[[], None] | None = None  # while the caller waits for the thread
        self._woken = 0.0
        self._queued = time.perf_counter()  # when it arrived, or last got a slot
        self._due = self._on_thread = self._closed = False

    @property
    def unfinished(self) -> int:
        return 0 if self._closed else len(self._open)

    def add(self, request: Request) -> range:
        """Checks a request, and builds its prompt and grammar. Returns its replies' numbers."""
        tasks = self._scheduler.prepare(request)
        numbers = range(self.count, self.count + len(tasks))
        self.count = numbers.stop
        self._open.update(numbers)
        self._waiting.extend(zip(numbers, tasks, strict=True))
        return numbers

    def _taken(self) -> list[Indexed]:
        self._due, events = False, []
        for _ in range(len(self._mailbox)):
            number, event = self._mailbox.popleft()
            if number in self._open:
                events.append((number, event))
            if isinstance(event, End | Failure):
                self._open.discard(number)
        return events

    def _abort(self, error: Exception) -> None:
        """Fails each reply that has not ended, whatever state it is in."""
        self._running, self._waiting = {}, deque()
        self._mailbox.extend([(number, Failure(error)) for number in sorted(self._open)])
        self._due = True

    def take(self) -> list[Indexed]:
        """Waits for a reply to end or, if streamed, for a pass. Returns the events until then."""
        while self.unfinished and not self._due:
            if not self._scheduler._step_here(self):
                self._scheduler._hand_over(self, (woken := threading.Event()).set)
                woken.wait()
        return self._taken()

    async def atake(self) -> list[Indexed]:
        """As `take`, for a coroutine."""
        with importing:
            import asyncio

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        if self.unfinished:
            self._scheduler._hand_over(self, wake)
            await woken.wait()
        return self._taken()

    def __iter__(self) -> Iterator[Indexed]:
        with self:
            while self.unfinished:
                yield from self.take()

    def close(self) -> None:
        """Stops its replies. What they have prefilled and decoded stays in the prefix cache."""
        self._closed = True
        self._scheduler._step_here(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scheduler:
    def __init__(
        self, shared: Resources, prepare: Callable[[Request], list[Task]], slots: int
    ) -> None:
        self.shared, self.prepare = shared, prepare
        self.slots = slots  # replies in a pass
        self.on_end: Callable[[End], None] = lambda _: None  # also told of cancelled replies
        self._batcher = Batcher(shared.engine)
        self._jobs: dict[Job, None] = {}  # in the order of their arrival
        self._reset()
        _schedulers.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # over the thread's life and the jobs' wake-ups
        self._turn = threading.RLock()  # through a pass; a signal's handler may ask again
        self._thread: threading.Thread | None = None
        self._passes = 0  # under way

    def running_count(self) -> int:
        return sum(len(job._running) for job in list(self._jobs))

    def waiting_count(self) -> int:
        return sum(len(job._waiting) for job in list(self._jobs))

    def _step_here(self, job: Job | None) -> bool:
        """Runs a pass for this job alone, unless others are being run. None only tidies up."""
        if self._thread or not self._turn.acquire(blocking=False):
            return False
        try:
            if job:
                self._jobs[job], job._on_thread = None, False
            self._step([job] if job else [])
        finally:
            self._turn.release()
        self._after_turn()
        return True

    def _after_turn(self) -> None:
        """Tidies up for a job that was closed while the turn was taken."""
        if not self._passes and any(job._closed for job in list(self._jobs)):
            self._step_here(None)

    def _hand_over(self, job: Job, wake: Callable[[], None]) -> None:
        with self._lock:
            self._jobs[job], job._on_thread, job._wake = None, True, wake
            if job._due:
                self._tell(job)
            if not self._thread:
                thread = threading.Thread(target=self._work, name="scheduler", daemon=True)
                thread.start()
                self._thread = thread

    def _tell(self, job: Job) -> None:
        with self._lock:
            wake, job._wake, job._due, job._woken = job._wake, None, True, time.monotonic()
        if wake:
            wake()

    def _work(self) -> None:
        while True:
            with self._turn:
                with self._lock:
                    jobs = [
                        job
                        for job in list(self._jobs)
                        if job._on_thread
                        and (job._running or job._waiting)
                        and (job._wake or not job._streamed or len(job._mailbox) < job.backlog)
                    ]
                    if not jobs or _exiting.is_set():
                        self._thread, jobs = None, []
                try:
                    self._step(jobs)
                except Exception as error:  # or the callers would wait for ever
                    for job in jobs:
                        job._abort(error)
                        self._tell(job)
            if not jobs:
                return self._after_turn()

    def _tidy(self) -> None:
        """Stops the closed jobs, and forgets those with nothing to run."""
        for job in list(self._jobs):
            if job._closed:
                job._waiting.clear()
                for generation in list(job._running):
                    self._retire(job, generation)
                self._tell(job)
            with self._lock:
                if not (job._running or job._waiting):
                    del self._jobs[job]

    def _retire(self, job: Job, generation: Generation) -> None:
        del job._running[generation]
        with suppress(Exception):  # a sequence that cannot be cached is only lost
            generation.close()
        if generation.end:
            self.on_end(generation.end)

    def _admit(self, jobs: list[Job]) -> None:
        """Gives each free slot to the job that has the fewest, and has waited longest for one."""
        while (waiting := [job for job in jobs if job._waiting]) and (
            sum(len(job._running) for job in jobs) < self.slots
        ):
            job = min(waiting, key=lambda each: (len(each._running), each._queued))
            job._queued = time.perf_counter()
            number, task = job._waiting.popleft()
            try:
                job._running[Generation(self.shared, task)] = number
            except Exception as error:
                job._mailbox.append((number, Failure(error)))
                self._tell(job)

    def _deliver(self, job: Job, failures: dict[Generation, Exception]) -> None:
        ended = False
        for generation, number in list(job._running.items()):
            events, generation.events = generation.events, []
            if generation in failures:
                events = [*(e for e in events if e is not generation.end)]
                events.append(Failure(failures[generation]))
            if generation.end or generation in failures:
                self._retire(job, generation)  # first, so that the caller finds it cached
                ended = True
            job._mailbox.extend([(number, event) for event in events])
        if not job._on_thread:
            job._due |= ended or job._streamed
        elif ended or (
            job._streamed and job._mailbox and time.monotonic() - job._woken >= _WAKE_SECONDS
        ):
            self._tell(job)

    def _step(self, jobs: list[Job]) -> None:
        # The collector may close a job in the middle of a pass, which must not take its rows away.
        outermost, self._passes = not self._passes, self._passes + 1
        try:
            if outermost:
                self._tidy()
            self._admit(jobs)
            callers = {each: job for job in jobs for each in job._running if not each.end}
            failures = self._batcher.step(callers) if callers else {}
            for job in jobs:
                self._deliver(job, failures)
        finally:
            self._passes -= 1

    def _after_fork(self) -> None:
        """In the child, which has none of the other threads, and so no pass that ends."""
        if self._thread or self._passes:
            error = InputError("this reply was under way when the process forked; ask again")
            for job in self._jobs:
                job._abort(error)
            self._jobs = {}
        self._reset()


_schedulers = weakref.WeakSet[Scheduler]()
_exiting = threading.Event()


@atexit.register
def _end_threads() -> None:
    """Or the interpreter would be taken apart under a pass."""
    _exiting.set()
    for scheduler in list(_schedulers):
        if thread := scheduler._thread:
            thread.join()


def _after_fork() -> None:
    for scheduler in _schedulers:
        scheduler._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

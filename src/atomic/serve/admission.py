"""The queue. It bounds the requests in the server, their memory, and the threads that read them."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from atomic.serve.failures import Refusal

_MOST_BYTES = 8 << 20  # of a body
_UPLOAD_SECONDS = 60
_SMALL = 1 << 20  # a footprint; requests up to it have a reserve that larger ones cannot take
_MEMORY, _RESERVE = 192 << 20, 64 << 20
_THREADS = {_SMALL: 4, 16 << 20: 2, _MEMORY: 1}  # by footprint, so that none waits for a far larger

_Result = TypeVar("_Result")


def footprint(data: bytes) -> int:
    """Returns a bound on the memory that this part of a body takes, read and parsed.

    One emoji widens a whole string to 4 bytes a character, and each value is a Python object.
    """
    values = len(data) - len(data.translate(None, b"[{,:"))
    return 12 * len(data) + 96 * values


def _full() -> Refusal:
    return Refusal(429, "the queue is full; try again, or raise --max-queue", "queue_full")


def _too_large(problem: str = f"is over {_MOST_BYTES >> 20} MiB") -> Refusal:
    return Refusal(413, f"the body {problem}; send less", "body_too_large")


@dataclass(eq=False)
class Place:
    footprint: int = 0
    upload: asyncio.Timeout | None = None  # while the body arrives


class Queue:
    """Used on the event loop.

    A request holds a place from before its body is read until its response is sent. When places or
    memory run out, the oldest unfinished upload gives way, so slow senders cannot keep others out.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._places: list[Place] = []  # oldest first
        self._lanes = {most: asyncio.Semaphore(count) for most, count in _THREADS.items()}
        self._pool = ThreadPoolExecutor(sum(_THREADS.values()), "prepare")

    def _evict(self, least_footprint: int) -> None:
        for place in self._places:
            if place.upload and place.footprint >= least_footprint:
                self._places.remove(place)
                if not place.upload.expired():
                    place.upload.reschedule(0)
                return
        raise _full()

    @contextmanager
    def place(self) -> Iterator[Place]:
        if len(self._places) >= self._length:
            self._evict(0)
        self._places.append(place := Place())
        try:
            yield place
        finally:
            if place in self._places:
                self._places.remove(place)

    def _charge(self, place: Place, part: bytes) -> None:
        place.footprint += footprint(part)
        if place.footprint > _MEMORY:
            raise _too_large("holds too many values")
        room = _MEMORY + _RESERVE * (place.footprint <= _SMALL)
        while part and place in self._places and sum(p.footprint for p in self._places) > room:
            self._evict(1)
        if place not in self._places:
            raise _full()

    async def read(self, place: Place, parts: AsyncIterable[bytes], declared: int) -> bytearray:
        """Returns the body. Only the bytes that have arrived count against the memory."""
        if declared > _MOST_BYTES:
            raise _too_large()
        data = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS) as place.upload:
                async for part in parts:
                    if len(data) + len(part) > _MOST_BYTES:
                        raise _too_large()
                    self._charge(place, part)
                    data += part
            return data
        except TimeoutError:
            if place not in self._places:
                raise _full() from None
            raise Refusal(408, f"the body took over {_UPLOAD_SECONDS} s; send it again") from None
        finally:
            place.upload = None
            del data  # or the error's traceback would keep it

    async def run(self, place: Place, work: Callable[[], _Result]) -> _Result:
        """Does a request's slow work on a thread, which stays taken even if its client leaves."""
        lane = next(lane for most, lane in self._lanes.items() if place.footprint <= most)

        def ended(future: "asyncio.Future[_Result]") -> None:
            lane.release()
            future.exception()  # or asyncio would log one that nobody waits for

        await lane.acquire()
        future = asyncio.get_running_loop().run_in_executor(self._pool, work)
        future.add_done_callback(ended)
        await asyncio.wait([future])
        try:
            return future.result()
        finally:
            del future  # its error refers to this frame, and so to the body

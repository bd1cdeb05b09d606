"""Sharing between threads, such that a forked process never waits for a thread that it lacks."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Held around a late import. A fork waits for it, or the child would wait for that module for ever.
# What a library would import by itself later on, we import beforehand and leave unused.
importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )


class Locks(dict[int, threading.RLock]):
    """One for each process. They are re-entrant, since a signal's handler may ask too."""

    @property
    def here(self) -> threading.RLock:
        return self.get(process := os.getpid()) or self.setdefault(process, threading.RLock())


class cached(Generic[T]):
    """`functools.cached_property`, without the lock that it has in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._name, self._compute(instance))
        return value

"""A plan made ready to run, and the batch-of-rows call that everything else is built on."""

import os
import threading
import time
import warnings
from array import array
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, NoReturn, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from atomic import _kernels, platform
from atomic._kernels import native
from atomic.errors import CLOSED, INT32_MAX, ContextError, InputError, Notice, StorageError
from atomic.plan import SINKS, Plan
from atomic.plan.steps import Step
from atomic.platform.locks import Locks
from atomic.runtime.packing import pack
from atomic.runtime.sequence import Sequence

P = ParamSpec("P")
T = TypeVar("T")

# Python sees Ctrl-C only between calls into C, so batches are cut to take about this long.
# Where the cuts fall does not change the bits.
_BATCH_SECONDS = 0.4
# A batch reads nearly all experts however few its rows, so it may take this long to give each a
# tile of them. Otherwise short batches would be slow by the row, and so be cut shorter still.
_EXPERTS_SECONDS = 2.0
# Multiply-adds a second on one thread of a slow CPU, until a pass has been timed.
_INITIAL_SPEED = 20e9
_INITIAL_SPEEDS = {"avx512": 70e9, "avxvnni": 40e9, "scalar": 0.5e9}
_ATTENTION_COST = 3  # of a float multiply-add, in integer ones
_ROW_MULTIPLE = 12  # whole tiles on every instruction set

_LONGEST_SEQUENCE = INT32_MAX - 2**16  # leaves the kernels room to round positions up


class Feed(NamedTuple):
    """Checked tokens for a sequence, and for how many of the last ones logits are wanted."""

    sequence: Sequence
    tokens: "array[int]"
    wanted: int
    # If the plan reveals hidden states, this gets those of as many of the last tokens as it holds.
    hidden: NDArray[np.float32] | None = None
    given: NDArray[np.float32] | None = None  # a row for each token, if the plan takes them

    def part(self, start: int, end: int) -> "Feed":
        """Returns the feed of its tokens from `start` up to `end`."""
        count = len(self.tokens)
        if start == 0 and end >= count:
            return self
        end = min(end, count)

        def among_last(rows: int) -> slice:
            return slice(max(0, start - count + rows), max(0, end - count + rows))

        wanted, hidden, given = among_last(self.wanted), self.hidden, self.given
        return Feed(
            self.sequence,
            self.tokens[start:end],
            wanted.stop - wanted.start,
            None if hidden is None else hidden[among_last(len(hidden))],
            None if given is None else given[start:end],
        )


class Workers:
    """A pool of threads. All who ask for the same count in one process get the same pool.

    So the threads of one model do not spin while another's work. They end when no engine has them.
    """

    count: int
    pool: native.Pool
    locks: Locks
    _turnstiles: Locks
    _callers: threading.local

    def __new__(cls, count: int) -> "Workers":
        if running := _workers.get(key := (os.getpid(), count)):
            return running
        self = super().__new__(cls)
        try:
            self.count, self.pool = count, native.Pool(count)
        except MemoryError:
            raise StorageError(f"the system refused to start {count} threads; use fewer") from None
        self.locks, self._turnstiles, self._callers = Locks(), Locks(), threading.local()
        # With a count of 1 the caller does all the work, so there is nothing to share.
        return self if count == 1 else _workers.setdefault(key, self)

    def in_turn(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` with the pool to itself, after a caller that is waiting already."""
        nested = getattr(self._callers, "inside", False)  # in a signal's handler
        try:
            self._callers.inside = True
            if not nested:  # A lock alone would go straight back to the thread that released it.
                with self._turnstiles.here, self.locks.here:
                    pass
            with self.locks.here:
                return work(*args, **kwargs)
        finally:
            self._callers.inside = nested


_workers = WeakValueDictionary[tuple[int, int], Workers]()  # by process and count


class Engine:
    def __init__(
        self, plan: Plan, workers: Workers, context: int | None, host: "Engine | None" = None
    ) -> None:
        """`host` runs the model that a draft head's plan is beside."""
        self.plan, self._host = plan, host
        self.workers = workers
        self.threads = threads = workers.count
        self.context = context
        self.longest = min(context or _LONGEST_SEQUENCE, _LONGEST_SEQUENCE)
        self.isa = _kernels.choose()
        self._scratch = plan.arena.workspace("threads", threads * native.SCRATCH_BYTES)
        self.arena: NDArray[np.uint8] = (
            host.arena if host else platform.allocate(plan.arena.size, huge=True)
        )
        for offset, values in plan.arena.constants:
            self.arena[offset : offset + values.nbytes] = values.view(np.uint8)
        self._runner: native.Runner | None = self.runner_of(plan.steps)
        self._long_runner = self.runner_of(plan.long_steps) if plan.short_context else None
        pack(plan, threads, lambda matrices: workers.in_turn(self.runner.pack, matrices))
        plan.file.check_unchanged()
        self._reads_file = bool(plan.arena.columns.keys() - plan.arena.packed.keys())
        bytes_per_weight = max(1, plan.weight_bytes / plan.token_work)
        self._speed = (
            _INITIAL_SPEEDS.get(self.isa.name, _INITIAL_SPEED) * min(threads, 4) / bytes_per_weight
        )

    def runner_of(self, steps: list[Step]) -> native.Runner:
        """Steps that work in this engine's memory."""
        pool, file = self.workers.pool, self.plan.file
        hosts = (self._host.plan.file, *self._host.plan.file.parts) if self._host else ()
        maps = [part.data for part in (file, *file.parts, *hosts)]
        structs = [(step.kind, step.for_binding()) for step in steps]
        return native.Runner(self.isa.table, pool, structs, maps, self.arena, self._scratch)

    @property
    def runner(self) -> native.Runner:
        if (runner := self._runner) is None:
            raise InputError(CLOSED)
        return runner

    def profile(self, nanoseconds: NDArray[np.int64] | None, cores: int) -> None:
        """From now on, cuts steps up for `cores`, and adds a `profile_t` to each step's row."""
        for runner in (self.runner, self._long_runner or self.runner):
            runner.profile(nanoseconds, cores)

    def check_open(self) -> None:
        _ = self.runner

    def check_weights(self) -> None:
        """Refuses what was computed so far, if passes read the model's file and it has changed."""
        if self._reads_file:
            self.plan.file.check_unchanged()

    def close(self) -> None:
        """Only lets go. A batch under way holds its runner, and that holds all that C reads."""
        self._runner = self._long_runner = None
        self.arena = np.empty(0, np.uint8)
        self.plan.arena.constants.clear()
        self.plan.file.close()
        self.workers = Workers(1)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be pickled; load it in each process, and pass saved sessions"
        )

    def check_fit(self, tokens: int, what: str) -> None:
        if tokens > self.longest:
            raise ContextError(
                f"{what} needs {tokens:,} tokens but the context holds {self.longest:,}; "
                "shorten it, or raise the context with -c (`context=` in Python)"
            )

    def draft_room(self, length: int) -> int:
        """Returns how many draft tokens may follow a text of `length` tokens.

        They stop short of a change of LongRoPE's factors, which a rollback would have to undo.
        """
        short = self.plan.short_context
        return min(short if short and length <= short else self.longest, self.longest) - length

    def run(self, feeds: list[Feed]) -> NDArray[np.float32]:
        """Feeds distinct sequences together; returns the wanted rows of logits, in order.

        If interrupted, each sequence is left whole, holding the tokens that it got to.
        """
        self.plan.require_task("generate")
        for feed in feeds:
            self.check_fit(len(feed.sequence.tokens) + len(feed.tokens), "the text")
            window = self.plan.window
            if window and 0 <= SINKS + window - len(feed.sequence.tokens) < len(feed.tokens):
                warning = (
                    "the model starts to forget: attention now sees only "
                    f"the first {SINKS} tokens and the latest {window:,}"
                )
                warnings.warn(warning, Notice, stacklevel=2)
        if self.plan.short_context:
            return self._run_long_rope(feeds, self.plan.short_context)
        return self._run(feeds, long=False)

    def _run_long_rope(self, feeds: list[Feed], short_context: int) -> NDArray[np.float32]:
        """The logits after n tokens come from a KV cache with the factors for a text of n."""
        parts: list[Feed] = []  # of each feed: one for the short factors, and one for the long
        for feed in feeds:
            sequence, tokens, wanted = feed[:3]
            cut = max(0, min(len(tokens), short_context - len(sequence.tokens)))
            short = max(0, wanted - (len(tokens) - cut))
            if not short and (sequence.long or cut < len(tokens)):
                cut = 0
            parts += feed.part(0, cut), feed.part(cut, len(tokens))
        is_long = np.repeat(np.arange(len(parts)) % 2, [part.wanted for part in parts])
        logits = np.empty((len(is_long), self.plan.vocabulary), np.float32)
        for long in (False, True):
            for sequence, tokens, *_ in parts[long::2]:
                if tokens and sequence.long != long:
                    twin = Sequence(self.plan, long)  # so that Ctrl-C leaves the sequence as it is
                    self._run([Feed(twin, sequence.tokens, 0)], long)
                    sequence.take_cache_of(twin)
            logits[is_long == long] = self._run(parts[long::2], long)
        return logits

    def _run(self, feeds: list[Feed], long: bool) -> NDArray[np.float32]:
        logits = np.empty((sum(feed.wanted for feed in feeds), self.plan.vocabulary), np.float32)
        waiting = deque((feed, 0) for feed in feeds if feed.tokens)
        written = 0
        while waiting:
            written += self.workers.in_turn(self._run_batch, waiting, logits[written:], long)
        return logits

    def _row_work(self, depth: int) -> int:
        depth = min(depth, self.plan.window or depth) + native.MAX_ROWS
        return self.plan.token_work + _ATTENTION_COST * self.plan.position_work * depth

    def batch_rows(self, depth: int, seconds: float = _BATCH_SECONDS) -> int:
        """How many rows take about that long, with so many tokens before them."""
        rows = max(1, min(native.MAX_ROWS, int(self._speed * seconds / self._row_work(depth))))
        return rows - rows % _ROW_MULTIPLE if _ROW_MULTIPLE < rows < native.MAX_ROWS else rows

    def most_rows(self, depth: int) -> int:
        """How many rows a batch takes, with so many tokens before them."""
        shape, rows = self.plan.shape, self.batch_rows(depth)
        tiles = _ROW_MULTIPLE * shape.get("experts", 0) // shape.get("experts_used", 1)
        return rows if rows >= tiles else min(tiles, self.batch_rows(depth, _EXPERTS_SECONDS))

    def _run_batch(
        self, waiting: deque[tuple[Feed, int]], logits: NDArray[np.float32], long: bool
    ) -> int:
        """Runs rows from the front of (feed, tokens done); returns how many logits it wrote."""
        depth = max(len(feed.sequence.tokens) for feed, _ in waiting)
        limit = self.most_rows(depth)
        batch, rows, written = [], 0, 0
        while waiting and rows < limit:
            feed, start = waiting.popleft()
            sequence, tokens, wanted, hidden, given = feed.part(start, start + limit - rows)
            if start + len(tokens) < len(feed.tokens):
                waiting.appendleft((feed, start + len(tokens)))
            pages = sequence.make_room(len(tokens))
            batch.append((sequence.tokens, tokens, sequence.state, pages, wanted, hidden, given))
            rows += len(tokens)
            written += wanted

        started = time.perf_counter()
        ((long and self._long_runner) or self.runner).run(batch, logits)
        self.check_weights()
        if rows >= min(limit, 4 * _ROW_MULTIPLE):  # a shorter batch is slower by the row
            self._speed = rows * self._row_work(depth) / max(time.perf_counter() - started, 1e-6)
        return written

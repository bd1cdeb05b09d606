"""A plan made ready to run, and the batch-of-rows call that everything else is built on."""

import time
import warnings
from array import array
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from atomic import _kernels, platform
from atomic._kernels import native
from atomic.errors import CLOSED, INT32_MAX, ContextError, InputError, Notice, StorageError
from atomic.plan.arena import round_up
from atomic.plan.kv import SINKS
from atomic.plan.plan import Plan
from atomic.plan.steps import Matrix, Step
from atomic.platform.locks import Locks, importing
from atomic.runtime.sequence import Sequence
from atomic.store.gguf import Tensor

_PACK_BYTES = 16 << 20  # of the file in memory at once while packing

# Python sees Ctrl-C only between calls into C, so batches are cut to take about this long.
# Where the cuts fall does not change the bits.
_BATCH_SECONDS = 0.4
_FIRST_GUESS = 20e9  # multiply-adds a second on one thread
_FIRST_GUESS_SCALAR = 0.5e9
_ATTENTION_COST = 3  # of a float multiply-add, in integer ones
_ROW_MULTIPLE = 12  # whole tiles on every instruction set

_LONGEST_SEQUENCE = INT32_MAX - 2**16  # leaves the kernels room to round positions up

# Told how many matrices have been packed, and of how many, while a model loads.
on_packing = ContextVar[Callable[[int, int], None] | None]("on_packing", default=None)


class Feed(NamedTuple):
    """Checked tokens for a sequence, and for how many of the last ones logits are wanted."""

    sequence: Sequence
    tokens: "array[int]"
    wanted: int


def _as_q8_0(stored: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.uint8]:
    with importing:
        import gguf

    kinds = gguf.GGMLQuantizationType
    with np.errstate(all="ignore"):  # NaN stays NaN, and is reported when it reaches the logits
        values = gguf.dequantize(stored, kinds(tensor.type.number))
        return np.ascontiguousarray(gguf.quantize(values, kinds.Q8_0))


class Workers:
    """Threads, which a model shares with its draft so that neither spins while the other works."""

    def __init__(self, count: int) -> None:
        self.count = count
        try:
            self.pool = native.Pool(count)
        except MemoryError:
            raise StorageError(f"the system refused to start {count} threads; use fewer") from None
        self.locks = Locks()

    def close(self) -> None:
        """The threads end once no runner has them."""
        self.pool = native.Pool(1)


class Engine:
    def __init__(self, plan: Plan, workers: Workers, context: int | None) -> None:
        self.plan = plan
        self.workers = workers
        self.threads = threads = workers.count
        self.context = context
        self.longest = min(context or _LONGEST_SEQUENCE, _LONGEST_SEQUENCE)
        self.isa = _kernels.choose()
        self._scratch = plan.arena.workspace("threads", threads * native.SCRATCH_BYTES)
        self.arena = platform.allocate(plan.arena.size, huge=True)
        for offset, values in plan.arena.constants:
            self.arena[offset : offset + values.nbytes] = values.view(np.uint8)
        self._runner: native.Runner | None = self.runner_of(plan.steps)
        self._pack()
        one_thread = _FIRST_GUESS_SCALAR if self.isa.name == "scalar" else _FIRST_GUESS
        self._speed = one_thread * min(threads, 4)

    def runner_of(self, steps: list[Step]) -> native.Runner:
        """Steps that work in this engine's memory."""
        pool, file = self.workers.pool, self.plan.file
        maps = [part.data for part in (file, *file.parts)]
        structs = [(step.kind, step.for_binding()) for step in steps]
        return native.Runner(self.isa.table, pool, structs, maps, self.arena, self._scratch)

    @property
    def runner(self) -> native.Runner:
        if (runner := self._runner) is None:
            raise InputError(CLOSED)
        return runner

    def check_open(self) -> None:
        _ = self.runner

    def close(self) -> None:
        """Only lets go. A batch under way holds its runner, and that holds all that C reads."""
        self._runner = None
        self.arena = np.empty(0, np.uint8)
        self.plan.arena.constants.clear()
        self.plan.file.close()
        self.workers.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be pickled; load it in each process, and pass saved sessions"
        )

    def _pack(self) -> None:
        file = self.plan.file
        if foreign := {t.type.name for t in file.tensors.values() if not t.type.has_kernels}:
            warning = (
                f"there are no kernels for {', '.join(sorted(foreign))}; "
                "it is converted to Q8_0, which takes time and more memory"
            )
            warnings.warn(warning, Notice, stacklevel=2)
        for done, (name, panels) in enumerate(self.plan.arena.packed.items()):
            if report := on_packing.get():
                report(done, len(self.plan.arena.packed))
            tensor = file.tensors[name]
            kind, cols = self.plan.arena.format_of(name), self.plan.arena.columns[name]
            stored = tensor.stored().reshape(-1, tensor.type.bytes_of(cols))
            budget = _PACK_BYTES if tensor.type.has_kernels else _PACK_BYTES // 32
            step = round_up(budget // stored.shape[1] + 1, native.STRIP)
            for row in range(0, len(stored), step):
                rows = stored[row : row + step]
                ready = rows if tensor.type.has_kernels else _as_q8_0(rows, tensor)
                source = Matrix(name, ready.ctypes.data, 0, kind.number, len(rows), cols, False)
                self.runner.pack(vars(source), panels + row * kind.bytes_of(round_up(cols)))
                platform.let_go(tensor.file, tensor.offset + row * stored.shape[1], rows.nbytes)
        for part in (file, *file.parts):
            platform.let_go(part.data, 0, len(part.data))

    def check_fit(self, tokens: int, what: str) -> None:
        if tokens > self.longest:
            raise ContextError(
                f"{what} needs {tokens:,} tokens but the context holds {self.longest:,}; "
                "shorten it, or raise the context with -c (`context=` in Python)"
            )

    def run(self, feeds: list[Feed]) -> NDArray[np.float32]:
        """Feeds distinct sequences together; returns the wanted rows of logits, in order.

        If interrupted, each sequence is left whole, holding the tokens that it got to.
        """
        for feed in feeds:
            self.check_fit(len(feed.sequence.tokens) + len(feed.tokens), "the text")
            window = self.plan.window
            if window and 0 <= SINKS + window - len(feed.sequence.tokens) < len(feed.tokens):
                warning = (
                    "the model starts to forget: attention now sees only "
                    f"the first {SINKS} tokens and the latest {window:,}"
                )
                warnings.warn(warning, Notice, stacklevel=2)
        logits = np.empty((sum(feed.wanted for feed in feeds), self.plan.vocabulary), np.float32)
        waiting = deque((feed, 0) for feed in feeds if feed.tokens)
        written = 0
        while waiting:
            with self.workers.locks.here:
                written += self._run_batch(waiting, logits[written:])
        return logits

    def _row_work(self, depth: int) -> int:
        depth = min(depth, self.plan.window or depth) + native.MAX_ROWS
        return self.plan.token_work + _ATTENTION_COST * self.plan.position_work * depth

    def batch_rows(self, depth: int, seconds: float = _BATCH_SECONDS) -> int:
        """How many rows take about that long, with so many tokens before them."""
        rows = max(1, min(native.MAX_ROWS, int(self._speed * seconds / self._row_work(depth))))
        return rows - rows % _ROW_MULTIPLE if _ROW_MULTIPLE < rows < native.MAX_ROWS else rows

    def _run_batch(self, waiting: deque[tuple[Feed, int]], logits: NDArray[np.float32]) -> int:
        """Runs rows from the front of (feed, tokens done); returns how many logits it wrote."""
        depth = max(len(feed.sequence.tokens) for feed, _ in waiting)
        limit = self.batch_rows(depth)
        batch, rows, written = [], 0, 0
        while waiting and rows < limit:
            feed, start = waiting.popleft()
            tokens = feed.tokens[start : start + limit - rows]
            left = len(feed.tokens) - start - len(tokens)
            if left:
                waiting.appendleft((feed, start + len(tokens)))
            wanted = max(0, min(len(tokens), feed.wanted - left))
            sequence = feed.sequence
            pages = sequence.make_room(len(tokens))
            batch.append((sequence.tokens, tokens, sequence.state, pages, wanted))
            rows += len(tokens)
            written += wanted

        started = time.perf_counter()
        self.runner.run(batch, logits)
        if rows >= min(limit, 4 * _ROW_MULTIPLE):  # a shorter batch is slower by the row
            self._speed = rows * self._row_work(depth) / max(time.perf_counter() - started, 1e-6)
        return written

"""A batch job on Ray Data. Workers answer chunks of rows, and only the driver writes."""

import json
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from atomic import Model
from atomic.batch.job import Answer, BatchJob
from atomic.batch.rows import Row
from atomic.errors import AtomicError, InputError, StorageError

_BATCHES_IN_A_CHUNK = 4  # a chunk's last batch runs part empty, and a kill loses whole chunks

Loader = Callable[[int], Model]  # of a number of threads


class _Worker:
    def __init__(self, job: BatchJob, load: Loader, threads: int) -> None:
        self._job, self._load, self._threads = job, load, threads
        self._model: Model | None = None

    def __call__(self, chunk: dict[str, Any]) -> dict[str, str]:
        try:
            self._model = self._model or self._load(self._threads)
        except AtomicError as error:  # raised, it would reach the user inside a traceback
            return {"result": json.dumps({"error": str(error)})}
        answers = list(self._job.answers(self._model, pickle.loads(chunk["rows"])))
        return {"result": json.dumps({"answers": answers})}


def workers_for(threads: int | None) -> tuple[int, int]:
    """How many workers fit, and the threads of each: by default, the smallest node's CPUs."""
    nodes = ray.nodes()
    cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    threads = threads or min(filter(None, cpus), default=1)
    if not (workers := sum(count // threads for count in cpus)):
        raise InputError(f"no node of the Ray cluster has {threads} CPUs; add one, or lower -t")
    return workers, threads


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a chunk of long replies may take hours
    context.issue_detectors_config.detectors = []  # one searches the machine for a dashboard
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # the others write Ray's log files
            handler.setLevel(logging.CRITICAL)


def answers(
    job: BatchJob, rows: list[Row], load: Loader, workers: int, threads: int
) -> Iterator[Answer]:
    """In the order of the rows."""
    _configure()
    size = min(_BATCHES_IN_A_CHUNK * job.parallel, -(-len(rows) // workers))
    chunks = [{"rows": pickle.dumps(rows[at : at + size])} for at in range(0, len(rows), size)]
    workers = min(workers, len(chunks))
    try:
        results = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
            _Worker,
            fn_constructor_args=(job, load, threads),
            # A busy cluster may have room for fewer.
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
            num_cpus=threads,
        )
        for block in results.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(json.loads, block["result"]):
                if "error" in result:
                    raise InputError(f"on a Ray worker, {result['error']}")
                yield from result["answers"]
    except RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise StorageError(
            f"Ray failed ({reason}); check that every node has this version of Atomic, "
            "and run it again to resume"
        ) from None

"""Answer a file of prompts, or of OpenAI's batch requests."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, sampling, terminal
from atomic.errors import InputError, ModelError
from atomic.store import files

if TYPE_CHECKING:
    from atomic import Model
    from atomic.batch.job import Answer, Job
    from atomic.batch.output import Output
    from atomic.batch.rows import Row

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal for a bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_generation_arguments(parser)
    add = parser.add_argument
    add("input", metavar="IN.jsonl", help='a row a line, such as {"prompt": "Hello"}')
    add("-o", "--output", required=True, metavar="OUT.jsonl", help="resumed if it was begun")
    add("--raw", action="store_true", help="continue each prompt, without the chat template")
    add("-np", "--parallel", type=loading.at_least(1), default=16, metavar="N", help="rows: 16")
    add(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="run on Ray Data: a private Ray, or the cluster at HOST:PORT; -t is for each worker",
    )
    sampling.add_arguments(parser)


def _with(arguments: argparse.Namespace, **changes: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(arguments) | changes)


def _load(arguments: argparse.Namespace) -> tuple["Model", dict[str, Any]]:
    """The model, and all about it that decides an answer."""
    import hashlib

    model = loading.load_for_generation(arguments.model, arguments)
    identity = {"model": model.engine.plan.file.digest, "context": model.engine.context}
    identity |= {"kv": arguments.kv, "window": arguments.window}
    if arguments.chat_template_file is not None:
        identity["template"] = hashlib.sha256(model.chat_format.source.encode()).hexdigest()
    return model, identity


def _load_on_worker(
    arguments: argparse.Namespace, expected: dict[str, Any], threads: int
) -> "Model":
    model, identity = _load(_with(arguments, threads=threads))
    if identity != expected:
        raise ModelError("the model or its template is another file; copy it to every node")
    return model


@contextmanager
def _on_ray(
    arguments: argparse.Namespace, identity: dict[str, Any], job: "Job", rows: list["Row"]
) -> Iterator[Iterator["Answer"]]:
    from atomic import platform
    from atomic.batch import ray_cluster
    from atomic.store import names

    paths = {
        key: str(names.locate(name).path.absolute())
        for key in ("model", "draft")
        if (name := getattr(arguments, key)) is not None
    }
    if arguments.chat_template_file is not None:
        paths["chat_template_file"] = str(files.as_path(arguments.chat_template_file).absolute())
    load = partial(_load_on_worker, _with(arguments, **paths), identity)
    with ray_cluster.connected(
        arguments.ray, max(platform.default_threads(), arguments.threads or 1)
    ):
        from atomic.batch import ray_job

        workers, threads = ray_job.workers_for(arguments.threads)
        terminal.say(f"Ray workers: {workers}, threads in each: {threads}", terminal.DIM)
        yield ray_job.answers(job, rows, load, workers, threads)


def _write(answers: Iterator["Answer"], output: "Output", total: int) -> None:
    logged, before = time.monotonic(), output.done
    with terminal.progress_bar() as show:
        show(f"{before:,} of {total:,} rows", 0, total - before)
        for answer in answers:
            output.add(answer)
            show(
                label := f"{output.done:,} of {total:,} rows", output.done - before, total - before
            )
            if not sys.stderr.isatty() and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                terminal.say(label)


def _paths(arguments: argparse.Namespace) -> tuple[Path, Path]:
    source, target = files.as_path(arguments.input), files.as_path(arguments.output)
    if arguments.output == "-":
        raise InputError("the output must be a file, so that it can be resumed; name one with -o")
    if source.exists() and target.exists() and source.samefile(target):
        raise InputError(f"{target} is the input itself; name another file with -o")
    return source, target


def main(arguments: argparse.Namespace) -> None:
    from atomic.batch import ray_cluster
    from atomic.batch.job import Job
    from atomic.batch.output import claimed
    from atomic.batch.rows import digest, read

    options = sampling.options_of(arguments)
    source, target = _paths(arguments)
    rows = read(source)
    job = Job(options, arguments.raw, arguments.parallel)
    job.check_extras(rows)
    if on_ray := arguments.ray is not None:
        ray_cluster.check(arguments.ray)
    # Ray's driver only checks the model.
    model, identity = _load(_with(arguments, no_pack=True, threads=1) if on_ray else arguments)
    record = {"input": digest(rows), **identity, "raw": job.raw, **options}
    record = {key: value for key, value in record.items() if value is not None}

    with claimed(target, rows, record) as output:
        if output.done:
            terminal.say(f"{output.done:,} of {len(rows):,} rows were done before", terminal.DIM)
        if (left := rows[output.done :]) and on_ray:
            with _on_ray(arguments, identity, job, left) as answers:
                _write(answers, output, len(rows))
        else:
            _write(job.answers(model, left), output, len(rows))
    summary = f"{target}: {len(rows) - output.failed:,} answered, {output.failed:,} failed"
    terminal.say(summary + f"; the first is {output.first_failure}" * bool(output.failed))

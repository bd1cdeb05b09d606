"""Answer a file of prompts, or of OpenAI's batch requests."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atomic.cli import loading, sampling, terminal
from atomic.cli.loading import changed
from atomic.errors import InputError, ModelError
from atomic.store import files

if TYPE_CHECKING:
    from atomic import Model
    from atomic.batch.job import Answer, BatchJob
    from atomic.batch.output import Output
    from atomic.batch.rows import Row
    from atomic.store.names import Located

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
        const="auto",
        metavar="ADDRESS",
        help="run on the Ray at HOST:PORT, or the one that is found; -t is for each worker",
    )
    sampling.add_arguments(parser)


def _load(
    arguments: argparse.Namespace, origin: "Located | None" = None
) -> tuple["Model", dict[str, Any]]:
    """Returns the model, and all about it that decides an answer."""
    import hashlib

    model = loading.load_for_generation(arguments, parallel=arguments.parallel)
    model.origin = origin = origin or model.origin
    identity = {"model": model.engine.plan.digest, "context": model.engine.context}
    identity |= {"kv": arguments.kv, "window": arguments.window}
    if arguments.chat_template_file is not None:
        identity["template"] = hashlib.sha256(model.chat_format.source.encode()).hexdigest()
    if any(preset := [origin.system, origin.messages, origin.options]):
        identity["Modelfile"] = hashlib.sha256(json.dumps(preset).encode()).hexdigest()
    return model, identity


def _load_on_worker(
    arguments: argparse.Namespace, origin: "Located", expected: dict[str, Any], threads: int
) -> "Model":
    model, identity = _load(changed(arguments, threads=threads), origin)
    if identity != expected:
        raise ModelError("the model or its template is another file; copy it to every node")
    return model


@contextmanager
def _on_ray(
    arguments: argparse.Namespace,
    origin: "Located",
    identity: dict[str, Any],
    job: "BatchJob",
    rows: list["Row"],
) -> Iterator[Iterator["Answer"]]:
    from atomic.batch import ray_cluster
    from atomic.store import names

    paths: dict[str, object] = {"model": str(origin.path.absolute())}
    adapters = names.locate_adapters([*origin.adapters, *(arguments.lora or ())])
    paths["lora"] = [(path.absolute(), scale) for path, scale in adapters]
    if arguments.draft is not None:
        paths["draft"] = str(names.locate(arguments.draft).path.absolute())
    if arguments.chat_template_file is not None:
        paths["chat_template_file"] = str(files.as_path(arguments.chat_template_file).absolute())
    on_worker = changed(arguments, ctx_size=arguments.ctx_size or origin.context, **paths)
    load = partial(_load_on_worker, on_worker, origin, identity)
    with ray_cluster.connected(arguments.ray):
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
            label = f"{output.done:,} of {total:,} rows"
            show(label, output.done - before, total - before)
            if not sys.stderr.isatty() and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                terminal.say(label)


def _paths(arguments: argparse.Namespace) -> tuple[Path, Path]:
    source, target = files.as_path(arguments.input), files.as_path(arguments.output)
    if arguments.output == "-":
        raise InputError("the output must be a file, so that it can be resumed; name one with -o")
    if files.same_file(source, target):
        raise InputError(f"{target} is the input itself; name another file with -o")
    return source, target


def main(arguments: argparse.Namespace) -> None:
    from atomic.batch import ray_cluster
    from atomic.batch.job import BatchJob
    from atomic.batch.output import claimed, version_of
    from atomic.batch.rows import digest, read
    from atomic.store.names import locate

    options = sampling.options_of(arguments)
    source, target = _paths(arguments)
    rows = read(source, arguments.encoding, version := version_of(target))
    if on_ray := arguments.ray is not None:
        arguments.ray = ray_cluster.checked(arguments.ray)
    if version == 1 and arguments.model is not None:  # which used a model's file and no presets
        origin = locate(arguments.model)
        if origin.system or origin.messages or origin.options or origin.context:
            terminal.say("note: this job began without the model's Ollama presets, and so goes on")
        arguments.model = str(origin.path)
    # Ray's driver only checks the model.
    model, identity = _load(changed(arguments, no_pack=True, threads=1) if on_ray else arguments)
    job = BatchJob(
        loading.name_of(model, arguments.model), options, arguments.raw, arguments.parallel
    )
    record = {"input": digest(rows), **identity, "raw": job.raw, **options}
    for name in {"max_tokens", "seed"} - model.origin.options.keys():
        if record.get(name) == -1:  # the same job as without the flag
            del record[name]
    record = {key: value for key, value in record.items() if value is not None}

    with claimed(target, rows, record) as output:
        if output.done:
            terminal.say(f"{output.done:,} of {len(rows):,} rows were done before", terminal.DIM)
        if (left := rows[output.done :]) and on_ray:
            with _on_ray(arguments, model.origin, identity, job, left) as answers:
                _write(answers, output, len(rows))
        else:
            _write(job.answers(model, left), output, len(rows))
    summary = f"{target}: {len(rows) - output.failed:,} answered, {output.failed:,} failed"
    terminal.say(summary + f"; the first is {output.first_failure}" * bool(output.failed))

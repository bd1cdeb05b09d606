"""Measure the speed of prefill (pp) and decode (tg)."""

import argparse
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from atomic.cli import loading, terminal
from atomic.cli.loading import at_least
from atomic.errors import InputError

if TYPE_CHECKING:
    from atomic.bench.workload import Test
    from atomic.runtime import Engine

_PLOTTED_DEPTHS = [0, 512, 1024, 2048, 4096]
_MOST_SEQUENCES = 1024


def _counts(least: int) -> Callable[[str], list[int]]:
    return lambda text: [at_least(least)(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    add = parser.add_argument
    add("-p", "--n-prompt", type=_counts(0), default=[512], metavar="N,…", help="512; 0 skips it")
    add("-n", "--n-gen", type=_counts(0), default=[128], metavar="N,…", help="128; 0 skips it")
    add(
        "-d",
        "--n-depth",
        type=_counts(0),
        metavar="N,…",
        help="tokens of context; 0, or with --plot up to 4096",
    )
    add(
        "-np",
        "--parallel",
        type=_counts(1),
        default=[1],
        metavar="N,…",
        help="sequences that decode at once; 1",
    )
    add("-r", "--repetitions", type=at_least(1), default=5, metavar="N", help="5")
    add(
        "--against",
        action="append",
        default=[],
        metavar="PEER",
        help="also time a llama-bench program, `llama-cpp-python` or `pytorch`, in alternation",
    )
    add("--profile", action="store_true", help="also show the time in each kind of step")
    add("--plot", metavar="FILE", help="draw speed and memory against context, as .svg or .png")
    add("--json", action="store_true")


def _tests(arguments: argparse.Namespace) -> list["Test"]:
    from atomic.bench.workload import Test

    if max(arguments.parallel) > _MOST_SEQUENCES:
        raise InputError(f"-np asks for too many sequences; give at most {_MOST_SEQUENCES:,}")
    tests = []
    for depth in arguments.n_depth or ([0] if arguments.plot is None else _PLOTTED_DEPTHS):
        tests += [Test("pp", tokens, depth) for tokens in arguments.n_prompt if tokens]
        tests += [
            Test("tg", tokens, depth, sequences)
            for tokens in arguments.n_gen
            for sequences in arguments.parallel
            if tokens
        ]
    if not tests:
        raise InputError("there is nothing to measure; give -p or -n a number above 0")
    return tests


def _start(arguments: argparse.Namespace, context: int) -> tuple["Engine", float]:
    """Also gives the seconds that Python, the imports and the load took, without any download."""
    from atomic.store.names import locate

    importing = time.process_time()
    name = None if arguments.model is None else locate(arguments.model)
    started = time.perf_counter()
    engine = loading.load(name, arguments, context).engine
    return engine, importing + time.perf_counter() - started


def main(arguments: argparse.Namespace) -> None:
    from atomic import platform
    from atomic.bench.comparison import Comparison
    from atomic.bench.peers import Peer, short_names
    from atomic.bench.plot import checked_path, draw
    from atomic.cli import bench_encoder, bench_tables
    from atomic.plan import EncoderPlan

    tests = _tests(arguments)
    plot = None if arguments.plot is None else checked_path(arguments.plot)
    context = max(test.depth + test.tokens for test in tests)
    engine, startup = _start(arguments, context)
    engine.check_fit(context, "the test")
    if isinstance(engine.plan, EncoderPlan):
        bench_encoder.main(engine, engine.plan, arguments)
        return
    file, cpu = engine.plan.file, platform.cpu_name()
    names = short_names(arguments.against)
    if names and engine.plan.adapter_hash:
        raise InputError("peers would run without the adapter; leave out --against, or merge it")
    peers = [Peer(name, file.path, engine.threads) for name in names]
    machine = f"{cpu}, {engine.isa.name} kernels, threads: {engine.threads}"
    terminal.say(machine)

    comparison = Comparison(engine, peers, arguments.repetitions, arguments.profile)
    with terminal.progress_bar() as progress:
        results = comparison.run(tests, progress)
    for result in results:
        result["isa"], result["cpu"], result["startup_seconds"] = engine.isa.name, cpu, startup
        result["weight_bytes"] = sum(tensor.size for tensor in file.tensors.values())
    failures = (peer for result in results for peer in result["peers"] if "error" in peer)
    for note in dict.fromkeys(f"note: {peer['name']} {peer['error']}" for peer in failures):
        terminal.say(note)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        bench_tables.show(results, names)
    if plot:
        shown = {name: _printable(short) for name, short in names.items()}
        draw(plot, results, shown, _printable(f"{file.path.name}\n{machine}"))


def _printable(text: str) -> str:
    """An SVG can hold neither control characters nor the stray bytes of a file's name."""
    return terminal.harmless(text).encode(errors="replace").decode()

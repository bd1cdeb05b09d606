"""Measure the speed of prompt reading (pp) and generation (tg)."""

import argparse
import json
from typing import Any

from atomic._errors import InputError
from atomic.cli import _loading, _terminal
from atomic.cli._loading import at_least


def _counts(text: str) -> list[int]:
    return [at_least(0)(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _loading.add_arguments(parser)
    add = parser.add_argument
    add("-p", "--n-prompt", type=_counts, default=[512], metavar="N,…", help="512; 0 skips it")
    add("-n", "--n-gen", type=_counts, default=[128], metavar="N,…", help="128; 0 skips it")
    add("-d", "--n-depth", type=_counts, default=[0], metavar="N,…", help="tokens of context; 0")
    add("-r", "--repetitions", type=at_least(1), default=5, metavar="N", help="5")
    add(
        "--against",
        action="append",
        default=[],
        metavar="PEER",
        help="also time a llama-bench program, or `llama-cpp-python`, in alternation",
    )
    add("--json", action="store_true")


def _print_table(results: list[dict[str, Any]]) -> None:
    def cells(speeds: dict[str, Any]) -> list[str]:
        spread = f"{speeds['tok_s_min']:,.1f} to {speeds['tok_s_max']:,.1f}"
        return [f"{speeds['tok_s']:,.1f}", spread]

    compared = any(result["peers"] for result in results)
    rows = [["test", "engine", "depth", "tok/s", "range", "atomic/peer" if compared else ""]]
    for result in results:
        test, depth = f"{result['test']}{result['tokens']}", str(result["depth"])
        rows.append([test, "atomic", depth, *cells(result), ""])
        for peer in result["peers"]:
            if "error" in peer:
                rows.append([test, peer["name"], depth, "failed", "", ""])
            else:
                name = f"{peer['name']} {peer['setting']}"
                rows.append([test, name, depth, *cells(peer), f"{peer['ratio']:.2f}"])
    _terminal.print_table(rows, right_from=2)


def main(arguments: argparse.Namespace) -> None:
    from atomic import _os
    from atomic.bench import _peers, _speed

    tests = [
        _speed.Test(kind, tokens, depth)
        for depth in arguments.n_depth
        for kind, counts in (("pp", arguments.n_prompt), ("tg", arguments.n_gen))
        for tokens in counts
        if tokens
    ]
    if not tests:
        raise InputError("there is nothing to measure; give -p or -n a number above 0")
    model = _loading.load(arguments.model, arguments, max(t.depth + t.tokens for t in tests))
    engine, cpu = model._engine, _os.cpu_name()
    peers = [_peers.peer(name, engine.plan.file.path, engine.threads) for name in arguments.against]
    _terminal.say(f"{cpu}, {engine.isa.name} kernels, threads: {engine.threads}")

    results = []
    with _terminal.progress_bar() as progress:
        for done, test in enumerate(tests):
            progress(f"{test.kind}{test.tokens} at depth {test.depth}", done, len(tests))
            runs, others = _speed.measure(model, test, arguments.repetitions, peers)
            results.append(
                {
                    "test": test.kind,
                    "tokens": test.tokens,
                    "depth": test.depth,
                    "threads": engine.threads,
                    **_speed.summary(runs),
                    "isa": engine.isa.name,
                    "cpu": cpu,
                    "peak_rss_bytes": _os.peak_rss(),
                    "peers": [other.beside(runs) for other in others],
                }
            )
            for other in others:
                if other.error:
                    _terminal.say(f"note: {other.name} {other.error}")
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        _print_table(results)
        _terminal.say(f"peak memory: {_terminal.megabytes(_os.peak_rss())}")

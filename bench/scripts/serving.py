"""The server's speed, beside the library's and llama.cpp's.

Run as `python -m bench.scripts.serving MODEL`. A speed is the tokens generated over the wall time,
the prefill of short prompts included. Speculation is off, and no two prompts start alike.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from random import Random
from statistics import median
from typing import Any, NamedTuple

import atomic
from atomic.generation import End, Request

from .client import Served, atomic_serve, serving

_PROMPT_TOKENS = 16
_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class Work(NamedTuple):
    prompts: list[list[int]]  # one for each client
    tokens: int
    bias: dict[int, float]  # against ending early


def _library(model: atomic.Model, work: Work) -> float:
    options = {"max_tokens": work.tokens, "logit_bias": work.bias, **_SAMPLING}
    started = time.perf_counter()
    job = model.submit(Request(prompt=work.prompts[0], options=options))
    (end,) = (event for _, event in job if isinstance(event, End))
    return end.usage.completion_tokens / (time.perf_counter() - started)


def _server(served: Served, work: Work) -> float:
    body = {"max_tokens": work.tokens, "logit_bias": work.bias, "stream": True, **_SAMPLING}
    bodies = [body | {"prompt": prompt} for prompt in work.prompts]
    with ThreadPoolExecutor(len(bodies)) as pool:
        started = time.perf_counter()
        usages = pool.map(partial(served.usage, "/v1/completions"), bodies)
        tokens: int = sum(usage["completion_tokens"] for usage in usages)
        return tokens / (time.perf_counter() - started)


def _batched(command: list[str], work: Work) -> float:
    """It neither samples nor serves, so it flatters llama.cpp."""
    sizes = f"-npp {_PROMPT_TOKENS} -ntg {work.tokens} -npl {len(work.prompts)}".split()
    done = subprocess.run(
        [*command, *sizes, "--output-format", "jsonl"], capture_output=True, text=True, check=True
    )
    lines = (done.stdout + done.stderr).splitlines()
    (result,) = (json.loads(line) for line in lines if line.startswith("{"))
    return len(work.prompts) * work.tokens / float(result["t"])


def _compare(served: Served, arguments: argparse.Namespace, stack: ExitStack) -> None:
    model = atomic.load(arguments.model, threads=arguments.threads, speculate=False)
    timers: dict[str, Callable[[Work], float]] = {
        "library": partial(_library, model),
        "atomic serve": partial(_server, served),
    }
    context = arguments.clients * (_PROMPT_TOKENS + arguments.tokens + 256)
    for flash in ("off", "on"):
        flags = [
            "-m",
            arguments.model,
            *f"-t {model.engine.threads} -c {context} -fa {flash}".split(),
        ]
        if arguments.llama_server:
            command = [arguments.llama_server, *flags, "-np", str(arguments.clients)]
            peer = stack.enter_context(serving(command))
            timers[f"llama-server -fa {flash}"] = partial(_server, peer)
        if arguments.llama_batched_bench:
            command = [arguments.llama_batched_bench, *flags]
            timers[f"llama-batched-bench -fa {flash}"] = partial(_batched, command)

    endings = model.tokenizer.vocabulary.endings
    random, bias = Random(0), {token: -100.0 for token in endings if token is not None}
    ids = model.tokenizer.encode("".join(map(chr, range(33, 127))))
    print(f"{'':28}  clients  median tok/s  range")
    for clients in sorted({1, arguments.clients}):
        speeds = {name: list[float]() for name in timers if clients == 1 or name != "library"}
        for _ in range(1 + arguments.repetitions):  # in alternation, after one to warm up
            prompts = [random.choices(ids, k=_PROMPT_TOKENS) for _ in range(clients)]
            for name, found in speeds.items():
                found.append(timers[name](Work(prompts, arguments.tokens, bias)))
        for name, (_, *found) in speeds.items():
            spread = f"{min(found):.1f} to {max(found):.1f}"
            print(f"{name:28}  {clients:7}  {median(found):12.1f}  {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a GGUF file")
    add("-t", "--threads", type=int)
    add("-n", "--tokens", type=int, default=128, help="of each reply")
    add("-r", "--repetitions", type=int, default=5)
    add("--clients", type=int, default=8)
    add("--llama-server", metavar="PROGRAM")
    add("--llama-batched-bench", metavar="PROGRAM")
    arguments = parser.parse_args()
    flags = "-np", arguments.clients, "--no-speculate"
    with ExitStack() as stack:
        command = atomic_serve(arguments.threads, arguments.model, *flags)
        _compare(stack.enter_context(serving(command)), arguments, stack)


if __name__ == "__main__":
    main()

"""`atomic bench` on an embedding or reranking model."""

import argparse
import json
import statistics
import time
from array import array

import numpy as np

from atomic.cli import terminal
from atomic.errors import InputError
from atomic.plan import EncoderPlan
from atomic.runtime import Engine, Text, TextRunner

_TOKENS_PER_THREAD = 2048  # in a run, unless -np says how many texts


def main(engine: Engine, plan: EncoderPlan, arguments: argparse.Namespace) -> None:
    unusable = {"-d": arguments.n_depth, "--against": arguments.against, "--plot": arguments.plot}
    unusable |= {"--profile": arguments.profile, "-n": arguments.n_gen not in ([128], [0])}
    if given := [flag for flag, value in unusable.items() if value]:
        raise InputError(f"{given[0]} is for models that generate text; leave it out")
    if not all(arguments.n_prompt):
        raise InputError("there is nothing to measure; give -p a number above 0")
    runner, random, results = TextRunner(engine, plan), np.random.default_rng(0), []
    for tokens in arguments.n_prompt:
        usual = max(1, _TOKENS_PER_THREAD * engine.threads // tokens)
        for count in [usual] if arguments.parallel == [1] else arguments.parallel:
            ids = random.integers(plan.vocabulary, size=(count, tokens)).tolist()
            texts, seconds = [Text(array("i", each), tokens) for each in ids], []
            for _ in range(1 + arguments.repetitions):  # the first warms up
                started = time.perf_counter()
                list(runner.run(texts))
                seconds.append(time.perf_counter() - started)
            rate = count / statistics.median(seconds[1:])
            results.append(
                {"tokens": tokens, "texts": count}
                | {"texts_per_second": rate, "tokens_per_second": rate * tokens}
            )
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    rows = [
        [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in result.values()]
        for result in results
    ]
    terminal.print_table([["tokens a text", "texts", "texts/s", "tokens/s"], *rows], right_from=0)

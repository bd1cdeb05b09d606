"""Stands in for llama-bench where llama.cpp is installed as `llama-cpp-python`."""

import argparse
import importlib
import json
import time

from atomic.bench._speed import Test


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("-t", "-p", "-n", "-d", "-r", "-fa"):
        parser.add_argument(flag, type=int, default=0)
    parser.add_argument("-m")
    parser.add_argument("-o")
    flags = parser.parse_args()
    test = Test("pp" if flags.p else "tg", flags.p or flags.n, flags.d)

    model = importlib.import_module("llama_cpp").Llama(
        flags.m,
        n_ctx=test.depth + test.tokens,
        n_threads=flags.t,
        n_threads_batch=flags.t,
        flash_attn=bool(flags.fa),
        verbose=False,
    )
    context, batches = test.token_ids(model.n_vocab())
    model.eval(batches[0])  # warm-up
    model.reset()
    model.eval(context)
    started = time.perf_counter()
    for batch in batches:
        model.eval(batch)
    print(json.dumps([{"avg_ts": test.tokens / (time.perf_counter() - started)}]))


if __name__ == "__main__":
    main()

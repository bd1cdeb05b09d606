"""Times a model with and without a random LoRA on all its layers' matrices, in turn.

python -m bench.scripts.lora MODEL...
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import atomic
from atomic.plan import Plan


def write_adapter(path: Path, plan: Plan, rank: int) -> None:
    writer, rng = gguf.GGUFWriter(path, plan.file.architecture), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name in sorted(name for name in plan.multiplied_tensors if name.startswith("blk.")):
        experts, rows, cols = (1, 1, *plan.file.tensors[name].shape)[-3:]
        for part, shape in (("a", (rank, cols)), ("b", (rows, rank))):
            values = rng.standard_normal((experts, *shape), np.float32) / 100
            writer.add_tensor(f"{name}.lora_{part}", values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(model: atomic.Model, feeds: list[list[int]]) -> float:
    session, started = model.session(), time.perf_counter()
    for ids in feeds:
        session.feed(ids)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-r", "--repetitions", type=int, default=7)
    parser.add_argument("-p", "--n-prompt", type=int, default=256)
    parser.add_argument("-n", "--n-gen", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    tests = {"decode": [[1]] * arguments.n_gen, "prefill": [list(range(arguments.n_prompt))]}
    print("| model | test | tok/s | with the adapter | ratio |\n|---|---|---|---|---|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            plain = atomic.load(name, threads=arguments.threads)
            write_adapter(path := Path(folder, "lora.gguf"), plain.engine.plan, arguments.rank)
            models = plain, atomic.load(name, threads=arguments.threads, lora=path)
        for test, feeds in tests.items():
            runs = range(arguments.repetitions + 1)  # the first warms up
            pairs = [[seconds(model, feeds) for model in models] for _ in runs][1:]
            base, tuned = sum(map(len, feeds)) / np.median(pairs, 0)
            ratio = statistics.median(without / with_it for without, with_it in pairs)
            print(f"| {Path(name).name} | {test} | {base:,.1f} | {tuned:,.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()

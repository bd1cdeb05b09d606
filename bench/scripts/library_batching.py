"""The library's ways to batch, beside `atomic batch`; and a short request behind a long prompt.

Run as `python -m bench.scripts.library_batching MODEL`. A speed is the replies' tokens over the
wall time, prefill included, from an empty prefix cache. `atomic batch` is timed less a run on one
short row, which leaves out its start-up. Every text must be that of the same request alone.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import atomic

from .client import serving

_SUBJECTS = "rivers bread chess volcanoes bees glass sleep money comets trains salt".split()  # noqa: SIM905
_FORMS = ["Write a story about {}.", "Explain {} to a child.", "List ten facts about {}."]
_WARM_UP = "Hello"
_SHORT_PROMPT, _SHORT_REPLY = 16, 32  # tokens

Replies = list[tuple[str, int]]  # the text and the number of tokens of each


class Run(NamedTuple):
    replies: Replies
    seconds: float


class Work(NamedTuple):
    model: str
    threads: int
    parallel: int
    prompts: list[str]
    tokens: int

    def load(self) -> atomic.Model:
        return atomic.load(self.model, threads=self.threads, parallel=self.parallel)

    def command(self, name: str, *words: str) -> list[str]:
        flags = ["-t", str(self.threads), "-np", str(self.parallel)]
        return [sys.executable, "-m", "atomic.cli", name, self.model, *words, *flags]


Way = Callable[[atomic.Model, Work], list[atomic.Reply]]


def _user(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _chat_alone(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    return [model.chat(_user(p), max_tokens=work.tokens, seed=1) for p in work.prompts]


def _chat_batch(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    return model.chat_batch(map(_user, work.prompts), max_tokens=work.tokens, seed=1)


def _achat(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    async def gathered() -> list[atomic.Reply]:
        replies = (model.achat(_user(p), max_tokens=work.tokens, seed=1) for p in work.prompts)
        return await asyncio.gather(*replies)

    return asyncio.run(gathered())


def _threads(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    def chat(prompt: str) -> atomic.Reply:
        return model.chat(_user(prompt), max_tokens=work.tokens, seed=1)

    with ThreadPoolExecutor(work.parallel) as pool:
        return list(pool.map(chat, work.prompts))


def _generate_batch(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    return model.generate_batch(work.prompts, max_tokens=work.tokens, seed=1)


def _generate_alone(model: atomic.Model, work: Work) -> list[atomic.Reply]:
    return [_generate_batch(model, work._replace(prompts=[p]))[0] for p in work.prompts]


def _library(way: Way, work: Work) -> Run:
    with work.load() as model:
        way(model, work._replace(prompts=[_WARM_UP], tokens=1))
        started = time.perf_counter()
        replies = way(model, work)
        seconds = time.perf_counter() - started
    return Run([(r.text, r.usage.completion_tokens) for r in replies if r.usage], seconds)


def _process(flags: list[str], work: Work) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows = ({"prompt": p, "max_tokens": work.tokens, "seed": 1} for p in work.prompts)
        source.write_text("\n".join(map(json.dumps, rows)))
        command = work.command("batch", str(source), "-o", str(output), *flags)
        started = time.perf_counter()
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stderr)
        answers = [json.loads(line) for line in output.read_bytes().splitlines()]
    return Run([(each["text"], each["usage"]["completion_tokens"]) for each in answers], seconds)


def _command(flags: list[str], work: Work) -> Run:
    start_up = _process(flags, work._replace(prompts=[_WARM_UP], tokens=1)).seconds
    replies, seconds = _process(flags, work)
    return Run(replies, seconds - start_up)


def _compare(work: Work, rounds: int, flags: list[str], alone: Way, ways: dict[str, Way]) -> None:
    """Prints each way's median speed, and its median ratio to the command's in the same round."""
    expected = _library(alone, work).replies
    tokens, command = sum(count for _, count in expected), " ".join(["atomic batch", *flags])
    runners = {command: partial(_command, flags)}
    runners |= {name: partial(_library, way) for name, way in ways.items()}
    speeds = {name: list[float]() for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            replies, seconds = runner(work)
            if replies != expected:
                sys.exit(f"error: {name} changed a reply")
            speeds[name].append(tokens / seconds)
    for name, found in speeds.items():
        ratio = median(a / b for a, b in zip(found, speeds[command], strict=True))
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"{name:20}{median(found):9.1f}{ratio:8.2f}  {spread}", flush=True)


def _latency(work: Work, rounds: int, long_prompt: int) -> None:
    with work.load() as model:
        ids, random = model.tokenizer.encode(" ".join(_SUBJECTS)), Random(0)
    with (
        serving(work.command("serve", "--no-speculate")) as served,
        ThreadPoolExecutor() as pool,
    ):

        def seconds(prompt_tokens: int, tokens: int) -> float:
            # The bias keeps the reply from ending early.
            body = {"max_tokens": tokens, "logit_bias": {ids[0]: 100}}
            prompt, started = random.choices(ids, k=prompt_tokens), time.perf_counter()
            served.usage("/v1/completions", body | {"prompt": prompt})
            return time.perf_counter() - started

        found = []
        for _ in range(rounds):
            alone, long = seconds(_SHORT_PROMPT, _SHORT_REPLY), pool.submit(seconds, long_prompt, 1)
            while not long.done() and not served.metric("atomic_replies_running"):
                time.sleep(0.01)
            found.append((alone, seconds(_SHORT_PROMPT, _SHORT_REPLY), long.result()))
    names = "a short request alone", f"behind {long_prompt:,} tokens", "that long request"
    for name, times in zip(names, zip(*found, strict=True), strict=True):
        print(f"{name:24}{median(times):8.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("-t", "--threads", type=int)
    add("-np", "--parallel", type=int, default=8, help="replies in a pass, and plain threads; 8")
    add("-n", "--tokens", type=int, default=96, help="of each reply, at most; 96")
    add("-r", "--rounds", type=int, default=3, help="3")
    add("--prompts", type=int, default=32, help="32")
    add("--long-prompt", type=int, default=3000, metavar="TOKENS", help="3,000; 0 skips it")
    flags = parser.parse_args()
    every = [form.format(subject) for form in _FORMS for subject in _SUBJECTS]
    with atomic.load(flags.model, threads=flags.threads) as model:
        threads = model.engine.threads
    prompts = list(islice(cycle(every), flags.prompts))
    work = Work(flags.model, threads, flags.parallel, prompts, flags.tokens)
    print(f"{'':20}{'tok/s':>9}{'ratio':>8}  range")
    chats = {"chat_batch": _chat_batch, "achat": _achat, f"{work.parallel} threads": _threads}
    _compare(work, flags.rounds, [], _chat_alone, dict(chats))
    _compare(work, flags.rounds, ["--raw"], _generate_alone, {"generate_batch": _generate_batch})
    if flags.long_prompt:
        _latency(work, flags.rounds, flags.long_prompt)


if __name__ == "__main__":
    main()

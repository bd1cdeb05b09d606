"""The first token of a long prompt, before and after a server with --cache-dir is killed.

Run as `python -m bench.scripts.restart MODEL`. The system's file cache stays warm.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import atomic

from .client import Served, atomic_serve, serving

_CHAT = "/v1/chat/completions"
_WORDS = ["read", "the", "file", "before", "you", "change", "it", "and", "run", "every", "test"]


def _first_token(served: Served, system: str, question: str) -> tuple[float, dict[str, Any]]:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 1, "seed": 0, "logprobs": True, "top_logprobs": 20}
    started = time.perf_counter()
    with served.request(_CHAT, body) as response:
        data = response.read()
    if response.status != 200:
        raise SystemExit(data.decode())
    return time.perf_counter() - started, json.loads(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-p", "--prompt-tokens", type=int, default=4000)
    arguments = parser.parse_args()
    with atomic.load(arguments.model, threads=1, pack=False) as model:
        words = " ".join(Random(0).choices(_WORDS, k=arguments.prompt_tokens))
        system = model.tokenizer.decode(model.tokenizer.encode(words)[: arguments.prompt_tokens])
    runs = [
        ("first start", "What is first?"),
        ("restart", "What is first?"),
        ("restart, another question", "And what comes last?"),
    ]
    print(f"{'':25}  prompt  cached  seconds  sooner")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        command = atomic_serve(arguments.threads, arguments.model, "--cache-dir", folder)
        for label, question in runs:
            with serving(command) as served:
                seconds, reply = _first_token(served, system, question)
                deadline = time.monotonic() + 60
                while not any(Path(folder).glob("*/*.tokens")) and time.monotonic() < deadline:
                    time.sleep(0.05)
            results.append((seconds, reply["choices"]))
            usage = reply["usage"]
            counts = (
                f"{usage['prompt_tokens']:6}  {usage['prompt_tokens_details']['cached_tokens']:6}"
            )
            print(f"{label:25}  {counts}  {seconds:7.3f}  {results[0][0] / seconds:5.1f}x")
    if results[0][1] != results[1][1]:
        raise SystemExit("the token or its logprobs differ after the restart")


if __name__ == "__main__":
    main()

"""Many requests over all protocols and several models, under a memory bound that forces evictions.

Run as `python -m bench.scripts.soak MODEL...`. A tenth of the requests are dropped. Each other
reply is compared with the one that the same request gets alone, from a server with no cache.
"""

import argparse
import http.client
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from atomic.serve.details import details_of

from .client import Served, atomic_serve, serving

Json = dict[str, Any]

_WORDS = ["the", "river", "counts", "seven", "stones", "and", "naïve", "çay", "falls", "42", "?"]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_TOOL = {"type": "function", "function": {"name": "check", "parameters": _SCHEMA}}
_VARIANTS: list[Json] = [
    {},
    {"n": 2},
    {"stop": ["e", "\n"]},
    {"logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"tools": [_TOOL], "tool_choice": "required"},
]
# The fields that hold a reply, in any of the protocols. The others hold ids, times and cache hits.
_COMPARED = {
    *("content", "text", "response", "delta", "thinking", "reasoning_content", "arguments"),
    *("logprob", "embedding", "embeddings", "finish_reason", "done_reason", "stop_reason"),
}
_ROUNDS = 10
_STRAYS = 0.02  # of the requests go to any model, and the rest to the one whose turn it is
_MOST_GROWTH = 16  # MB, from the second round to the last


class Case(NamedTuple):
    path: str
    body: Json
    status: int = 200


def _sentence(random: Random, *lengths: int) -> str:
    return " ".join(random.choices(_WORDS, k=random.choice(lengths)))


def _generation(number: int) -> Case:
    random = Random(number)
    text, tokens = _sentence(random, 3, 10, 20), random.randint(1, 12)
    # One in eight is long enough for the cache on disk.
    system = "You are a clerk. " + _sentence(Random(0), 250) * (number % 8 == 7)
    question = [{"role": "user", "content": text}]
    messages = [{"role": "system", "content": system}, *question]
    stream: Json = {"stream": random.random() < 0.5}
    seeded = stream | {"seed": number}
    openai = seeded | {"max_tokens": tokens}
    ollama = stream | {"options": {"seed": number, "num_predict": tokens}}
    responses = seeded | {"max_output_tokens": 16, "store": False}
    cases = [
        *(Case("/v1/chat/completions", openai | {"messages": messages} | v) for v in _VARIANTS),
        Case("/v1/chat/completions", {"messages": messages, "temperature": "hot"}, 400),
        Case("/v1/completions", openai | {"prompt": text}),
        Case("/v1/responses", responses | {"instructions": system, "input": text}),
        Case("/v1/messages", openai | {"system": system, "messages": question}),
        Case("/api/chat", ollama | {"messages": messages}),
        Case("/api/generate", ollama | {"system": system, "prompt": text}),
        Case("/completion", seeded | {"prompt": text, "n_predict": tokens}),
    ]
    return cases[number % len(cases)]


def _embedding(number: int) -> Case:
    random = Random(number)
    texts = [_sentence(random, 3, 10, 40) for _ in range(random.randint(1, 3))]
    cases = [
        Case("/v1/embeddings", {"input": texts}),
        Case("/api/embed", {"input": texts}),
        Case("/api/embeddings", {"prompt": texts[0]}),
    ]
    return cases[number % len(cases)]


def _leaves(value: object, place: str, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{place}{value.get('index', '')}.{key}", key)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, place, name)
    elif name in _COMPARED and value not in (None, ""):
        yield place, value


def _reply(served: Served, case: Case) -> dict[str, str]:
    """Returns the compared fields, joined so that it does not matter where a stream was cut."""
    with served.request(case.path, case.body) as response:
        data = response.read()
    if response.status != case.status:
        raise ValueError(f"status {response.status}: {data[:200]!r}")
    found = defaultdict[str, str](str)
    for line in data.splitlines():
        if case.status == 200 and (line := line.removeprefix(b"data: ")).startswith(b"{"):
            if (item := json.loads(line)).get("error") or item.get("type") == "error":
                raise ValueError(f"an error in mid-stream: {line[:200]!r}")
            for place, value in _leaves(item, item.get("type", ""), ""):
                found[place] += str(value)
    return found


def _drop(served: Served, case: Case, random: Random) -> None:
    """Hangs up after the first bytes of a long stream, or else within 50 ms."""
    if not case.body.get("stream"):
        with served.sent(case.path, case.body):
            return time.sleep(random.random() / 20)
    longer: Json = {key: 512 for key in case.body if key.endswith(("tokens", "predict"))}
    longer |= {key: {"num_predict": 512} for key in case.body if key == "options"}
    with served.request(case.path, case.body | longer) as response:
        if response.status != 200 or not response.read1():
            raise ValueError(f"a stream with status {response.status} ended early")
    return None


class Soak:
    def __init__(self, files: list[Path], distinct: int, turn: int) -> None:
        """Each model has so many `distinct` requests, and gets a `turn` of so many in a row."""
        self._names, self._turn = [file.stem for file in files], turn
        self._cases: list[list[Case]] = []
        for file in files:
            cases = map(_embedding if details_of(file).embeds else _generation, range(distinct))
            self._cases.append([c._replace(body=c.body | {"model": file.stem}) for c in cases])
        self._alone: list[list[dict[str, str]]] = []

    def ask_alone(self, served: Served) -> None:
        self._alone = [[_reply(served, case) for case in cases] for cases in self._cases]
        different = {str(reply) for replies in self._alone for reply in replies if reply}
        print(f"{sum(map(len, self._cases))} requests alone: {len(different)} different replies")

    def _failure(self, served: Served, number: int) -> str | None:
        random, count = Random(number), len(self._names)
        stray = random.random() < _STRAYS
        model = random.randrange(count) if stray else number // self._turn % count
        index = random.randrange(len(self._cases[model]))
        case, alone = self._cases[model][index], self._alone[model][index]
        try:
            if number % 10 == 0:
                _drop(served, case, random)
            elif (reply := _reply(served, case)) != alone:
                raise ValueError(f"{dict(reply)!s:.200} but alone {dict(alone)!s:.200}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            return f"request {number} to {self._names[model]} at {case.path}: {error!r}"
        return None

    def _emptied(self, served: Served) -> float:
        """Unloads every model, and returns the RSS in MB once it has stopped falling."""
        for name in self._names:
            _reply(served, Case("/api/generate", {"model": name, "keep_alive": 0}))
        for _ in range(600):
            before = served.metric("process_resident_memory_bytes")
            time.sleep(0.1)
            rss = served.metric("process_resident_memory_bytes")
            if not served.metric("atomic_models_loaded") and not rss < before:
                return rss / 2**20
        raise SystemExit("a model outlived its requests")

    def run(self, served: Served, requests: int, clients: int) -> list[str]:
        """Prints as it goes, and returns the failures. RSS is known on Linux alone."""
        failures, emptied = list[str](), list[float]()
        print("requests  failures  loads  RSS, MB  with no model")
        with ThreadPoolExecutor(clients) as pool:
            for part in range(_ROUNDS):
                numbers = range(requests * part // _ROUNDS, requests * (part + 1) // _ROUNDS)
                failures += filter(None, pool.map(partial(self._failure, served), numbers))
                loads = served.metric("atomic_model_loads_total")
                rss = served.metric("process_resident_memory_bytes") / 2**20
                emptied.append(self._emptied(served))
                row = f"{numbers.stop:8,}  {len(failures):8,}  {loads:5.0f}  {rss:7.1f}"
                print(f"{row}  {emptied[-1]:13.1f}", flush=True)
        if (growth := emptied[-1] - emptied[1]) > _MOST_GROWTH:
            failures.append(f"the memory grew by {growth:.0f} MB")
        return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="GGUF files, of chat and embedding models")
    add("--max-memory", required=True, metavar="MB", help="enough for each, but not for all")
    add("-t", "--threads", type=int)
    add("-n", "--requests", type=int, default=5000)
    add("--distinct", type=int, default=52, help="requests for each model")
    add("--clients", type=int, default=16)
    arguments = parser.parse_args()
    command = atomic_serve(arguments.threads, *arguments.models)
    turn = max(1, arguments.requests // _ROUNDS // 2 // len(arguments.models))
    soak = Soak(arguments.models, arguments.distinct, turn)
    with serving([*command, "--cache-ram", "0"]) as served:
        soak.ask_alone(served)
    with tempfile.TemporaryDirectory() as folder:
        command += ["--max-memory", arguments.max_memory, "--cache-ram", "16"]
        with serving([*command, "--cache-dir", folder, "--cache-disk", "64"]) as served:
            failures = soak.run(served, arguments.requests, arguments.clients)
    if failures:
        sys.exit("\n".join(failures[-20:]))


if __name__ == "__main__":
    main()

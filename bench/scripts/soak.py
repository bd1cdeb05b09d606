"""Many mixed requests, a tenth of them dropped mid-stream, with the server's memory over time."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import Any

from .client import Served

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_WORDS = ["the", "river", "counts", "seven", "stones", "and", "naïve", "çay", "falls", "42", "?"]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_TOOL = {"type": "function", "function": {"name": "check", "parameters": _SCHEMA}}
_VARIANTS: list[dict[str, Any]] = [
    *[{}] * 4,
    {"n": 2},
    {"stop": ["e", "\n"]},
    {"logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    {"tools": [_TOOL], "tool_choice": "required"},
]
_ROUNDS = 10


def _exchange(served: Served, number: int) -> None:
    random = Random(number)
    text = " ".join(random.choices(_WORDS, k=random.choice([3, 10, 40])))
    messages = [{"role": "system", "content": f"You are clerk {random.randrange(4)}."}]
    chat = {"messages": [*messages, {"role": "user", "content": text}]}
    options = {"seed": number, "max_tokens": random.randint(1, 24), "stream": random.random() < 0.5}
    if number % 10 == 0:
        with served.request(_CHAT, chat | {"max_tokens": 512, "stream": True}) as response:
            if not (response.status == 200 and response.read1() and response.read1()):
                raise ValueError(f"a stream with status {response.status} ended early")
    elif number % 50 == 1:
        with served.request(_CHAT, chat | {"temperature": "hot"}) as response:
            if response.status != 400:
                raise ValueError(f"a bad request got status {response.status}")
    elif random.random() < 0.2:
        served.usage(_TEXT, {"prompt": text, **options})
    else:
        served.usage(_CHAT, chat | options | random.choice(_VARIANTS))


def _failure(served: Served, number: int) -> str | None:
    try:
        _exchange(served, number)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"request {number}: {error!r}"
    return None


def soak(served: Served, requests: int, clients: int) -> list[str]:
    """Prints as it goes, and returns the failures. RSS is known on Linux alone."""
    failures: list[str] = []
    print("requests  failures  RSS, MB")
    with ThreadPoolExecutor(clients) as pool:
        for part in range(_ROUNDS):
            numbers = range(requests * part // _ROUNDS, requests * (part + 1) // _ROUNDS)
            failures += filter(None, pool.map(partial(_failure, served), numbers))
            rss = served.metric("process_resident_memory_bytes") / 1e6
            print(f"{numbers.stop:8,}  {len(failures):8,}  {rss:7.1f}", flush=True)
    time.sleep(2)
    if left := served.metric("atomic_replies_running") + served.metric("atomic_replies_waiting"):
        failures.append(f"{left:.0f} replies outlived their clients")
    return failures

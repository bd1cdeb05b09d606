"""The time to the first token of a follow-up: cold, from the prefix cache, and after a restart."""

import argparse
import random
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from statistics import median

import atomic
from atomic.generation import Request
from atomic.model import Model
from atomic.runtime import session_file

_WORDS = (
    "the river town market winter bridge people letter morning road old small found kept and of"
)
_REPLY_TOKENS = 32
_FOLLOW_UP = "Thank you. Which place comes up most often?"

_Messages = list[dict[str, str]]


def _ids(model: Model, messages: _Messages) -> list[int]:
    return list(model.preparer.prompt(Request(messages=messages)).ids)


def _history(model: Model, tokens: int) -> _Messages:
    """Turns of some hundred tokens, the last with the model's own reply, which is then cached."""
    rng, messages = random.Random(0), _Messages()

    def add(role: str) -> None:
        text = " ".join(rng.choices(_WORDS.split(), k=max(1, tokens // 40)))
        messages.append({"role": role, "content": f"{text}."})

    add("user")
    while (size := len(_ids(model, messages))) < tokens:
        if len(messages) > size:
            raise atomic.InputError("this model's template drops earlier turns; use another model")
        add("assistant")
        add("user")
    return [*messages, model.chat(messages, temperature=0, max_tokens=_REPLY_TOKENS).message]


def _first_token(model: Model, messages: _Messages, session: Path | None = None) -> float:
    """With the template, the tokenizer and the opening of a `session`."""
    started = time.perf_counter()
    if session and (sequence := session_file.restore_chat(model.engine, session)[1]):
        model.cache.keep(sequence)
    model.chat(messages, temperature=0, max_tokens=1)
    return time.perf_counter() - started


def measure(load: Callable[[], Model], tokens: int, repetitions: int) -> dict[str, float]:
    """Median seconds."""
    model = load()
    history = _history(model, tokens)
    follow_ups = [
        [*history, {"role": "user", "content": f"{number}. {_FOLLOW_UP}"}]  # so that none is cached
        for number in range(repetitions)
    ]
    state = model.cache.closest(array("i", _ids(model, follow_ups[0])))[0]
    assert state
    runs: dict[str, list[float]] = {"cold": [], "warm": [], "after a restart": []}
    with tempfile.TemporaryDirectory() as folder:
        session = Path(folder) / "session"
        session_file.save(model.engine, state, session, {"messages": history})
        for messages in follow_ups:
            runs["warm"].append(_first_token(model, messages))
            runs["cold"].append(_first_token(load(), messages))
            restarted = load()
            _ = restarted.engine.plan.file.digest  # a part of loading, as in `atomic run`
            runs["after a restart"].append(_first_token(restarted, messages, session))
    return {name: median(seconds) for name, seconds in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scripts.follow_up", description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--tokens", type=int, default=4000, help="of history, at least; 4000")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-r", "--repetitions", type=int, default=1, help="the median counts; 1")
    arguments = parser.parse_args()
    try:
        seconds = measure(
            lambda: atomic.load(arguments.model, threads=arguments.threads),
            arguments.tokens,
            max(1, arguments.repetitions),
        )
    except atomic.AtomicError as error:
        parser.exit(2, f"error: {error}\n")
    for name, each in seconds.items():
        print(f"{name:<16}{each:9.3f} s{seconds['cold'] / each:9.1f}×")


if __name__ == "__main__":
    main()

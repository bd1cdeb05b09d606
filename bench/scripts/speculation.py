"""Times plain against speculative decoding: `python -m bench.scripts.speculation MODEL`."""

import argparse
import sys
from math import inf
from typing import NamedTuple

from atomic.errors import AtomicError
from atomic.generation import End, Request, Usage, reply_of
from atomic.model import Model, load

from .speculation_prompts import PROMPTS

_REPLY_TOKENS = 150


class Mismatch(Exception):
    """Speculation changed a reply, which it must never do."""


class Outcome(NamedTuple):
    tokens: int
    plain_speed: float
    speculative_speed: float
    accepted_share: float  # of the replies' tokens, those that were draft tokens


def _reply(model: Model, prompt: str, tokens: int) -> End:
    messages = [{"role": "user", "content": prompt}]
    job = model.submit(Request(messages=messages, options={"temperature": 0, "max_tokens": tokens}))
    reply_of(events := [event for _, event in job])  # raises a failure
    return next(event for event in events if isinstance(event, End))


def _decode_speed(usages: list[Usage]) -> float:
    decoded = sum(usage.completion_tokens - 1 for usage in usages)  # the prefill gives the first
    return decoded / (sum(usage.decode_seconds for usage in usages) or inf)


def compare(plain: Model, model: Model, prompts: list[str], tokens: int = _REPLY_TOKENS) -> Outcome:
    """Runs each prompt on both, in alternating order. Neither may have a prefix cache."""
    usages: dict[Model, list[Usage]] = {plain: [], model: []}
    for index, prompt in enumerate(prompts):
        order = (model, plain) if index % 2 else (plain, model)
        ends = {each: _reply(each, prompt, tokens) for each in order}
        if ends[plain].tokens != ends[model].tokens:
            raise Mismatch(f"speculation changed the reply to {prompt[:60]!r}")
        for each, end in ends.items():
            usages[each].append(end.usage)
    total = sum(usage.completion_tokens for usage in usages[model])
    accepted = sum(usage.accepted_tokens for usage in usages[model])
    speeds = _decode_speed(usages[plain]), _decode_speed(usages[model])
    return Outcome(total, *speeds, accepted / total)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.scripts.speculation")
    parser.add_argument("model", metavar="MODEL", help="a GGUF file with a chat template")
    parser.add_argument(
        "--draft", metavar="MODEL", help="the drafter; default: n-grams of the text"
    )
    parser.add_argument("-t", "--threads", type=int, metavar="N")
    flags = parser.parse_args()
    try:
        model = load(flags.model, threads=flags.threads, cache_bytes=0, draft=flags.draft)
        plain_model = load(flags.model, threads=flags.threads, cache_bytes=0, speculate=False)
        compare(plain_model, model, ["Hello"], 4)  # warm-up
        print(f"{'kind':14}  tokens  plain tok/s  speculative  ratio  drafted")
        for kind, prompts in PROMPTS.items():
            tokens, plain, speculative, share = compare(plain_model, model, prompts)
            ratio = f"{speculative / plain:.2f}" if plain else ""
            speeds = f"{plain:11,.1f}  {speculative:11,.1f}  {ratio:>5}"
            print(f"{kind:14}  {tokens:6}  {speeds}  {share:7.0%}", flush=True)
    except (AtomicError, Mismatch) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Mismatch) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

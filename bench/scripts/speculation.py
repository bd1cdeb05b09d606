"""Times plain against speculative decoding: `python -m bench.scripts.speculation MODEL`."""

import argparse
import json
import shlex
import sys
from math import inf
from typing import NamedTuple

from atomic.bench.probes import Probes
from atomic.bench.roofline import Roofline
from atomic.bench.workload import Test
from atomic.errors import AtomicError
from atomic.generation import End, Request, Usage, reply_of
from atomic.model import Model, load

from .client import serving
from .speculation_prompts import PROMPTS

_REPLY_TOKENS = 256
_GREEDY, _SAMPLED = {"temperature": 0}, {"seed": 0}
_OPEN = "open chat"


class Mismatch(Exception):
    """Speculation changed a reply, which it must never do."""


class Outcome(NamedTuple):
    tokens: int
    plain_speed: float
    speculative_speed: float
    accepted_share: float  # of the replies' tokens, those that were draft tokens
    worst_ratio: float  # of one prompt
    prefill_ratio: float  # of speeds, as the others


def _reply(model: Model, prompt: str, options: dict[str, int]) -> End:
    messages = [{"role": "user", "content": prompt}]
    job = model.submit(Request(messages=messages, options=options))
    reply_of(events := [event for _, event in job])  # raises a failure
    return next(event for event in events if isinstance(event, End))


def _decode_speed(usages: list[Usage]) -> float:
    decoded = sum(usage.completion_tokens - 1 for usage in usages)  # the prefill gives the first
    return decoded / (sum(usage.decode_seconds for usage in usages) or inf)


def compare(
    plain: Model, model: Model, prompts: list[str], tokens: int, sampling: dict[str, int] = _GREEDY
) -> Outcome:
    """Runs each prompt on both, in alternating order. Neither may have a prefix cache."""
    usages: dict[Model, list[Usage]] = {plain: [], model: []}
    for index, prompt in enumerate(prompts):
        order = (model, plain) if index % 2 else (plain, model)
        ends = {each: _reply(each, prompt, sampling | {"max_tokens": tokens}) for each in order}
        if ends[plain].tokens != ends[model].tokens:
            raise Mismatch(f"speculation changed the reply to {prompt[:60]!r}")
        for each, end in ends.items():
            usages[each].append(end.usage)
    total = sum(usage.completion_tokens for usage in usages[model])
    accepted = sum(usage.accepted_tokens for usage in usages[model])
    speeds = _decode_speed(usages[plain]), _decode_speed(usages[model])
    pairs = zip(usages[plain], usages[model], strict=True)
    worst = min(a.decode_seconds / b.decode_seconds for a, b in pairs if b.decode_seconds)
    before, after = (sum(usage.first_token_seconds for usage in each) for each in usages.values())
    return Outcome(total, *speeds, accepted / total, worst, before / after)


def _peer_speed(command: str, prompts: list[str]) -> float:
    """Returns the greedy decoding speed of a llama-server, as it reports it."""
    tokens = milliseconds = 0
    with serving(shlex.split(command)) as served:
        for prompt in prompts:
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": _REPLY_TOKENS}
            with served.request("/v1/chat/completions", body | _GREEDY) as response:
                timings = json.load(response)["timings"]
            tokens += timings["predicted_n"]
            milliseconds += timings["predicted_ms"]
    return 1000 * tokens / milliseconds


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.scripts.speculation")
    parser.add_argument("model", metavar="MODEL", help="a GGUF file with a chat template")
    add = parser.add_argument
    add("--draft", metavar="MODEL", help="default: n-grams, and a drafter if one is found")
    add("--kind", action="append", choices=[*PROMPTS, "sampled chat"], help="default: all")
    add("--prompts", type=int, metavar="N", help="of each kind; default: all")
    add("--peer", action="append", default=[], metavar="COMMAND", help="a llama-server, with flags")
    add("-t", "--threads", type=int, metavar="N")
    flags = parser.parse_args()
    kinds = {kind: (prompts[: flags.prompts], _GREEDY) for kind, prompts in PROMPTS.items()}
    kinds["sampled chat"] = kinds[_OPEN][0], _SAMPLED
    try:
        model = load(flags.model, threads=flags.threads, cache_bytes=0, draft=flags.draft)
        plain_model = load(flags.model, threads=flags.threads, cache_bytes=0, speculate=False)
        compare(plain_model, model, ["Hello"], 4)  # warm-up
        print(f"{'kind':14}  tokens  plain tok/s  speculative  ratio  worst  drafted  prefill")
        probes = Probes(plain_model.engine)
        probes.run()
        for kind in flags.kind or kinds:
            prompts, sampling = kinds[kind]
            outcome = compare(plain_model, model, prompts, _REPLY_TOKENS, sampling)
            tokens, plain, speculative, share, worst, prefill = outcome
            probes.run()
            ratio = f"{speculative / plain:.2f}" if plain else ""
            speeds = f"{plain:11,.1f}  {speculative:11,.1f}  {ratio:>5}  {worst:5.2f}"
            print(f"{kind:14}  {tokens:6}  {speeds}  {share:7.0%}  {prefill:7.3f}", flush=True)
        roofline = Roofline(plain_model.engine.plan, probes.bandwidth, probes.int8_peak)
        print(f"bandwidth ÷ bytes: {roofline.ceiling(Test('tg', _REPLY_TOKENS, 0)):,.1f} tok/s")
        for command in flags.peer:
            print(f"{_peer_speed(command, kinds[_OPEN][0]):,.1f} tok/s: {command}", flush=True)
    except (AtomicError, Mismatch) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Mismatch) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

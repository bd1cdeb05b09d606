"""Times plain against speculative decoding: `python -m bench.scripts.speculation MODEL`."""

import argparse
import sys
from typing import NamedTuple

from .speculation_prompts import PROMPTS
from atomic.errors import AtomicError
from atomic.generation.generation import Statistics
from atomic.model import Model, load

_REPLY_TOKENS = 150


class Mismatch(Exception):
    """Speculation changed a reply, which it must never do."""


class Outcome(NamedTuple):
    tokens: int
    plain_speed: float
    speculative_speed: float
    guessed_share: float  # of the replies' tokens, those that were guessed right


def _reply(model: Model, prompt: str, tokens: int) -> tuple[list[int], Statistics]:
    settings = model._settings({"temperature": 0, "max_tokens": tokens})
    generation = model._answer([{"role": "user", "content": prompt}], settings)
    for _ in generation:
        pass
    return generation._history.tolist(), generation.statistics


def _speed(replies: list[Statistics]) -> float:
    decoded = sum(reply.tokens - 1 for reply in replies)  # the first comes with the prompt
    return decoded / sum(reply.seconds for reply in replies)


def compare(model: Model, prompts: list[str], tokens: int = _REPLY_TOKENS) -> Outcome:
    """`model` speculates, and has no prefix cache."""
    plain = Model(model.engine, model.tokenizer, cache_bytes=0)
    replies: dict[Model, list[Statistics]] = {plain: [], model: []}
    for index, prompt in enumerate(prompts):
        ids = {}
        for each in (model, plain) if index % 2 else (plain, model):
            ids[each], statistics = _reply(each, prompt, tokens)
            replies[each].append(statistics)
        if ids[plain] != ids[model]:
            raise Mismatch(f"speculation changed the reply to {prompt[:60]!r}")
    drawn = sum(reply.tokens for reply in replies[model])
    guessed = sum(reply.accepted_tokens for reply in replies[model])
    return Outcome(drawn, _speed(replies[plain]), _speed(replies[model]), guessed / drawn)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.scripts.speculation")
    parser.add_argument("model", metavar="MODEL", help="a GGUF file with a chat template")
    parser.add_argument("--draft", metavar="MODEL", help="guesses, in place of the text so far")
    parser.add_argument("-t", "--threads", type=int, metavar="N")
    flags = parser.parse_args()
    try:
        model = load(flags.model, threads=flags.threads, cache_bytes=0, draft=flags.draft)
        _reply(model, "Hello", 4)  # warm-up
        print(f"{'kind':14}  tokens  plain tok/s  speculative  ratio  guessed")
        for kind, prompts in PROMPTS.items():
            tokens, plain, speculative, share = compare(model, prompts)
            ratio = f"{speculative / plain:.2f}" if plain else ""
            speeds = f"{plain:11,.1f}  {speculative:11,.1f}  {ratio:>5}"
            print(f"{kind:14}  {tokens:6}  {speeds}  {share:7.0%}", flush=True)
    except (AtomicError, Mismatch) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Mismatch) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

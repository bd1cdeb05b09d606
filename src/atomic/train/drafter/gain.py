"""Times a model with and without its drafter, on questions that played no part in training."""

import time
from array import array
from collections import Counter
from collections.abc import Sequence

from atomic.generation import End, Request, reply_of
from atomic.model import Model

_REPLY_TOKENS = 128
_SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy sampling": {"temperature": 0},
    "default sampling": {},
}


def measure(model: Model, prompts: Sequence["array[int]"], seconds: float) -> dict[str, float]:
    """Returns the ratio of decoding speeds for each kind of sampling, within about so long."""
    spent, started = Counter[tuple[str, bool]](), time.monotonic()
    for seed, prompt in enumerate(prompts):
        for name, options in _SAMPLINGS.items():
            options = options | {"seed": seed, "max_tokens": _REPLY_TOKENS}
            for speculate in (False, True) if seed % 2 else (True, False):
                request = Request(prompt=prompt, options=options, speculate=speculate)
                *_, end = events = [event for _, event in model.submit(request)]
                reply_of(events)  # raises a failure
                assert isinstance(end, End)
                spent[name, speculate] += round(1e6 * end.usage.decode_seconds) + 1
        if (time.monotonic() - started) * (seed + 2) / (seed + 1) > seconds:  # with one more
            break
    return {name: spent[name, False] / spent[name, True] for name in _SAMPLINGS}

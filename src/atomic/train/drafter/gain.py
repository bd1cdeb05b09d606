"""Times a model with and without its drafter, on questions that played no part in training."""

import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from atomic.generation import End, Request, reply_of
from atomic.model import Model

_REPLY_TOKENS = 128
_SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy sampling": {"temperature": 0},
    "default sampling": {},
}


class Timing(NamedTuple):
    """The seconds that one reply took to decode."""

    plain: float
    drafted: float


class Gain(NamedTuple):
    """Ratios of decoding speeds: over all the questions, and of the worst and the best."""

    questions: int
    overall: float
    lowest: float
    highest: float


def gain_of(timings: Sequence[Timing]) -> Gain | None:
    """A reply of one token decodes nothing, and does not count."""
    if not (timings := [each for each in timings if all(each)]):
        return None
    ratios = [plain / drafted for plain, drafted in timings]
    overall = sum(each.plain for each in timings) / sum(each.drafted for each in timings)
    return Gain(len(ratios), overall, min(ratios), max(ratios))


def _decode_seconds(model: Model, request: Request) -> float:
    *_, end = events = [event for _, event in model.submit(request)]
    reply_of(events)  # raises a failure
    assert isinstance(end, End)
    return end.usage.decode_seconds if end.usage.completion_tokens > 1 else 0


def measure(model: Model, prompts: Sequence["array[int]"], seconds: float) -> dict[str, Gain]:
    """Returns the gain with each kind of sampling, within about so long."""
    timings: dict[str, list[Timing]] = {name: [] for name in _SAMPLINGS}
    started = time.monotonic()
    for seed, prompt in enumerate(prompts):
        for name, options in _SAMPLINGS.items():
            options = options | {"seed": seed, "max_tokens": _REPLY_TOKENS}
            spent = {
                on: _decode_seconds(model, Request(prompt=prompt, options=options, speculate=on))
                for on in ((False, True) if seed % 2 else (True, False))
            }
            timings[name].append(Timing(spent[False], spent[True]))
        if (time.monotonic() - started) * (seed + 2) / (seed + 1) > seconds:  # with one more
            break
    return {name: gain for name, each in timings.items() if (gain := gain_of(each))}

"""Holds an answer back until its reply has ended, and declines in its place if it is in doubt."""

import math
from collections.abc import Iterable, Sequence

from atomic.generation.events import Event, Logprob, Reasoning, Text, Withheld

DECLINED = "I cannot answer that"  # also what models trained on the built-in tasks say beyond them


def confidence(logprobs: Sequence[float]) -> float:
    """Returns the probability of a reply's least likely token, the scratchpad's included.

    One slip spoils an answer, and an average would bury it under the many tokens that are certain.
    """
    return math.exp(min(logprobs, default=0))


class Gate:
    """Stands between one reply's events and its caller. The scratchpad passes as it comes."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._held: list[Event] = []

    def push(self, events: Iterable[Event]) -> list[Event]:
        """Returns the events that need not wait."""
        passed: list[Event] = []
        for event in events:
            of_answer = event.in_answer if isinstance(event, Logprob) else True
            waits = not isinstance(event, Reasoning) and (of_answer or self._held)
            (self._held if waits else passed).append(event)
        return passed

    def finish(self, confidence: float, whole: bool) -> tuple[list[Event], Withheld | None]:
        """Returns the answer's events, or else a decline and its reason."""
        if not whole:
            return [Text(DECLINED)], "unfinished"
        said = "".join(event.text for event in self._held if isinstance(event, Text))
        if confidence < self._threshold and said != DECLINED:
            return [Text(DECLINED)], "unsure"
        return self._held, None

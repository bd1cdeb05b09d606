"""Whether a finished reply had better come from a larger model."""

import math
from collections.abc import Sequence
from typing import Literal

from atomic.chat import DECLINED
from atomic.generation import End, Event, Logprob, reply_of

# In `python -m bench.scripts.confidence --validation`, it loses under a tenth of the right answers.
DEFAULT_THRESHOLD = 0.8


def confidence(events: Sequence[Event]) -> float:
    """Returns the probability of the least likely token, the scratchpad's included.

    One slip spoils an answer, and an average would bury it under the many tokens that are certain.
    """
    return math.exp(min((e.logprob for e in events if isinstance(e, Logprob)), default=0))


def doubt(events: Sequence[Event], threshold: float) -> Literal["declined", "unsure"] | None:
    unanswered = any(isinstance(event, End) and event.cause == "no_answer" for event in events)
    if unanswered or reply_of(events).text.strip() == DECLINED:
        return "declined"
    return "unsure" if confidence(events) < threshold else None

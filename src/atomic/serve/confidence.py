"""Whether a finished reply had better come from a larger model."""

import math
from typing import Literal

from atomic.chat import reasoning
from atomic.generation.generation import Generation

# In `python -m atomic.bench.scripts.confidence --validation`, it loses under a tenth of the right answers.
DEFAULT_THRESHOLD = 0.8

Doubt = Literal["declined", "unsure"]


def confidence(generation: Generation) -> float:
    """The probability of the least likely token, the scratchpad's included.

    One slip spoils an answer, and an average would bury it under the many tokens that are certain.
    """
    return math.exp(min((each.logprob for each in generation.scores), default=0))


def doubt(generation: Generation, threshold: float) -> Doubt | None:
    """Its pieces and scores must not have been taken."""
    if reasoning.join(generation.pieces).text.strip() == reasoning.DECLINED:
        return "declined"
    return "unsure" if confidence(generation) < threshold else None

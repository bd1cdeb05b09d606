"""Whether a finished reply had better come from a larger model."""

from collections.abc import Sequence
from typing import Literal

from atomic.chat import DECLINED
from atomic.generation import End, Event, reply_of

DEFAULT_THRESHOLD = 0.8  # for a model whose file has none


def doubt(events: Sequence[Event], threshold: float) -> Literal["declined", "unsure"] | None:
    (end,) = (event for event in events if isinstance(event, End))
    if end.withheld == "unsure":
        return "unsure"
    if end.cause == "no_answer" or reply_of(events).text.strip() == DECLINED:
        return "declined"
    return "unsure" if end.confidence is not None and end.confidence < threshold else None

"""What each family of questions hands to the generator."""

from typing import NamedTuple

from atomic.chat import DECLINED

# Around words of the question that the reply repeats as they were typed, as {0}, {1} and so on.
QUOTE_START, QUOTE_END = "\x02", "\x03"


class Problem(NamedTuple):
    wording: str  # with its slots unfilled
    text: str
    steps: list[str]
    answer: str
    given: tuple[object, ...]  # its numbers, or a puzzle's terms: what decides its split

    @property
    def declined(self) -> bool:
        return self.answer == DECLINED

"""What each family of questions hands to the generator."""

from typing import Literal, NamedTuple

from atomic.chat import DECLINED

# Around words of the question that the reply repeats as they were typed, as {0}, {1} and so on.
QUOTE_START, QUOTE_END = "\x02", "\x03"

NOT_LEARNT = "This is not a kind of question that I learnt"

Language = Literal["en", "tr"]


class Problem(NamedTuple):
    wording: str  # with its slots unfilled
    text: str
    steps: list[str]
    answer: str
    given: tuple[object, ...]  # its numbers, or a puzzle's terms: what decides its split
    language: Language = "en"  # of its text; the steps and the answer are still to be translated

    @property
    def declined(self) -> bool:
        return self.answer == DECLINED

"""The tokens that a reply continues, and what they say about its form."""

from collections.abc import Sequence
from typing import NamedTuple

from atomic.text import Tokenizer


class Tags(NamedTuple):
    """The texts around one section of a reply. Each may be a token of its own."""

    opening: str
    closing: str


class Sections(NamedTuple):
    """The sections that a model marks in its replies; None for one that it does not know."""

    reasoning: Tags | None = None
    answer: Tags | None = None


class Prompt(NamedTuple):
    ids: list[int]
    thinking: bool | None = None  # whether it leaves a scratchpad open; None for plain text
    spaced: bool = False  # the reply starts with a space that is no part of it
    tails: Sequence[int] = ()  # the bytes of text after the ends of some messages, least first
    sections: Sections = Sections()
    needs_scratchpad: bool = False  # the model has only learnt to answer after a whole one

    def message_ends(self, tokenizer: Tokenizer, after: int) -> list[int]:
        """Token counts, rising. They are hints for the prefix cache, and need not be exact."""
        ends, count, size = [], len(self.ids), 0
        for tail in self.tails:
            while size < tail and count > after:
                count -= 1
                size += len(tokenizer.bytes_of(self.ids[count]))
            ends.append(count)
        return sorted({count for count in ends if count > after})

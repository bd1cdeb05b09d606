"""An encoder's input: one text or a pair, between special tokens and within a length."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from atomic.errors import ContextError

_COUNTED = 1 << 18  # tokens past the limit, for the sake of an error


class Encoded(NamedTuple):
    ids: list[int]
    second: int  # where the tokens of type 1 start, or the length if there are none


class Frame(NamedTuple):
    """The special tokens before, between and after the texts."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    typed: bool  # the second text has token type 1

    def around(
        self, texts: list[Iterator[int]], longest: int, truncate: bool, what: str
    ) -> Encoded:
        between = self.between if len(texts) > 1 else []
        room = longest - (special := len(self.opening) + len(between) + len(self.closing))
        parts = [list(islice(text, max(room, 0) + 1)) for text in texts]
        if (count := sum(map(len, parts))) > room:
            if not truncate or room < len(texts):
                rest = sum(1 for text in texts for _ in islice(text, _COUNTED))
                needed = f"{'at least ' * (rest >= _COUNTED)}{special + count + rest:,}"
                cure = "raise the limit" if truncate else "shorten it, or ask for truncation"
                raise ContextError(
                    f"{what} needs {needed} tokens but the model reads at most {longest:,}; {cure}"
                )
            _truncate(parts, texts, room)
        ids = self.opening + parts[0] + between
        second = len(ids)
        ids += (parts[1] if len(parts) > 1 else []) + self.closing
        return Encoded(ids, second if self.typed and between else len(ids))


def _truncate(parts: list[list[int]], rests: list[Iterator[int]], room: int) -> None:
    """Shortens the longer text first, as Hugging Face does. It keeps the odd token, too."""
    if len(parts) == 2:
        shorter = int(len(parts[0]) > len(parts[1]))
        if len(parts[0]) == len(parts[1]):  # as far as they were read
            uneven = (tokens for tokens in zip_longest(*rests) if None in tokens)
            shorter = int(next(uneven, (None,))[0] is not None)
        del parts[shorter][room // 2 :]
        del parts[1 - shorter][room - len(parts[shorter]) :]
    del parts[0][room:]

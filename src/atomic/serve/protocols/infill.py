"""Prompts for code completion, with the file's own fill-in-the-middle tokens."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

from atomic.serve.failures import Refusal
from atomic.text import Tokenizer, checked_text, within_reach


class Chunk(NamedTuple):
    """Code from another file."""

    name: str
    text: str


class Infilling(NamedTuple):
    ids: list[int]
    truncated: bool  # some chunks were left out


def infilling(
    tokenizer: Tokenizer,
    prefix: str,
    suffix: str,
    longest: int | None,
    chunks: Sequence[Chunk] | None = None,
    room: int = 0,
) -> Infilling:
    """Returns the prompt, with as many of the last chunks as fit in `room` tokens.

    A prefix and suffix far beyond a context of `longest` tokens are refused early.

    With a list of chunks, even an empty one, it has the layout that Qwen2.5-Coder and StarCoder2
    learnt for a repository, and the names that llama.cpp gives to that and to the file.
    """
    if not (marks := tokenizer.vocabulary.infill):
        message = "this model has no fill-in-the-middle tokens for a suffix; use a code model"
        raise Refusal(400, f"{message} such as Qwen2.5-Coder", param="suffix")

    def after(mark: int | None, text: str) -> "chain[int]":
        # The models learnt these parts with no space put before them.
        ids = tokenizer.continuation(checked_text(text, "the code"), special=False)
        return chain([] if mark is None else [mark], ids)

    head: list[int] = []
    own = chain(after(marks.prefix, prefix), after(marks.suffix, suffix), [marks.middle])
    if chunks is not None and marks.repository is not None:
        head += after(marks.repository, "myproject\n")
    if chunks is not None and marks.separator is not None:
        own = chain(after(marks.separator, "filename\n"), own)
    head, pieces = tokenizer.vocabulary.with_bos(head), [within_reach(own, longest)]
    room -= len(head) + len(pieces[0])
    for name, text in reversed(chunks or ()):
        title = "\n\n--- snippet ---\n" if marks.separator is None else name
        ids = list(islice(after(marks.separator, f"{title}\n{text}"), max(room + 1, 1)))
        if (room := room - len(ids)) < 0:
            break
        pieces.append(ids)
    return Infilling([*head, *chain(*reversed(pieces))], len(pieces) <= len(chunks or ()))

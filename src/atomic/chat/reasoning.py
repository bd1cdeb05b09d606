"""Tells a model's scratchpad from its answer, as the text arrives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from atomic.generation.prompt import Sections, Tags
from atomic.generation.stops import undecided_from
from atomic.text.rwkv import World
from atomic.text.tokenizer import Tokenizer

_THINK, _ANSWER = "<think>", "<answer>"
_CLOSING = {_THINK: "</think>", _ANSWER: "</answer>"}
END_OF_THOUGHT = _CLOSING[_THINK]
TAGS = {*_CLOSING, *_CLOSING.values()}

_REASONING_TAGS = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>"),
)
_ANSWER_TAGS = (Tags("<answer>", "</answer>"),)

DECLINED = "I cannot answer that"  # what models trained on the built-in tasks answer beyond them


def sections_of(template: str, tokenizer: Tokenizer) -> Sections:
    """The tags that the template spells, or else those that the vocabulary has as tokens."""

    def known(choices: tuple[Tags, ...]) -> Tags | None:
        spelled = [tags for tags in choices if any(tag in template for tag in tags)]
        tokens = [tags for tags in choices if tags.closing in tokenizer.vocabulary.special]
        return next(iter(spelled + tokens), None)

    reasoning = known(_REASONING_TAGS)
    if isinstance(tokenizer.method, World):  # RWKV's files have neither, and its models think
        reasoning = _REASONING_TAGS[0]
    return Sections(reasoning, known(_ANSWER_TAGS))


@dataclass(frozen=True)
class Reply:
    """A whole reply, or one piece of a streamed one. The tags around both parts are left out."""

    text: str = ""
    reasoning: str = ""
    _tagged: bool = field(default=False, repr=False, compare=False)  # text from within <answer>


class Splitter:
    """A tag opens a section only at the start, or after a section: elsewhere it is just text.

    `thinking` says that the prompt has already opened the scratchpad, and `spaced` that the model
    puts a space before its first word.
    """

    def __init__(self, thinking: bool, spaced: bool) -> None:
        self.section: str | None = _THINK if thinking else None  # "" is plain text to the end
        self.fresh = thinking or spaced  # a tag came last, so white space is dropped
        self.held = ""

    @property
    def thinking(self) -> bool:
        return self.section == _THINK

    def _piece(self, text: str) -> Iterator[Reply]:
        if text:
            self.fresh = False
            if self.section == _THINK:
                yield Reply(reasoning=text)
            else:
                yield Reply(text, _tagged=self.section == _ANSWER)

    def push(self, text: str) -> Iterator[Reply]:
        self.held += text
        while held := self.held.lstrip() if self.fresh else self.held:
            if self.section is None:
                start = held.lstrip()
                opened = next((tag for tag in _CLOSING if start.startswith(tag)), "")
                if not opened and any(tag.startswith(start) for tag in _CLOSING):
                    return
                self.section = opened
                if opened:
                    self.held, self.fresh = start[len(opened) :], True
            elif not self.section:
                self.held = ""
                yield from self._piece(held)
            else:
                inside, closed, after = held.partition(_CLOSING[self.section])
                if not closed:
                    inside = held[: undecided_from(held, [_CLOSING[self.section]])]
                inside = inside.rstrip()
                yield from self._piece(inside)
                if not closed:
                    self.held = held[len(inside) :]
                    return
                self.section, self.held, self.fresh = None, after, True

    def finish(self) -> Iterator[Reply]:
        held = self.held.lstrip() if self.fresh else self.held
        yield from self._piece(held.rstrip() if self.section else held)


def join(pieces: Iterable[Reply]) -> Reply:
    whole = list(pieces)
    return Reply("".join(p.text for p in whole), "".join(p.reasoning for p in whole))

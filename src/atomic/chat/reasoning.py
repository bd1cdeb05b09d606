"""Tells a model's scratchpad from its answer, as the text arrives."""

from collections.abc import Iterator

from atomic.generation import Reasoning, Sections, Tags, Text, undecided_from
from atomic.text import Tokenizer
from atomic.text.rwkv import World

_REASONING_TAGS = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|channel>", "<channel|>"),
)
_LABELS = {"<|channel>": "thought"}  # Gemma 4 names the channel, on a line of its own
HARMONY_SECTIONS = Sections(Tags("<|channel|>analysis<|message|>", "<|end|>"))
_ANSWER_TAGS = (Tags("<answer>", "</answer>"),)
ALL_TAGS = [tag for tags in (*_REASONING_TAGS, *_ANSWER_TAGS) for tag in tags]


def label_of(sections: Sections) -> str:
    """Returns what follows the scratchpad's opening tag, and is no part of its text."""
    return _LABELS.get(sections.reasoning.opening, "") if sections.reasoning else ""


def opens_scratchpad(prompt: str, sections: Sections) -> bool:
    tags = sections.reasoning
    return bool(tags and prompt.rstrip().endswith(tags.opening + label_of(sections)))


def sections_of(template: str, tokenizer: Tokenizer) -> Sections:
    """Returns the tags that the template spells, or else those that are tokens."""

    def known(choices: tuple[Tags, ...]) -> Tags | None:
        places = template, tokenizer.vocabulary.special
        found = (tags for place in places for tags in choices if any(t in place for t in tags))
        return next(found, None)

    if tokenizer.vocabulary.is_harmony and "<|channel|>" in template:
        return HARMONY_SECTIONS
    reasoning = known(_REASONING_TAGS)
    if isinstance(tokenizer.method, World):  # RWKV's files have neither, and its models think
        reasoning = _REASONING_TAGS[0]
    return Sections(reasoning, known(_ANSWER_TAGS))


class Splitter:
    """A tag opens a section only at the start, or after a section: elsewhere it is just text.

    `thinking` says that the prompt has already opened the scratchpad, and `spaced` that the model
    puts a space before its first word. `label` is dropped after the scratchpad's opening tag.
    """

    def __init__(self, sections: Sections, thinking: bool, spaced: bool, label: str = "") -> None:
        self._label, self._labelled = label, False  # whether it is due
        self._reasoning = sections.reasoning
        self._known = [tags for tags in sections if tags]
        self._inside = sections.reasoning if thinking else None
        self._plain = not self._known  # the rest is text, whatever it holds
        self.fresh = thinking or spaced  # a tag came last, so white space is dropped
        self._held = ""
        self.has_thought = thinking

    @property
    def thinking(self) -> bool:
        return self._inside is not None and self._inside is self._reasoning

    def expected(self) -> list[str]:
        """Returns the tags that would count if they came next."""
        if self._inside:
            return [self._inside.closing]
        return [] if self._plain else [tags.opening for tags in self._known]

    def _piece(self, text: str) -> Iterator[Reasoning | Text]:
        if text:
            self.fresh = False
            yield Reasoning(text) if self.thinking else Text(text)

    def push(self, text: str) -> Iterator[Reasoning | Text]:
        self._held += text
        while held := self._held.lstrip() if self.fresh else self._held:
            if self._plain:
                self._held = ""
                yield from self._piece(held)
            elif not self._inside:
                start = held.lstrip()
                self._inside = next((t for t in self._known if start.startswith(t.opening)), None)
                if self._inside:
                    self._held, self.fresh = start[len(self._inside.opening) :], True
                    self.has_thought |= self.thinking
                    self._labelled = self.thinking and bool(self._label)
                elif any(tags.opening.startswith(start) for tags in self._known):
                    return
                else:
                    self._plain = True
            elif self._labelled:
                if held != self._label and self._label.startswith(held):
                    return
                self._held, self._labelled = held.removeprefix(self._label), False
            else:
                inside, closed, after = held.partition(self._inside.closing)
                if not closed:
                    inside = held[: undecided_from(held, [self._inside.closing])]
                inside = inside.rstrip()
                yield from self._piece(inside)
                if not closed:
                    self._held = held[len(inside) :]
                    return
                self._inside, self._held, self.fresh = None, after, True

    def finish(self) -> Iterator[Reasoning | Text]:
        held = self._held.lstrip() if self.fresh else self._held
        yield from self._piece(held.rstrip() if self._inside else held)

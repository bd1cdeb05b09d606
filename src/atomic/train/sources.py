"""What training reads from, and the text form of a question and its reply."""

from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import Any, Literal, NamedTuple, Protocol

from atomic.train.vocabulary import Encoder


class Sample(NamedTuple):
    ids: list[int]
    scored: Sequence[int]  # the positions whose tokens are to be predicted; never 0


class Source(Protocol):
    identity: str  # differs if the data does
    chat_template: str | None  # None is ATOMIC's usual one, for questions with one right answer
    gets_harder: bool  # so that a rising loss is no sign of divergence
    normalizes_questions: bool  # its questions went through `normalized`, as users' then must
    decline_below: float  # the confidence under which the model is to decline; 0 is never

    def tokenizer(self, size: int) -> dict[str, Any]:
        """The content of a tokenizer.json that suits this data."""

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        """Called once, before `samples`."""

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        """Any number of them, from `random` alone. Called from several threads."""


class Conventions(NamedTuple):
    """How a trained model is asked and answers, which new examples have to follow."""

    chat_template: str  # empty if it only continues text
    form: Literal["question", "chat"] | None  # of the template's prompts, if training writes such
    greedy: bool
    normalizes_questions: bool
    decline_below: float


Turn = tuple[str, str]  # text to read, then a reply to learn, which <eos> ends


def reasoning_turn(question: str, steps: Iterable[str], answer: str) -> Turn:
    one_line = " ".join(filter(None, map(str.strip, question.splitlines())))
    scratchpad = "".join(f"{number}. {step}\n" for number, step in enumerate(steps, 1))
    return f"Question: {one_line}\n<think>\n", f"{scratchpad}</think>\n<answer>{answer}</answer>"


def chat_prompt(question: str) -> str:
    return f"User:\n{question.strip()}\nAssistant:\n"


def sample_of(turns: Iterable[Turn], encode: Encoder) -> Sample:
    ids: list[int] = []
    scored: list[int] = []
    for prompt, reply in turns:
        ids += encode(prompt)
        start = len(ids)
        ids += [*encode(reply), encode.eos]
        scored += range(start, len(ids))
    return Sample(ids, scored)

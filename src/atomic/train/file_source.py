"""Training on users' files: plain text, questions with answers, or chats."""

import hashlib
import math
import re
import warnings
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from atomic.errors import InputError, Notice
from atomic.store import files
from atomic.store.jsonl import lower_keys
from atomic.train import vocabulary
from atomic.train.records import Record, records
from atomic.train.sources import Sample, Turn, reasoning_turn, sample_of

_ROLES = {"system": "System", "developer": "System", "user": "User", "assistant": "Assistant"}
# Renders a chat as `_chat_turns` does.
_CHAT_TEMPLATE = (
    "{%- for message in messages -%}"
    "{{ message.role | replace('developer', 'system') | capitalize }}{{ ':\\n' }}"
    "{{ message.content | trim }}{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{%- endfor -%}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_HELD_OUT_SHARE = 50  # one part in so many
_TOKENIZER_CHARACTERS = 4_000_000


class _Question(NamedTuple):
    question: str
    steps: list[str]
    answer: str


def _question(record: Record) -> _Question:
    steps = record.fields.get("steps") or []
    steps = steps.splitlines() if isinstance(steps, str) else steps
    if not isinstance(steps, list):
        raise record.error("'steps' is not a list; give it a list of strings")
    steps = [record.checked(step, "a step").strip() for step in steps if step != ""]
    steps = [re.sub(rf"^{number}[.)] ", "", step) for number, step in enumerate(steps, 1)]
    return _Question(record.text("question"), steps, record.text("answer").strip())


def _chat_turns(record: Record) -> list[Turn]:
    messages = record.fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise record.error("""'messages' must be a list of {"role": ..., "content": ...}""")
    turns, prompt = [], ""
    for message in map(lower_keys, messages):
        name = record.checked(message.get("role"), "a message's role").strip().lower()
        if name not in _ROLES:
            raise record.error(f"role {name!r:.40} is unknown; use system, user or assistant")
        content = record.checked(message.get("content"), "a message's content").strip()
        prompt += f"{_ROLES[name]}:\n"
        if name == "assistant":
            turns.append((prompt, content))
        prompt = "" if name == "assistant" else f"{prompt}{content}\n"
    if not turns:
        raise record.error("the chat has nothing to learn from; add an assistant message")
    return turns


class FileSource:
    gets_harder = False

    """Reads and checks every file at once. Samples are drawn with replacement."""

    def __init__(self, paths: Sequence[Path], context: int) -> None:
        self._context = context
        self._texts: list[str] = []
        questions: list[_Question] = []
        chats: list[list[Turn]] = []
        for path in paths:
            text = files.read_text(path, most=math.inf)
            if not text.strip():
                raise InputError(f"{path} is empty; name a file with some text or examples")
            if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not re.match(
                r'\s*(\[\s*)?\{\s*"', text
            ):
                self._texts.append(text)
                continue
            for record in records(text, path):
                if "messages" in record.fields:
                    chats.append(_chat_turns(record))
                elif record.fields.keys() & {"question", "answer"}:
                    questions.append(_question(record))
                elif "text" in record.fields:
                    self._texts.append(record.text("text"))
                else:
                    raise record.error("give it 'question' and 'answer', 'messages' or 'text'")

        self.chat_template: str | None = _CHAT_TEMPLATE if chats else None if questions else ""
        for question in questions:
            prompt, reply = reasoning_turn(*question)
            if self.chat_template:  # a model has one template, so the questions become chats
                prompt, reply = (
                    f"User:\n{question.question.strip()}\nAssistant:\n",
                    f"<think>\n{reply}",
                )
            chats.append([(prompt, reply)])
        self._dialogues = chats
        if not chats and not self._texts:
            raise InputError(f"{paths[0]} holds no examples; add some")
        self.identity = hashlib.sha256(repr((self._texts, chats)).encode()).hexdigest()

    def tokenizer(self, size: int) -> dict[str, Any]:
        texts = self._texts + [text for turns in self._dialogues for turn in turns for text in turn]
        lines = [line for text in texts for line in text.splitlines(keepends=True)]
        every = 1 + sum(map(len, lines)) // _TOKENIZER_CHARACTERS
        return vocabulary.learn(Random(0).sample(lines, max(1, len(lines) // every)), size)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        encode, context = vocabulary.Encoder(tokenizer), self._context
        stream = array("i")
        for text in self._texts:
            stream.extend([*encode(text), encode.eos])
        cut = len(stream) - len(stream) // _HELD_OUT_SHARE * (len(stream) > 100 * context)
        self._streams = stream[:cut], stream[cut:]

        whole = [sample_of(turns, encode) for turns in self._dialogues]
        kept = [
            Sample(sample.ids[: context + 1], [at for at in sample.scored if at <= context])
            for sample in whole
            if sample.scored[0] <= context
        ]
        if whole and not kept:
            raise InputError(f"no reply starts within {context:,} tokens; raise --context")
        if long := sum(len(sample.ids) > context + 1 for sample in whole):
            warning = (
                f"{long:,} examples are cut at {context:,} tokens, which leaves "
                f"{len(whole) - len(kept):,} with nothing to learn; --context raises that"
            )
            warnings.warn(warning, Notice, stacklevel=2)
        Random(0).shuffle(kept)
        held = len(kept) // _HELD_OUT_SHARE * (len(kept) >= 10 * _HELD_OUT_SHARE)
        self._examples = kept[held:], kept[:held]

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        stream, examples = self._streams[held_out], self._examples[held_out]
        windows = -(-len(stream) // self._context)
        while windows or examples:
            if (index := random.randrange(windows + len(examples))) < len(examples):
                yield examples[index]
            else:  # a window may hang over either end, so that the ends are seen as often
                start = random.randrange(2 - self._context, len(stream) - 1)
                ids = stream[max(0, start) : start + self._context + 1].tolist()
                yield Sample(ids, range(1, len(ids)))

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
_KEYS = {"messages": {"messages"}, "question": {"question", "steps", "answer"}, "text": {"text"}}
_PROMPT_KEYS = {"system", "tools"}.union(*_KEYS.values())  # other keys are taken for metadata
_HELD_OUT_SHARE = 50  # one part in so many
_TOKENIZER_CHARACTERS = 4_000_000


class _Question(NamedTuple):
    question: str
    steps: list[str]
    answer: str


def _has(value: object) -> bool:
    return value not in (None, "", [])


def _kind_of(record: Record) -> tuple[str, set[str]]:
    """Returns the key in `_KEYS` of the record's kind, and the keys of its metadata."""
    given = {key for key, value in record.fields.items() if _has(value)}
    known = (kind for keys in (given, record.fields) for kind in _KEYS if _KEYS[kind] & set(keys))
    if not (kind := next(known, None)):
        raise record.error("give it 'question' and 'answer', 'messages' or 'text'")
    if unused := sorted(given & _PROMPT_KEYS - _KEYS[kind]):
        raise record.error(f"{unused[0]!r} cannot be used beside {kind!r}; remove one of them")
    return kind, given - _KEYS[kind]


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
        if unused := [
            key for key in message if key not in ("role", "content") and _has(message[key])
        ]:
            raise record.error(f"a message's {unused[0]!r:.40} cannot be trained on; remove it")
        content = record.checked(message.get("content"), "a message's content").strip()
        prompt += f"{_ROLES[name]}:\n"
        if name == "assistant":
            turns.append((prompt, content))
        prompt = "" if name == "assistant" else f"{prompt}{content}\n"
    if not turns:
        raise record.error("the chat has nothing to learn from; add an assistant message")
    return turns


class FileSource:
    """Reads and checks every file at once. Samples are drawn with replacement."""

    gets_harder = False
    normalizes_questions = False
    decline_below = 0.0

    def __init__(self, paths: Sequence[Path], context: int, encoding: str | None = None) -> None:
        self._context = context
        # Each comes with its place in the files, for messages.
        self._texts: list[tuple[str, str]] = []
        questions: list[tuple[str, _Question]] = []
        chats: list[tuple[str, list[Turn]]] = []
        for path in paths:
            text = files.read_text(path, encoding, math.inf)
            if not text.strip():
                raise InputError(f"{path} is empty; name a file with some text or examples")
            named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
            if not named_json and not re.match(r'\s*(\[\s*)?\{\s*"', text):
                self._texts.append((str(path), text))
                continue
            record, metadata = None, set()
            for record in records(text, path):
                kind, other_keys = _kind_of(record)
                metadata |= other_keys
                if kind == "messages":
                    chats.append((record.place, _chat_turns(record)))
                elif kind == "question":
                    questions.append((record.place, _question(record)))
                else:
                    self._texts.append((record.place, record.text("text")))
            if not record:
                raise InputError(f"{path} holds no examples; add some")
            if metadata:
                warning = f"{path}: not trained on: {', '.join(map(repr, sorted(metadata))):.200}"
                warnings.warn(warning, Notice, stacklevel=2)

        self.chat_template: str | None = _CHAT_TEMPLATE if chats else None if questions else ""
        for place, question in questions:
            prompt, reply = reasoning_turn(*question)
            if self.chat_template:  # a model has one template, so the questions become chats
                prompt = f"User:\n{question.question.strip()}\nAssistant:\n"
                reply = f"<think>\n{reply}"
            chats.append((place, [(prompt, reply)]))
        self._dialogues = chats
        content = [text for _, text in self._texts], [turns for _, turns in chats]
        self.identity = hashlib.sha256(repr(content).encode()).hexdigest()

    def tokenizer(self, size: int) -> dict[str, Any]:
        texts = [text for _, text in self._texts]
        texts += [text for _, turns in self._dialogues for turn in turns for text in turn]
        lines = [line for text in texts for line in text.splitlines(keepends=True)]
        every = 1 + sum(map(len, lines)) // _TOKENIZER_CHARACTERS
        return vocabulary.learn(Random(0).sample(lines, max(1, len(lines) // every)), size)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        encode, context = vocabulary.Encoder(tokenizer), self._context

        def checked(ids: list[int], place: str) -> list[int]:
            if tokenizer["vocab"]["<unk>"] in ids:
                raise InputError(
                    f"{place} has a character that the teacher's vocabulary lacks; "
                    "remove it, or use a teacher from `atomic train`"
                )
            return ids

        stream = array("i")
        for place, text in self._texts:
            stream.extend([*checked(encode(text), place), encode.eos])
        cut = len(stream) - len(stream) // _HELD_OUT_SHARE * (len(stream) > 100 * context)
        self._streams = stream[:cut], stream[cut:]

        examples, too_long = [], []
        for place, turns in self._dialogues:
            examples.append(sample := sample_of(turns, encode))
            if (length := len(checked(sample.ids, place)) - 1) > context:
                too_long.append((length, place))
        if too_long:
            length, place = max(too_long)
            others = f" (the longest of {len(too_long):,} that do not fit)" * (len(too_long) > 1)
            raise InputError(
                f"{place}: the example has {length:,} tokens{others} and the context is "
                f"{context:,}; shorten it, or use --context {length}"
            )
        Random(0).shuffle(examples)
        held = len(examples) // _HELD_OUT_SHARE * (len(examples) >= 10 * _HELD_OUT_SHARE)
        self._examples = examples[held:], examples[:held]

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

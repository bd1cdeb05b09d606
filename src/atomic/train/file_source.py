"""Training on users' files: plain text, questions with answers, or chats."""

import hashlib
import math
import re
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from atomic.chat import normalized
from atomic.errors import InputError, Notice
from atomic.store import files
from atomic.store.jsonl import lower_keys
from atomic.train import vocabulary
from atomic.train.held_out import FEWEST_CHARACTERS, FEWEST_EXAMPLES, split_examples, split_texts
from atomic.train.records import Record, records
from atomic.train.sources import Conventions, Sample, Turn, chat_prompt, reasoning_turn, sample_of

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
_MEASURED_TOKENS = 16_384  # at most, in a loss that is reported
_MOST_NAMED = 5  # held-out examples, in a note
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


def _messages(record: Record) -> list[tuple[str, str]]:
    """Returns each one's role, as the template writes it, and content."""
    messages = record.fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise record.error("""'messages' must be a list of {"role": ..., "content": ...}""")
    found = []
    for message in map(lower_keys, messages):
        name = record.checked(message.get("role"), "a message's role").strip().lower()
        if name not in _ROLES:
            raise record.error(f"role {name!r:.40} is unknown; use system, user or assistant")
        if unused := [
            key for key in message if key not in ("role", "content") and _has(message[key])
        ]:
            raise record.error(f"a message's {unused[0]!r:.40} cannot be trained on; remove it")
        content = record.checked(message.get("content"), "a message's content").strip()
        found.append((_ROLES[name], content))
    if all(role != "Assistant" for role, _ in found):
        raise record.error("the chat has nothing to learn from; add an assistant message")
    return found


def _chat_turns(record: Record, as_read: Callable[[str], str]) -> list[Turn]:
    turns, prompt = [], ""
    for role, content in _messages(record):
        prompt += f"{role}:\n"
        if role == "Assistant":
            turns.append((prompt, content))
            prompt = ""
        else:
            prompt += f"{as_read(content) if role == 'User' else content}\n"
    return turns


def _chat_as_question(record: Record) -> _Question:
    roles, contents = zip(*_messages(record), strict=True)
    if roles != ("User", "Assistant") or re.search("</?(think|answer)>", contents[1]):
        raise record.error(
            "the model of --from reads one question, without a system prompt or history, and "
            "writes its own tags; give it 'question', 'steps' and 'answer'"
        )
    return _Question(contents[0], [], contents[1])


def _listed(places: Iterable[str]) -> str:
    """Joins the places of records, naming each file once."""
    by_file = groupby((place.rpartition(", ") for place in places), key=lambda parts: parts[0])
    return "; ".join(", ".join([path, *(parts[2] for parts in same)]) for path, same in by_file)


class FileSource:
    """Reads and checks every file at once. Samples are drawn with replacement."""

    gets_harder = False

    def __init__(
        self,
        paths: Sequence[Path],
        context: int,
        encoding: str | None = None,
        hold_out: float | None = None,
        start: Conventions | None = None,
    ) -> None:
        """`hold_out` is a share, by default one that suits the size. Examples follow `start`."""
        self._context, self._hold_out, self._has_start = context, hold_out, start is not None
        self.normalizes_questions = start.normalizes_questions if start else False
        self.decline_below = start.decline_below if start else 0.0
        as_read: Callable[[str], str] = normalized if self.normalizes_questions else str
        form = start.form if start else None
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
                if kind != "text" and start and start.chat_template and not form:
                    raise record.error(
                        "the model of --from has a chat template that training cannot follow; "
                        "write each example out as 'text'"
                    )
                if kind == "messages" and form == "question":
                    questions.append((record.place, _chat_as_question(record)))
                elif kind == "messages":
                    chats.append((record.place, _chat_turns(record, as_read)))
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
        if start and start.chat_template:
            self.chat_template = start.chat_template
        self.asks_questions = form == "question" or self.chat_template is None
        for place, (question, steps, answer) in questions:
            prompt, reply = reasoning_turn(as_read(question), steps, answer)
            if not self.asks_questions:  # a model has one template, so the questions become chats
                prompt, reply = chat_prompt(as_read(question)), f"<think>\n{reply}"
            chats.append((place, [(prompt, reply)]))
        self._dialogues = chats
        content = [text for _, text in self._texts], [turns for _, turns in chats]
        self.identity = hashlib.sha256(repr(content).encode()).hexdigest()

        # Each pair is what is trained on, then what is held out.
        self._text_parts = split_texts(self._texts, hold_out)
        self._dialogue_parts = split_examples(
            chats, lambda each: tuple(prompt for prompt, _ in each[1]), hold_out
        )
        self._as_version_1 = False

    def split_as_version_1(self) -> None:
        """Holds out what a run of that state version did, which has trained on all the rest."""
        shuffled = [*self._dialogues]
        Random(0).shuffle(shuffled)
        held = len(shuffled) // 50 * (len(shuffled) >= 500)
        self._dialogue_parts = shuffled[held:], shuffled[:held]
        self._text_parts, self._as_version_1 = (self._texts, []), True

    def held_out_note(self) -> str | None:
        """Says what is held out, or why nothing is."""
        if self._as_version_1 or self._hold_out == 0:
            return None
        parts = []
        if held := self._dialogue_parts[1]:
            named = f" ({_listed(place for place, _ in held)})" if len(held) <= _MOST_NAMED else ""
            parts.append(f"{len(held):,} of {len(self._dialogues):,} examples{named}")
        if size := sum(len(text) for _, text in self._text_parts[1]):
            parts.append(f"{size:,} of {sum(len(text) for _, text in self._texts):,} characters")
        if not parts:
            return (
                "the data is too small to hold any out, so overfitting will not show; that takes "
                f"{FEWEST_EXAMPLES} different examples or {FEWEST_CHARACTERS:,} characters "
                "of one text"
            )
        return f"held out, and not learnt: {' and '.join(parts)}; --hold-out 0 trains on all"

    def tokenizer(self, size: int) -> dict[str, Any]:
        texts = [text for _, text in self._text_parts[0]]
        texts += [text for _, turns in self._dialogue_parts[0] for turn in turns for text in turn]
        lines = [line for text in texts for line in text.splitlines(keepends=True)]
        every = 1 + sum(map(len, lines)) // _TOKENIZER_CHARACTERS
        return vocabulary.learn(Random(0).sample(lines, max(1, len(lines) // every)), size)

    def prepare(self, tokenizer: dict[str, Any]) -> None:
        encode, context = vocabulary.Encoder(tokenizer), self._context

        def checked(ids: list[int], place: str) -> list[int]:
            if tokenizer["vocab"]["<unk>"] not in ids:
                return ids
            if self._has_start:
                raise InputError(
                    f"{place} has a character that the model's vocabulary lacks; "
                    "remove it, or learn a new vocabulary with --vocab-size"
                )
            raise InputError(
                f"{place} has a character that the teacher's vocabulary lacks; "
                "remove it, or use a teacher from `atomic train`"
            )

        self._streams = [array("i"), array("i")]
        for stream, texts in zip(self._streams, self._text_parts, strict=True):
            for place, text in texts:
                stream.extend([*checked(encode(text), place), encode.eos])
        if self._as_version_1 and len(whole := self._streams[0]) > 100 * context:
            cut = len(whole) - len(whole) // 50
            self._streams = [whole[:cut], whole[cut:]]

        self._examples: list[list[Sample]] = [[], []]
        too_long = []
        for examples, dialogues in zip(self._examples, self._dialogue_parts, strict=True):
            for place, turns in dialogues:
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
        self.trained_tokens = len(self._streams[0]) + sum(len(s.ids) for s in self._examples[0])

    def _window(self, held_out: bool, start: int) -> Sample:
        ids = self._streams[held_out][max(0, start) : start + self._context + 1].tolist()
        return Sample(ids, range(1, len(ids)))

    def samples(self, random: Random, progress: float, held_out: bool) -> Iterator[Sample]:
        stream, examples = self._streams[held_out], self._examples[held_out]
        windows = -(-len(stream) // self._context)
        while windows or examples:
            if (index := random.randrange(windows + len(examples))) < len(examples):
                yield examples[index]
            else:  # a window may hang over either end, so that the ends are seen as often
                yield self._window(held_out, random.randrange(2 - self._context, len(stream) - 1))

    def measured(self, held_out: bool) -> list[Sample]:
        """Returns the samples whose loss is reported: all of a small part, each once."""
        starts = range(0, len(self._streams[held_out]) - 1, self._context)
        pool: list[Sample | int] = [*self._examples[held_out], *starts]
        Random(0).shuffle(pool)
        chosen, tokens = [], 0
        while pool and tokens < _MEASURED_TOKENS:
            each = pool.pop()
            chosen.append(self._window(held_out, each) if isinstance(each, int) else each)
            tokens += len(chosen[-1].ids)
        return chosen

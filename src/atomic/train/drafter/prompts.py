"""What the model is asked: questions that it makes up itself, and the user's prompts."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import AtomicError, ContextError, InputError
from atomic.generation import Request, shared_start
from atomic.model import Model
from atomic.store import files
from atomic.train.records import records

# They keep a made-up question short, and a question.
OPENINGS = (
    *("What", "What is", "What are", "How", "How do", "How does", "How can I", "Why", "Why do"),
    *("Why is", "Who", "When", "Which", "Explain", "Explain how", "Describe", "Write a", "List"),
    *("Write a short", "Give me", "Tell me about", "Can you", "Compare", "Suggest", "I want to"),
    *("Is it", "Should I", "Help me"),
)

# One longer prompt could take the whole budget of time or of memory.
_LONGEST_PROMPT = 4096


class Frame(NamedTuple):
    """The chat template's tokens around a user's first message."""

    before: "array[int]"
    after: "array[int]"


def _ids(model: Model, messages: Any, **options: Any) -> "array[int]":
    return array("i", model.preparer.prompt(Request(messages=messages, options=options)).ids)


def frames_of(model: Model) -> list[Frame]:
    """Returns the template's frame with its thinking as it is by default, and switched off."""
    frames = []
    for think in (None, False):
        a, b = (
            _ids(model, [{"role": "user", "content": c}], think=think) for c in ("What", "How?")
        )
        frames.append(Frame(a[: shared_start(a, b)], a[len(a) - shared_start(a[::-1], b[::-1]) :]))
    return frames


def _conversations(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    if (suffix := path.suffix.lower()) in (".csv", ".tsv"):
        raise InputError(f"{path} is a table; save its prompts as JSONL, or one on each line")
    text = files.read_text(path, encoding, math.inf)
    if suffix not in (".json", ".jsonl", ".ndjson") and not re.match(r'[\s[]*\{\s*"', text):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{path}, line {number}", [{"role": "user", "content": line.strip()}]
        return
    for record in records(text, path):
        keys = [key for key in ("messages", "prompt", "question", "text") if key in record.fields]
        if not keys:
            raise record.error("give it 'prompt', 'question', 'text' or 'messages'")
        messages = record.fields[keys[0]]
        if keys[0] != "messages":
            messages = [{"role": "user", "content": record.text(keys[0])}]
        if record.fields.get("system") and isinstance(messages, list):
            messages = [{"role": "system", "content": record.text("system")}, *messages]
        match messages:
            case [*earlier, {"role": "assistant"}]:  # the model writes its own
                messages = earlier
        yield record.place, messages


def read_prompts(model: Model, paths: Sequence[Path], encoding: str | None) -> list["array[int]"]:
    """Reads a prompt from each line of text or JSONL, through the chat template."""
    prompts: list[array[int]] = []
    most = min(_LONGEST_PROMPT, model.engine.longest - 2)
    for path in paths:
        before = len(prompts)
        for place, messages in _conversations(path, encoding):
            try:
                prompts.append(_ids(model, messages))
                if len(prompts[-1]) > most:
                    raise ContextError
            except ContextError:
                raise InputError(
                    f"{place}: the prompt has more than {most:,} tokens; shorten or remove it"
                ) from None
            except AtomicError as error:
                raise InputError(f"{place}: {error}") from None
        if len(prompts) == before:
            raise InputError(f"{path} is empty; name a file with a prompt on each line")
    return prompts

"""The examples in users' JSONL."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import InputError
from atomic.store.jsonl import lower_keys, values

# Numbers stay as they were written, so that an answer of 12.50 keeps its zero.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class Record(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]  # with keys in lower case

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def checked(self, value: object, name: str) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{name} is missing, empty or not text; give it a string")
        if re.search("[\ud800-\udfff]", value):
            raise self.error(f"{name} holds half of a surrogate pair; repair or remove it")
        return value.replace("\r\n", "\n")

    def text(self, key: str) -> str:
        return self.checked(self.fields.get(key), repr(key))


def records(text: str, path: Path) -> Iterator[Record]:
    for line, value in values(text, path, _DECODER):
        if not isinstance(value, dict):
            raise Record(path, line, {}).error(
                'not a JSON object such as {"question": ..., "answer": ...}; repair or remove it'
            )
        record = Record(path, line, lower_keys(value))
        if len(record.fields) < len(value):
            raise record.error("two keys differ only in letter case or spaces; remove one")
        yield record

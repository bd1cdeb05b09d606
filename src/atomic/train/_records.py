"""Reads users' JSONL: one object a line, or one JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from atomic._errors import InputError

_SPACE = re.compile(r"\s*")
# Numbers stay as they were written, so that an answer of 12.50 keeps its zero.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class Record(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]  # with keys in lower case

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {problem}")

    def checked(self, value: object, name: str) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.error(f"{name} is missing, empty or not text; give it a string")
        if re.search("[\ud800-\udfff]", value):
            raise self.error(f"{name} holds half of a surrogate pair; repair or remove it")
        return value.replace("\r\n", "\n")

    def text(self, key: str) -> str:
        return self.checked(self.fields.get(key), repr(key))


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


def records(text: str, path: Path) -> Iterator[Record]:
    at, line = 0, 1

    def move(to: int) -> str:
        """Goes to `to` and past white space. Gives the character there."""
        nonlocal at, line
        end = _SPACE.match(text, to).end()  # type: ignore[union-attr]
        at, line = end, line + text.count("\n", at, end)
        return text[at : at + 1]

    def fault(problem: str) -> InputError:
        return InputError(f"{path}, line {line}: {problem}; repair or remove it")

    if in_array := move(0) == "[":
        move(at + 1)
    while (next_up := move(at)) and not (in_array and next_up == "]"):
        try:
            value, end = _DECODER.raw_decode(
                text, at + (next_up == "\ufeff")
            )  # files joined by cat
        except json.JSONDecodeError as error:
            line = error.lineno if in_array else line
            raise fault(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
        except RecursionError:
            raise fault("nested too deeply") from None
        if not isinstance(value, dict):
            raise fault('not a JSON object such as {"question": ..., "answer": ...}')
        yield Record(path, line, lower_keys(value))
        if move(end) == "," and in_array:
            move(at + 1)
    if in_array and (not next_up or move(at + 1)):
        raise fault("the array does not end with the file")

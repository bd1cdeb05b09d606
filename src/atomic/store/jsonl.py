"""Reads users' JSONL: one value a line, or one JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from atomic.errors import InputError

_SPACE = re.compile(r"\s*")


def values(text: str, path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[int, object]]:
    """Each with the number of the line on which it starts."""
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
            value, end = decoder.raw_decode(text, at + (next_up == "\ufeff"))  # files joined by cat
        except json.JSONDecodeError as error:
            line = error.lineno if in_array else line
            raise fault(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
        except ValueError:
            raise fault("a number has too many digits") from None
        except RecursionError:
            raise fault("nested too deeply") from None
        yield line, value
        if move(end) == "," and in_array:
            move(at + 1)
    if in_array and (not next_up or move(at + 1)):
        raise fault("the array does not end with the file")


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}

"""Limits on a JSON Schema, checked before llguidance compiles it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from atomic.errors import InputError

Schema = Mapping[str, Any]

MAX_DEPTH = 64  # objects and lists within one another
MAX_LENGTH = 200_000  # characters
MAX_WIDTH = 1000  # properties or alternatives; the time to compile grows with their square
MAX_REACH = 400  # levels through every $ref in turn; each takes some 5 kB of the C stack


def checked_json(value: Mapping[str, Any], what: str) -> str:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        level = list(
            {
                id(item): item  # a value made in Python may hold itself
                for each in level
                if isinstance(each, Mapping | list | tuple)
                for item in (each.values() if isinstance(each, Mapping) else each)
            }.values()
        )
    if level:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep; flatten it")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=dict)
        text.encode()
    except (TypeError, ValueError):
        raise InputError(f"{what} holds a value that JSON cannot spell; remove it") from None
    return text


def _parts(value: Any, depth: int = 0, scope: int = 0) -> Iterator[tuple[Any, int, int]]:
    """Each object and list, its depth, and which `$id` it is under. An enum may be long."""
    if isinstance(value, dict):
        scope = id(value) if isinstance(value.get("$id", value.get("id")), str) else scope
        items = [v for key, v in value.items() if key != "enum" or not isinstance(v, list)]
    elif isinstance(value, list):
        items = value
    else:
        return
    yield value, depth, scope
    for item in items:
        yield from _parts(item, depth + 1, scope)


def checked_schema(schema: Schema, what: str) -> str:
    """As JSON."""
    text = checked_json(schema, what)
    if len(text) > MAX_LENGTH:
        raise InputError(f"{what} is over {MAX_LENGTH:,} characters long; shorten it")
    reach: dict[tuple[int, str], int] = {}
    for part, depth, scope in _parts(json.loads(text)):
        if len(part) > MAX_WIDTH:
            raise InputError(f"{what} lists over {MAX_WIDTH:,} entries in one place; list fewer")
        if isinstance(part, dict) and isinstance(target := part.get("$ref"), str):
            reach[scope, target] = max(reach.get((scope, target), 1), depth - 1)
    if sum(reach.values()) > MAX_REACH:
        raise InputError(f"{what} refers to too many definitions; write some of them in place")
    return text

"""Reads a JSON Schema: checks its size, follows its references and expands its alternatives."""

import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from atomic.errors import InputError

Schema = Mapping[str, Any]

MAX_DEPTH = 64  # objects and lists within one another
MAX_LENGTH = 200_000  # characters
MAX_WIDTH = 1000  # properties or alternatives

_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_BASE = "https://schema.invalid/"  # for `urljoin`, where the schema has no $id


def checked_json(value: Mapping[str, Any], what: str) -> str:
    """Returns the value as JSON, or refuses it by the name `what`."""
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


def checked_schema(schema: Schema, what: str) -> str:
    """Returns the schema as JSON, or refuses it by the name `what`."""
    text = checked_json(schema, what)
    if len(text) > MAX_LENGTH:
        raise InputError(f"{what} is over {MAX_LENGTH:,} characters long; shorten it")
    return text


def _identity(value: Any) -> object:
    """Returns a key that is equal for equal JSON values, for which `true` is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list) else (type(value) is bool, value)


class Shape(tuple[Schema, ...]):
    """Schemas that one value must all fit, with their $ref, allOf, anyOf and oneOf dealt with.

    Its methods raise ValueError for a malformed schema.
    """

    def all(self, keyword: str, *kinds: type) -> list[Any]:
        values = [part[keyword] for part in self if keyword in part]
        if any(type(value) not in kinds for value in values):
            raise ValueError(f"{keyword} has a value of the wrong type")
        return values

    @property
    def place(self) -> str:
        """For a message: its title, which Pydantic makes from a field's name."""
        return next((f" in {part['title']!r}" for part in self if "title" in part), "")

    def counts(self, noun: str) -> tuple[int, int | None]:
        """Returns the bounds on Length, Items or Properties."""
        least, most = (self.all(bound + noun, int, float) for bound in ("min", "max"))
        limit = min([2**30, *most])
        return int(max([0, *least])), int(limit) if limit < 2**30 else None

    def types(self) -> set[str]:
        types = set(_TYPES)
        for given in self.all("type", str, list):
            named = set(map(str, given)) if isinstance(given, list) else {given}
            if unknown := named - _TYPES:
                raise ValueError(f"there is no type {min(unknown)!r}")
            types &= named | {"integer"} if "number" in named else named
        return types

    def choices(self) -> list[Any] | None:
        """Returns the values that enum and const leave, or None where there is neither."""
        lists = self.all("enum", list) + [[part["const"]] for part in self if "const" in part]
        others = [set(map(_identity, each)) for each in lists[1:]]
        return [v for v in lists[0] if all(_identity(v) in s for s in others)] if lists else None

    def key_patterns(self) -> list[str]:
        return [pattern for each in self.all("patternProperties", dict) for pattern in each]

    def member(self, name: str | None, matching: Container[str]) -> list[Any]:
        """Returns the schemas of a key's value. `matching` are the patterns found in the key."""
        schemas = []
        for part in self:
            found = [s for p, s in part.get("patternProperties", {}).items() if p in matching]
            if name in part.get("properties", {}):
                found.append(part["properties"][name])
            schemas += found or [part.get("additionalProperties", True)]
        return schemas

    def items(self) -> list[list[Any]]:
        """Returns the schemas of each item with a place of its own, then those of the rest."""
        layouts = [
            (part["items"], part.get("additionalItems", True))  # as in draft 7
            if isinstance(part.get("items"), list)
            else (part.get("prefixItems", []), part.get("items", True))
            for part in self
        ]
        placed = max(map(len, self.all("prefixItems", list) + [a for a, _ in layouts]), default=0)
        return [[a[i] if i < len(a) else rest for a, rest in layouts] for i in range(placed + 1)]


class Document:
    """A whole schema, which references may point into. Raises ValueError if it is malformed."""

    def __init__(self, text: str) -> None:
        self.root: Schema = json.loads(text)
        self._named: dict[str, Any] = {_BASE: self.root}
        self._bases: dict[int, str] = {}
        self._index(self.root, _BASE)

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                self._named.setdefault((uri := urljoin(base, name)).removesuffix("#"), value)
                base = urldefrag(uri).url
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
            value = [v for key, v in value.items() if key != "enum" or not isinstance(v, list)]
        if isinstance(value, list):
            if len(value) > MAX_WIDTH:
                raise ValueError(f"it lists over {MAX_WIDTH:,} entries in one place")
            for item in value:
                self._index(item, base)

    def _target(self, part: Schema) -> Any:
        reference, base = str(part["$ref"]), self._bases.get(id(part), _BASE)
        uri = base + reference if reference.startswith("#") else urljoin(base, reference)
        name, _, pointer = uri.removesuffix("#").partition("#/")
        if name.partition("#")[0] not in self._named:
            raise ValueError("a $ref points outside it, and nothing is fetched")
        try:
            target = self._named[name]
            for step in unquote(pointer).split("/") if pointer else ():
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {reference!r} points to nothing") from None
        return target

    def shapes(self, schemas: Sequence[Any], charge: Callable[[int], None]) -> Iterator[Shape]:
        """Yields each way to fit all of `schemas`. There may be many, so work is charged for."""
        # Each way so far: the schemas read, and those to come with the ids of what led to them.
        ways: list[tuple[dict[int, Schema], list[tuple[Any, tuple[int, ...]]]]]
        ways = [({}, [(schema, ()) for schema in reversed(schemas)])]
        while ways:
            read, pending = ways.pop()
            charge(20 + len(read) + len(pending))
            if not pending:
                charge(100 * len(read))
                yield Shape(read.values())
                continue
            part, path = pending.pop()
            if not isinstance(part, dict | bool):
                raise ValueError("a part of it is neither an object nor true or false")
            if id(part) in path:
                raise ValueError("a $ref leads back to itself")
            if isinstance(part, bool) or id(part) in read:
                ways += [(read, pending)] * (part is not False)
                continue
            own, path = Shape([part]), (*path, id(part))
            implied = [each for group in own.all("allOf", list) for each in group]
            implied += [self._target(part)] if "$ref" in part else []
            branches = [pending + [(each, path) for each in reversed(implied)]]
            for options in own.all("anyOf", list) + own.all("oneOf", list):
                charge(len(options) * len(branches) * (1 + len(branches[0] if branches else ())))
                branches = [[*rest, (option, path)] for rest in branches for option in options]
            read = read | {id(part): part}
            ways += [(read, branch) for branch in reversed(branches)]

"""A tool's schema, taken apart for the formats that spell each argument by itself."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from atomic.chat.tools.request import Tool
from atomic.errors import InputError
from atomic.generation.schema import Schema

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_LISTING = _NOTES | {"type", "properties", "required", "additionalProperties"}
_LISTING |= {"$id", "$defs", "definitions"}
_TEXT = {"type", "enum", "const", "minLength", "maxLength"}
_KEY = re.compile(r"[^=<>(),\n]+")
_LOCAL_REF = re.compile(r'(?<!\\)"\$ref": "#(?=[/"])')
_MAX_HOPS = 3  # through $ref and anyOf, in search of a parameter's types
_MAX_BRANCHES = 16


def _followed(schema: Any, root: Schema) -> Any:
    """What a lone `$ref` into the definitions points to."""
    if isinstance(schema, Mapping) and schema.keys() - _NOTES - {"$defs"} == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", group, name] if isinstance(root.get(group), Mapping):
                return root[group].get(name, schema)
    return schema


def closed(tool: Tool) -> Schema:
    """Its schema, with no arguments but the listed ones unless it says that there may be others."""
    schema = {"type": "object", **tool.parameters}
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _LISTING and isinstance(listed, Mapping) and isinstance(required, list)
    if plain and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)
    return schema


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    _given: Any
    _root: Schema

    @property
    def schema(self) -> Schema:
        """One that stands alone, so with its tool's if it points into that."""
        given = self._given if isinstance(self._given, Mapping) else {}
        if not _LOCAL_REF.search(json.dumps(given)):
            return given
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        text = json.dumps({**given, "$defs": {"tool": root}})
        moved: Schema = json.loads(_LOCAL_REF.sub(r"\g<0>/$defs/tool", text))
        return moved

    def _alternatives(self, schema: Any, hops: int) -> Iterator[Schema]:
        schema = _followed(schema, self._root)
        if not isinstance(schema, Mapping):
            schema = {}
        schema = {key: value for key, value in schema.items() if key not in _NOTES}
        choices, types = schema.get("anyOf"), schema.get("type")
        if hops and len(schema) == 1 and isinstance(choices, list) and len(choices) < _MAX_BRANCHES:
            for choice in choices:
                yield from self._alternatives(choice, hops - 1)
        elif isinstance(types, list) and len(types) < _MAX_BRANCHES:
            yield from (schema | {"type": each} for each in types)
        else:
            yield schema

    @cached_property
    def _branches(self) -> list[Schema]:
        return list(self._alternatives(self._given, _MAX_HOPS))

    @property
    def untyped(self) -> bool:
        return {} in self._branches

    @cached_property
    def constants(self) -> list[str]:
        """Those of Python's that it surely takes."""
        free = [
            each.get("type") for each in self._branches if each.keys() <= _TEXT - {"enum", "const"}
        ]
        boolean, null = (self.untyped or kind in free for kind in ("boolean", "null"))
        return ["True", "False"] * boolean + ["None"] * null

    @cached_property
    def texts(self) -> list[Schema]:
        """Its kinds of string, if it takes nothing else but null and all can go without quotes."""
        texts = [each for each in self._branches if each.get("type") != "null"]
        return texts if all(map(_is_plain_text, texts)) else []


def choices_of(text: Schema) -> list[Any] | None:
    return [text["const"]] if "const" in text else text.get("enum")


def _is_plain_text(schema: Schema) -> bool:
    if not schema.keys() <= _TEXT:
        return False
    if (choices := choices_of(schema)) is None:
        lengths = schema.get("minLength", 0), schema.get("maxLength", 2**31)
        counted = all(type(length) is int for length in lengths) and 0 <= lengths[0] <= lengths[1]
        return schema.get("type") == "string" and counted
    return (
        len(schema.keys() - {"type"}) == 1
        and schema.get("type", "string") == "string"
        and isinstance(choices, list)
        and bool(choices)
        and all(isinstance(each, str) and "</parameter>" not in each for each in choices)
    )


def parameters_of(tool: Tool) -> list[Parameter]:
    root = tool.parameters
    if isinstance(target := _followed(root, root), Mapping) and target is not root:
        root = {key: value for key, value in root.items() if key != "$ref"} | dict(target)
    listed, required = root.get("properties", {}), root.get("required", [])
    others = sorted(root.keys() - _LISTING)
    if others and (tool.strict or not listed):
        raise InputError(
            f"this model's calls cannot follow {others[0]!r} at the top of the schema of "
            f"{tool.name}; list the parameters under properties"
        )
    if not (isinstance(listed, Mapping) and isinstance(required, list)) or not all(
        isinstance(name, str) and name in listed for name in required
    ):
        raise InputError(f"the schema of {tool.name} must list all it requires under properties")
    for name, schema in listed.items():
        if not _KEY.fullmatch(name) or not isinstance(schema, Mapping | bool):
            raise InputError(
                f"parameter {name!r} of {tool.name} needs a schema, and a name without = < > ( ) ,"
            )
    needed = set(required)
    return [
        Parameter(name, name in needed, schema, root)
        for name, schema in listed.items()
        if schema is not False
    ]

"""A request's JSON object, read field by field."""

import json
from typing import Any, NoReturn, TypeVar, overload

from atomic.serve.failures import Refusal, invalid

Json = dict[str, Any]

_MOST_NESTING = 64
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}

_Value = TypeVar("_Value")


class Body:
    """Null stands for a field that is left out. A wrong value gets a 400 that names its field."""

    def __init__(self, fields: object, path: str = "") -> None:
        if not isinstance(fields, dict):
            raise invalid(path.rstrip(".") or "the body", "give a JSON object")
        self.fields: Json = fields
        self._path = path

    @overload
    def get(self, name: str, kind: type[_Value]) -> _Value | None: ...

    @overload
    def get(self, name: str, kind: type[_Value], default: _Value) -> _Value: ...

    def get(self, name: str, kind: type, default: object = None) -> object:
        if (value := self.fields.get(name)) is None:
            return default
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.invalid(name, f"give {_KINDS[kind]}")
        return value

    def require(self, name: str, kind: type[_Value]) -> _Value:
        if (value := self.get(name, kind)) is None:
            raise self.invalid(name, f"it is missing; give {_KINDS[kind]}")
        return value

    def count(self, name: str, low: int, high: int) -> int | None:
        if (value := self.get(name, int)) is not None and not low <= value <= high:
            raise self.invalid(name, f"give an integer from {low} to {high}")
        return value

    def choice(self, name: str, *choices: str) -> str | None:
        if (value := self.get(name, str)) is not None and value not in choices:
            raise self.invalid(name, f"give one of {', '.join(choices)}")
        return value

    def part(self, name: str) -> "Body":
        """Returns an inner object, which is empty if it is left out."""
        return Body(self.get(name, dict, {}), f"{self._path}{name}.")

    def parts(self, name: str) -> list["Body"]:
        """Returns a list of inner objects, which is empty if it is left out."""
        items = enumerate(self.get(name, list, []))
        return [Body(item, f"{self._path}{name}.{index}.") for index, item in items]

    def invalid(self, name: str, problem: str) -> Refusal:
        return invalid(self._path + name, problem)


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep() -> Refusal:
    return Refusal(400, f"the JSON is nested over {_MOST_NESTING} levels deep; flatten it")


def check_nesting(fields: Json) -> None:
    """Refuses what would overflow the stack of code that recurses over it."""
    level: list[Any] = [fields]
    for _ in range(_MOST_NESTING):
        inner = (x for outer in level for x in (outer.values() if type(outer) is dict else outer))
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return
    raise _too_deep()


def parse(data: bytes | bytearray) -> Body:
    try:
        body = Body(json.loads(data, parse_constant=_no_constant))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON ({error}); correct it") from None
    check_nesting(body.fields)
    return body


def encoded(value: object) -> bytes:
    """Returns ASCII JSON: some clients split lines at Unicode's separators."""
    return json.dumps(value, separators=(",", ":")).encode()

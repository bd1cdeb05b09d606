"""A checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any, Self, TypeVar

from atomic.errors import INT32_MAX, ModelError
from atomic.store import files, limits

T = TypeVar("T")


class Config:
    """A JSON object whose values are checked as they are read; null counts as absent."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values = values
        self.path = path

    @classmethod
    def read(cls, path: Path) -> Self:
        if limits.has_too_many_values(data := files.read_model_part(path)):
            raise ModelError(f"{path} has over {limits.JSON_VALUES:,} values; repair or replace it")
        text = files.decode_text(data, path, "utf-8")
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON ({error}); repair or replace it") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} does not hold a JSON object; repair or replace it")
        return cls(values, path)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise self.error(f"{key!r} is missing; add it")
        if kind is float and type(value) is int and abs(value) < 1e30:
            value = float(value)
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            raise self.error(f"{key!r} is {value!r:.40}; make it of type {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None, most: int = INT32_MAX) -> int:
        if not 1 <= (value := self.get(key, int, default)) <= most:
            raise self.error(f"{key!r} is {value}; make it between 1 and {most:,}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < 1e30:
            raise self.error(f"{key!r} is {value}; make it a positive number")
        return value

    def refuse_unless(self, **supported: object) -> None:
        """Refuses a key that is set to another value than this one, or one of this tuple."""
        for key, values in supported.items():
            values = values if isinstance(values, tuple) else (values,)
            if (value := self.values.get(key)) is not None and value not in values:
                raise self.error(
                    f"{key} = {value!r:.40} is not supported; use a model "
                    + ("without it" if values[0] is None else f"in which it is {values[0]!r}")
                )

    def section(self, key: str) -> Self:
        """An object within this one; empty if absent."""
        return type(self)(self.get(key, dict, {}), self.path)

    def sections(self, key: str) -> list[Self]:
        items = self.get(key, list, [])
        if not all(isinstance(item, dict) for item in items):
            raise self.error(f"{key!r} should be a list of objects; repair or replace the file")
        return [type(self)(item, self.path) for item in items]

"""The input of a batch job. docs/batch.md describes the rows."""

import hashlib
import json
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from atomic.errors import InputError, Notice
from atomic.generation import MOST_LOGPROBS, Request
from atomic.serve.body import Body, check_nesting
from atomic.serve.failures import Refusal
from atomic.serve.protocols.openai.completions import BY_URL
from atomic.serve.sampling import FIELDS, options_in
from atomic.store import files, jsonl

_REQUEST_KEYS = {"custom_id", "method", "url", "body"}
_CHAT_KEYS = {"tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "logprobs"}
_PLAIN_KEYS = {"id", "prompt", "messages", *_CHAT_KEYS, *FIELDS}
# All that a job of version 1 took from a plain row.
_VERSION_1_KEYS = {
    *("id", "prompt", "messages"),
    *("max_tokens", "stop", "seed", "temperature", "top_k"),
    *("top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("repeat_last_n", "logit_bias", "think", "think_budget", "json_schema"),
}


class Row(NamedTuple):
    number: int  # from 1
    fields: dict[str, Any]  # checked, and none is null

    @property
    def is_request(self) -> bool:
        """Whether it is in OpenAI's batch format."""
        return "body" in self.fields

    @property
    def label(self) -> dict[str, Any]:
        """The keys with which its answer starts."""
        if self.is_request:
            return {"id": f"batch_req_{self.number}", "custom_id": self.fields["custom_id"]}
        return {"id": self.fields.get("id", self.number)}

    def request(self) -> Request:
        """Returns what a plain row asks, with its prompt as it stands."""
        body = Body(self.fields)
        return Request(
            messages=self.fields.get("messages"),
            prompt=self.fields.get("prompt"),
            options=options_in(body),
            tools=body.get("tools", list),
            tool_choice=self.fields.get("tool_choice"),
            parallel_tool_calls=body.get("parallel_tool_calls", bool, True),
            chat_template_kwargs=body.get("chat_template_kwargs", dict),
            logprobs=body.count("logprobs", 0, MOST_LOGPROBS),
        )


def _request(fields: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(fields.get("custom_id"), str):
        raise InputError("'custom_id' is missing or not text; give each request its own string")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InputError("'method' must be POST")
    if str(fields.get("url")) not in BY_URL:
        raise InputError(f"'url' must be {' or '.join(BY_URL)}")
    if not isinstance(fields.get("body"), dict):
        raise InputError("'body' is missing or not an object; put the request in it")
    return {key: fields[key] for key in ("custom_id", "url", "body")}


def _plain(fields: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("give it either 'prompt' or 'messages', or 'custom_id', 'url' and 'body'")
    if not isinstance(fields.get("prompt", ""), str):
        raise InputError("'prompt' is not text; give it a string")
    messages = fields.get("messages", [])
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise InputError("""'messages' must be a list of {"role": ..., "content": ...}""")
    if type(fields.get("id", 0)) not in (str, int):
        raise InputError("'id' must be a string or a whole number")
    kept = {key: value for key, value in fields.items() if key in keys}
    # A data set's "reasoning" is a column, and not Ollama's field.
    Row(0, kept if keys is _VERSION_1_KEYS else fields | {"reasoning": None}).request()
    return kept


def _fields_of(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise InputError('not a string or an object such as {"prompt": ...}; repair or remove it')
    return {key: item for key, item in jsonl.lower_keys(value).items() if item is not None}


def read(path: Path, encoding: str | None, version: int) -> list[Row]:
    """Returns the rows, with the keys that a job of this `version` honours."""
    keys = _VERSION_1_KEYS if version == 1 else _PLAIN_KEYS
    rows: list[Row] = []
    ignored: set[str] = set()
    lines_by_id: dict[str, int] = {}
    text = files.read_text(path, encoding, most=math.inf)
    for line, value in jsonl.values(text, path, json.JSONDecoder()):
        try:
            fields = _fields_of(value)
            # A data set's row may well have a "url" or a "body" beside its prompt.
            if fields.keys() & _REQUEST_KEYS and not fields.keys() & {"prompt", "messages"}:
                ignored |= fields.keys() - _REQUEST_KEYS
                fields = _request(fields)
                if (name := fields["custom_id"]) in lines_by_id:
                    raise InputError(
                        f"line {lines_by_id[name]} has the same 'custom_id'; change one"
                    )
                lines_by_id[name] = line
            else:
                ignored |= fields.keys() - keys
                fields = _plain(fields, keys)
            check_nesting(fields.get("body", fields))
        except (InputError, Refusal) as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        rows.append(Row(len(rows) + 1, fields))
    if not rows:
        raise InputError(f'{path} holds no rows; add lines such as {{"prompt": "Hello"}}')
    if ignored:
        names = ", ".join(map(repr, sorted(ignored)))
        warnings.warn(f"these keys of {path} are ignored: {names:.300}", Notice, stacklevel=2)
    return rows


def digest(rows: list[Row]) -> str:
    """Keys keep their order, which matters in a schema."""
    total = hashlib.sha256()
    for row in rows:
        total.update(json.dumps(row.fields).encode())
    return total.hexdigest()

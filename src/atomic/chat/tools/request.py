"""Checks the tools, the choice among them and the earlier calls of a request."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atomic.chat.messages import Message, checked_messages
from atomic.errors import InputError
from atomic.generation import Messages
from atomic.generation.schema import checked_json, checked_schema
from atomic.text import checked_text

MAX_TOOLS = 128
NAME = r"[A-Za-z0-9_.:-]{1,128}"

_FUNCTION = '{"type": "function", "function": {"name": ...}}'


class Tool(NamedTuple):
    name: str
    description: str
    schema: str  # of its parameters, as JSON
    strict: bool  # a keyword that no grammar can enforce is refused, rather than passed over
    place: str  # what an error calls it

    @property
    def listing(self) -> dict[str, Any]:
        """As templates take it."""
        shown = {"name": self.name, "description": self.description}
        return {"type": "function", "function": shown | {"parameters": json.loads(self.schema)}}


def _function(entry: object, where: str) -> Mapping[str, Any]:
    typed = isinstance(entry, Mapping) and entry.get("type") in ("function", None)
    function = entry.get("function") if typed and isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{where} must look like {_FUNCTION}")
    if not isinstance(name := function.get("name"), str) or not re.fullmatch(NAME, name):
        raise InputError(f"{where} needs a name of 1 to 128 letters, digits and _ - . :")
    return function


def _tool(entry: object, where: str) -> Tool:
    function = _function(entry, where)
    parameters = function.get("parameters")
    if parameters is None or parameters == {}:
        parameters = {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InputError(f'the parameters of {where} must be a JSON Schema of type "object"')
    schema = checked_schema(parameters, f"the schema of {where}")
    description = checked_text(function.get("description") or "", f"the description of {where}")
    return Tool(function["name"], description, schema, bool(function.get("strict")), where)


def checked_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {MAX_TOOLS} functions")
    checked: dict[str, Tool] = {}
    for index, entry in enumerate(tools):
        tool = _tool(entry, f"tools[{index}]")
        if checked.setdefault(tool.name, tool) is not tool:
            raise InputError(f"tools[{index}] is the second named {tool.name!r}; rename one")
    return list(checked.values())


def chosen(tools: Sequence[Tool], choice: Any) -> tuple[Sequence[Tool], bool, bool]:
    """Returns the tools that may be called, whether one must be, and whether several may be."""
    mode, entries, several = choice, None, True
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        given = given if isinstance(given := choice.get("allowed_tools"), Mapping) else {}
        mode, entries = given.get("mode"), given.get("tools")
        if mode not in ("auto", "required") or not isinstance(entries, list | tuple):
            raise InputError(
                'allowed_tools in tool_choice must look like {"mode": "auto" or "required", '
                f'"tools": [{_FUNCTION}]}}'
            )
    elif isinstance(choice, Mapping):
        mode, entries, several = "required", [choice], False
    elif choice not in ("auto", "none", "required", None):
        raise InputError(f'tool_choice must be "auto", "none", "required" or {_FUNCTION}')
    if entries is not None:
        names = {_function(entry, "tool_choice")["name"] for entry in entries}
        if missing := names - {tool.name for tool in tools}:
            raise InputError(f"tool_choice names {min(missing)!r}, which is not in tools; add it")
        tools = [tool for tool in tools if tool.name in names]
    if mode == "required" and not tools:
        raise InputError('tool_choice is "required" but there are no tools; give some')
    return [] if mode == "none" else tools, mode == "required", several


def _arguments(given: object, where: str) -> dict[str, Any]:
    """Returns an earlier call's arguments as an object, which is all that templates take.

    Other text, such as a call that was cut short, is kept as the value of `arguments`.
    """
    if isinstance(given, str):
        try:
            value = json.loads(given.strip() or "null")
            if isinstance(value, dict | None):
                return _arguments(value, where)
        except (ValueError, RecursionError):
            pass
        given = {"arguments": given}
    if not isinstance(given, Mapping | None):
        raise InputError(f"the arguments of {where} must be a dict, or JSON in a string")
    arguments: dict[str, Any] = json.loads(checked_json(given or {}, f"the value of {where}"))
    return arguments


def checked_history(messages: Messages) -> list[Message]:
    """As templates take it: arguments are objects, and ids have Mistral's nine characters."""
    history = checked_messages(messages)
    calls: dict[str, Message] = {}  # by the client's id
    count = 0
    for index, message in enumerate(history):
        where = f"messages[{index}]"
        if entries := message.pop("tool_calls", None):
            if message.get("role") != "assistant" or not isinstance(entries, list | tuple):
                raise InputError(f"tool_calls in {where} must be a list, and the assistant's")
            message["tool_calls"] = []
            for number, entry in enumerate(entries):
                function = _function(entry, place := f"{where}.tool_calls[{number}]")
                arguments = _arguments(function.get("arguments"), place)
                calls[str(entry.get("id"))] = call = {
                    "id": f"c{count:08}",
                    "type": "function",
                    "function": {"name": function["name"], "arguments": arguments},
                }
                message["tool_calls"].append(call)
                count += 1
        if message.get("role") == "tool":
            if not (answered := calls.get(str(message.get("tool_call_id")))):
                raise InputError(f"{where} needs the tool_call_id of an earlier call")
            message |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
    return history

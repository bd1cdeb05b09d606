"""Checks a conversation, and rearranges it for a template that would refuse or drop part of it."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from atomic.errors import InputError
from atomic.text import checked_text

Message = dict[str, Any]

# A conversation's shape has a letter for each message, and "c" for one that calls tools.
LETTERS = {"system": "s", "user": "u", "assistant": "a", "tool": "t"}
_ROLES = {letter: role for role, letter in LETTERS.items()} | {"c": "assistant"}
# Clients use any of these. As `transformers` does, we give templates the first two.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"


def _text_of(content: object, name: str) -> str:
    if not isinstance(content, list | tuple):
        return checked_text(content, name)
    for index, part in enumerate(content):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise InputError(
                f"{name}[{index}] is not text; use parts like {{'type': 'text', 'text': 'Hi'}}"
            )
        checked_text(part.get("text"), f"{name}[{index}].text")
    return "\n".join(part["text"] for part in content)


def checked_messages(messages: object) -> list[Message]:
    """Returns copies with string content, `developer` as `system`, and no field that is None."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list such as [{_EXAMPLE}]")
    checked = []
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise InputError(f"messages[{index}] must have a role, as in {_EXAMPLE}")
        message = {key: value for key, value in given.items() if value is not None}
        if message["role"] == "developer":
            message["role"] = "system"
        if "content" not in message and message["role"] != "assistant":
            raise InputError(f"messages[{index}] must have content, as in {_EXAMPLE}")
        message["content"] = _text_of(message.get("content", ""), f"messages[{index}].content")
        if thoughts := [message[key] for key in _REASONING if key in message]:
            message["reasoning_content"] = thoughts[0]
            message.setdefault("thinking", thoughts[0])
        checked.append(message)
    return checked


def _letter(message: Message) -> str:
    return "c" if message.get("tool_calls") else LETTERS.get(message["role"], "")


def _message(letter: str, content: str) -> Message:
    reasoning = {"reasoning_content": ""} if letter in "ac" else {}  # some templates require it
    return {"role": _ROLES[letter], "content": content, **reasoning}


def marker(index: int) -> str:
    """Returns content that no template spells by itself, and that none would alter."""
    return f"zq{index}qz"


def markers_in(text: str) -> set[str]:
    return set(re.findall(r"zq[0-9]+qz", text))


def example_of(shape: str) -> list[Message]:
    """Returns a conversation of that shape, with a marker as each message's content."""
    messages: list[Message] = []
    for index, letter in enumerate(shape):
        messages.append(message := _message(letter, marker(index)))
        if letter == "c":
            call = {"name": "f", "arguments": {}}
            message["tool_calls"] = [{"id": "call00000", "type": "function", "function": call}]
        elif letter == "t":
            message |= {"tool_call_id": "call00000", "name": "f"}
    return messages


def _joined(messages: list[Message], pairs: str) -> list[Message]:
    """Makes one message of two neighbours whose letters are among `pairs`."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and _letter(groups[-1][-1]) + _letter(message) in pairs.split():
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        group[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in group)))}
        for group in groups
    ]


def _system_as_user(messages: list[Message], start: int) -> list[Message]:
    later = [each | {"role": "user"} if _letter(each) == "s" else each for each in messages[start:]]
    return _joined(messages[:start] + later, "uu")


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins turns of one role, and fills in a missing turn, as before the assistant's greeting."""
    turns, before = [], "s"
    for message in _joined(messages, "uu aa"):
        if (pair := before + _letter(message)) in ("sa", "sc", "ac", "tu"):
            turns.append(_message("a" if pair == "tu" else "u", "..."))
        turns.append(message)
        before = _letter(message)
    return turns


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields ways to say the same, the most faithful first.

    A later system message stays in its place, so that the KV cache of earlier turns stays valid.
    """
    yield messages
    yield (messages := _joined(messages, "ss"))
    yield _alternating(messages)
    for start in (1, 0):
        yield (moved := _system_as_user(messages, start))
        yield _alternating(moved)


def arranged(messages: list[Message], is_kept: Callable[[str], bool]) -> list[Message]:
    """Returns the first arrangement whose shape the template keeps whole, or else `messages`."""
    for arrangement in _arrangements(messages):
        # Twice is as good as often, so a growing chat has few shapes.
        if is_kept(re.sub(r"(.{1,6}?)\1{2,}", r"\1\1", "".join(map(_letter, arrangement)))):
            return arrangement
    return messages

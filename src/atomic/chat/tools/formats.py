"""How each family spells its calls."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Format:
    """The grammar, the parser and rewritten turns all follow this layout:

    marker opening CALL separator CALL … closing
    CALL = before_name NAME after_name ARGUMENTS tail
    """

    marker: str
    before_name: str
    after_name: str
    tail: str = ""
    separator: str | None = None  # None allows one call only
    opening: str = ""
    closing: str = ""
    arguments: Literal["json", "xml", "python"] = "json"
    tokens: Sequence[str] = ()  # parts of the above that may be control tokens
    bare: Sequence[str] = ()  # other ways to begin a call; if any, calls come only first in a reply

    def starts(self) -> list[str]:
        """What comes before the name of the first call."""
        return [self.marker + self.opening + self.before_name, *self.bare]

    def spelled(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Earlier calls, without the marker, for a template that cannot write them."""
        calls = [
            self.before_name
            + each["name"]
            + self.after_name
            + self._spelled_arguments(each["arguments"])
            + self.tail
            for each in functions
        ]
        return self.opening + (self.separator or "").join(calls) + self.closing

    def _spelled_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments == "python":
            return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
        return json.dumps(arguments, ensure_ascii=False)


def _python(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


HERMES = Format(
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
    tokens=("<tool_call>", "</tool_call>"),
)
XML = Format(
    marker="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    tail="</function>\n</tool_call>",
    separator="\n<tool_call>",
    arguments="xml",
    tokens=HERMES.tokens,
)
LLAMA = Format(
    marker="<|python_tag|>",
    before_name='{"name": "',
    after_name='", "parameters": ',
    tail="}",
    tokens=("<|python_tag|>",),
    bare=(
        '{"name": "',
        '{"type": "function", "name": "',
        '<|python_tag|>{"type": "function", "name": "',
    ),
)
MISTRAL_LIST = Format(
    marker="[TOOL_CALLS]",
    opening="[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
    tokens=("[TOOL_CALLS]",),
)
MISTRAL_SPACED = replace(MISTRAL_LIST, opening=" [")
MISTRAL_ARGS = Format(
    marker="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    separator="[TOOL_CALLS]",
    tokens=("[TOOL_CALLS]", "[ARGS]"),
)
LFM2 = Format(
    marker="<|tool_call_start|>",
    opening="[",
    before_name="",
    after_name="(",
    tail=")",
    separator=", ",
    closing="]<|tool_call_end|>",
    arguments="python",
    tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
)

# The first whose signs are all in a template is its format.
_SIGNS = [
    (XML, ["<tool_call>", "<function=", "<parameter="]),
    (HERMES, ["<tool_call>", '"arguments']),
    (MISTRAL_ARGS, ["[TOOL_CALLS]", "[ARGS]"]),
    (MISTRAL_SPACED, ["[TOOL_CALLS] ["]),
    (MISTRAL_LIST, ["[TOOL_CALLS]"]),
    (LLAMA, ["<|start_header_id|>", "ipython", '"parameters": ']),
    (LFM2, [LFM2.marker]),
]


def format_of(source: str, special_tokens: Container[str]) -> Format | None:
    for form, signs in _SIGNS:
        if all(sign in source for sign in signs):
            return form
    return LFM2 if LFM2.marker in special_tokens else None  # most of its templates write no calls

"""How each family spells its calls."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from atomic.chat.harmony import RECIPIENT

END_OF_PARAMETER = "</parameter>"
GEMMA_QUOTE = '<|"|>'

_ID = "/[A-Za-z0-9]{9}/"  # Mistral's, which the parser drops


@dataclass(frozen=True)
class Format:
    """The grammar, the parser and rewritten turns all follow this layout:

    marker opening CALL separator CALL … closing
    CALL = before_name NAME after_name ARGUMENTS tail

    Arguments other than JSON include their own end: `</function>`, `)` or `}`.
    """

    marker: str
    before_name: str
    after_name: str
    tail: str = ""
    separator: str | None = None  # None allows one call only
    opening: str = ""
    closing: str = ""
    on_own_lines: bool = False  # line ends may follow a call
    id_after_name: str = ""  # in Lark, as the next
    id_after_arguments: str = ""
    arguments: Literal["json", "xml", "python", "gemma"] = "json"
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
        return (
            self.opening
            + ("\n" * self.on_own_lines + (self.separator or "")).join(calls)
            + self.closing
        )

    def _spelled_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments == "python":
            return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items()) + ")"
        return json.dumps(arguments, ensure_ascii=False)


def _python(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


HERMES = Format(
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    tail="}\n</tool_call>",
    separator="<tool_call>",
    on_own_lines=True,
    tokens=("<tool_call>", "</tool_call>"),
)
XML = Format(
    marker="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    tail="\n</tool_call>",
    separator="<tool_call>",
    on_own_lines=True,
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
    id_after_arguments=rf'(", \"id\": \"" {_ID} "\"")?',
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
MISTRAL_IDS = replace(
    MISTRAL_ARGS,
    id_after_name=f'("[CALL_ID]" {_ID})?',
    tokens=(*MISTRAL_ARGS.tokens, "[CALL_ID]"),
)
LFM2 = Format(
    marker="<|tool_call_start|>",
    opening="[",
    before_name="",
    after_name="(",
    separator=", ",
    closing="]<|tool_call_end|>",
    arguments="python",
    tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
)
NEMOTRON = replace(
    MISTRAL_LIST,
    marker="<TOOLCALL>",
    closing="]</TOOLCALL>",
    on_own_lines=True,
    id_after_arguments="",
    tokens=("<TOOLCALL>", "</TOOLCALL>"),
)
GEMMA = Format(
    marker="<|tool_call>",
    before_name="call:",
    after_name="{",
    tail="<tool_call|>",
    separator="<|tool_call>",
    arguments="gemma",
    tokens=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
)
HARMONY = Format(marker=RECIPIENT, before_name="", after_name="\n")  # see `harmony.Calls`


def format_of(written: str, name: str, special_tokens: Container[str]) -> Format | None:
    """Returns the format of the call of `name` in a conversation that a template has written."""
    if f"{MISTRAL_IDS.marker}{name}[CALL_ID]" in written:
        return MISTRAL_IDS
    if MISTRAL_SPACED.marker + MISTRAL_SPACED.opening in written:
        return MISTRAL_SPACED
    packed = "".join(written.split())  # templates differ in their white space
    for form in (XML, HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, LFM2, NEMOTRON, GEMMA):
        heads = ["".join((start + name + form.after_name).split()) for start in form.starts()]
        if any(head in packed for head in heads) and (form is not LLAMA or "ipython" in written):
            return form
    return LFM2 if LFM2.marker in special_tokens else None  # most of its templates write no calls

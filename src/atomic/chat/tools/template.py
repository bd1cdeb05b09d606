"""Gets tools, calls and results into a prompt, whatever the chat template knows of them."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

from atomic.chat.messages import Message
from atomic.chat.template import ChatFormat
from atomic.chat.tools.formats import GEMMA, HARMONY, HERMES, LFM2, format_of
from atomic.chat.tools.request import Tool, checked_history
from atomic.errors import AtomicError
from atomic.generation import Prompt

_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write this, with its name and arguments filled in:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>
If no function is needed, just answer."""

# Goes before an LFM2 template that writes no calls. Only a template can spell control tokens.
_WRITE_CALLS = (
    "{% set written = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set calls = '<|tool_call_start|>' ~ turn.calls ~ '<|tool_call_end|>' %}"
    "{% set turn = dict(turn, content=turn.content ~ calls) if turn.calls else turn %}"
    "{% set written.turns = written.turns + [turn] %}"
    "{% endfor %}{% set messages = written.turns %}"
)

# The instructions of a template that lists tools but writes no calls, as SmolLM3's and Falcon-H1's.
_ASKS_FOR_HERMES = re.compile(r"<tool_call>\s*\{.(name|arguments).:")

_PROBE, _RESULT = "zq_probe", "zq_result"
_QUESTION = {"role": "user", "content": "?"}
_ROUND_TRIP: list[Message] = [
    _QUESTION,
    {"role": "assistant", "tool_calls": [{"function": {"name": _PROBE}}]},
    {"role": "tool", "content": _RESULT},
]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _functions(message: Message) -> list[Message]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _in_words(history: Sequence[Message], keeps_results: bool) -> list[Message]:
    """With calls as the assistant's text, and results as the user's unless they are kept."""
    turns: list[Message] = []
    for message in history:
        role, content = message.get("role"), message["content"]
        if "tool_calls" in message:
            calls = HERMES.marker + HERMES.spelled(_functions(message))
            message = {"role": role, "content": _joined(content, calls)}
        elif role == "tool" and not keeps_results:
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        turns.append(message)
    return turns


def _call_by_call(history: Sequence[Message]) -> list[Message]:
    """With each call in a turn of its own, followed by its result."""
    results: dict[str, list[Message]] = {}
    for message in history:
        if message.get("role") == "tool":
            results.setdefault(message["tool_call_id"], []).append(message)
    turns: list[Message] = []
    for message in history:
        said = message  # with the first call alone
        for call in message.get("tool_calls", ()):
            turns += [said | {"tool_calls": [call]}, *results.get(call["id"], ())]
            said = {"role": "assistant", "content": ""}
        if "tool_calls" not in message and message.get("role") != "tool":
            turns.append(message)
    return turns


def _as_thought(message: Message) -> Message:
    """With its text at the end of its scratchpad."""
    thought = _joined(str(message.get("reasoning_content", "")), message["content"])
    fields = ("reasoning_content", "thinking", "reasoning")
    return message | dict.fromkeys(fields, thought) | {"content": ""}


def _without_text_beside_calls(history: Sequence[Message]) -> list[Message]:
    """Gemma 4's template puts such text after the results, and ends the model's turn there.

    It goes before the turn's answer, or into the scratchpad while there is none.
    """
    turns, following = [*history], None
    for index, message in reversed(list(enumerate(history))):
        if "tool_calls" not in message:
            following = following if message["role"] == "tool" else index
        elif following is None:
            turns[index] = _as_thought(message)
        elif (answer := turns[following])["role"] == "assistant":
            turns[following] = answer | {"content": _joined(message["content"], answer["content"])}
            turns[index] = message | {"content": ""}
    return turns


def _with_spelled_defaults(listing: Message) -> Message:
    """gpt-oss's template takes the default of an enum or a oneOf to be a string."""
    properties = listing["function"]["parameters"].get("properties")
    for each in properties.values() if isinstance(properties, dict) else ():
        listed = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if listed and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"])
    return listing


def _with_system(history: list[Message], text: str) -> list[Message]:
    if history[0].get("role") == "system":
        return [history[0] | {"content": _joined(history[0]["content"], text)}, *history[1:]]
    return [{"role": "system", "content": text}, *history]


class Template:
    """A model's chat template, and what trying it showed."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        listing = [Tool(_PROBE, "", '{"type": "object", "properties": {}}', False, "").listing]
        written = self._rendered(checked_history(_ROUND_TRIP))
        listed = self._rendered([_QUESTION], listing)
        own = format_of(written, _PROBE, chat.tokenizer.vocabulary.special)
        self._writes_calls = _PROBE in written
        if chat.is_harmony:
            own = HARMONY
        elif not own and not self._writes_calls and _ASKS_FOR_HERMES.search(listed):
            own = HERMES
        self._knows_tools = bool(own) and (_PROBE in listed or chat.is_harmony)
        self._keeps_results = self._knows_tools and _RESULT in written
        self.format = own if own and self._knows_tools else HERMES
        if self.format is LFM2 and not self._writes_calls:
            self._chat = ChatFormat(
                chat.file, chat.tokenizer, _WRITE_CALLS + chat.source, chat.longest
            )

    def _rendered(self, messages: list[Message], tools: object = None) -> str:
        try:
            return self._chat.render(messages, {"tools": tools})
        except AtomicError:
            return ""

    def prompt(
        self, history: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> Prompt:
        listings = [tool.listing for tool in tools]
        if not self._knows_tools:
            history = _in_words(history, keeps_results=False)
            if tools:
                lines = (json.dumps(each["function"], ensure_ascii=False) for each in listings)
                history = _with_system(history, _INSTRUCTIONS.format(tools="\n".join(lines)))
            listings = []
        elif self.format is HARMONY:
            history = _call_by_call(history)
            history = [_as_thought(each) if "tool_calls" in each else each for each in history]
            listings = [_with_spelled_defaults(each) for each in listings]
        elif self.format is GEMMA:
            history = _without_text_beside_calls(history)
        elif self.format is HERMES and not self._writes_calls:
            history = _in_words(history, self._keeps_results)
        elif not self._writes_calls:
            history = [each | {"calls": self._calls_within_markers(each)} for each in history]
        elif self.format.separator is None:
            history = _call_by_call(history)
        return self._chat.prompt(history, **{**variables, "tools": listings or None})

    @staticmethod
    def _calls_within_markers(message: Message) -> str:
        functions = _functions(message)
        return LFM2.spelled(functions).removesuffix(LFM2.tokens[-1]) if functions else ""


_templates: WeakKeyDictionary[ChatFormat, dict[bool, Template]] = WeakKeyDictionary()


def template_of(chat: ChatFormat, uses_tools: bool) -> Template:
    """Returns the model's template, or the one for tools where its file keeps that apart."""
    known = _templates.setdefault(chat, {})
    if uses_tools not in known:
        own, apart = (
            chat.file.get(f"tokenizer.chat_template{n}", str, "") for n in ("", ".tool_use")
        )
        if uses_tools and apart and chat.source == own:
            known[uses_tools] = Template(ChatFormat(chat.file, chat.tokenizer, apart, chat.longest))
        else:
            known[uses_tools] = Template(copy(chat))
    return known[uses_tools]

"""From Anthropic's bodies to requests."""

import base64
import json
from contextlib import suppress

from atomic.generation import Request
from atomic.serve.body import Body, Json
from atomic.serve.failures import invalid, not_offered
from atomic.serve.protocols.openai.requests import MOST_MESSAGES
from atomic.serve.sampling import effort_options, options_in, refuse_lacking, stops_in

SIGNATURE = "atomic:"  # and the scratchpad in Base64, where the block itself is not to show it

_LACKING: dict[str, list[object]] = {
    **{name: [] for name in ("container", "compaction", "thread", "resumption")},
    "mcp_servers": [[]],
}
# Claude Code's first block. It differs in each request, so no prefix would ever be cached.
_BILLING = "x-anthropic-billing-header:"


def _blocks(body: Body, name: str) -> list[Body]:
    if isinstance(text := body.fields.get(name), str):
        return [Body({"type": "text", "text": text})]
    return body.parts(name)


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _text(block: Body) -> str:
    match block.require("type", str):
        case "text":
            return block.require("text", str)
        case "tool_reference":
            return block.require("tool_name", str)
        case "document" if (source := block.part("source")).get("type", str) in ("text", "content"):
            refuse_lacking(block.part("citations"), {"enabled": [False]})
            inner = map(_text, _blocks(source, "content"))
            head = block.get("title", str), block.get("context", str)
            return _joined(*head, source.get("data", str), *inner)
        case kind:
            raise not_offered(f"this {kind[:80]!r} block", "send plain text", "messages")


def _reasoning(block: Body) -> str:
    if (signature := block.get("signature", str, "")).startswith(SIGNATURE):
        with suppress(ValueError):
            if hidden := base64.b64decode(signature.removeprefix(SIGNATURE)).decode():
                return hidden
    return block.get("thinking", str, "")


def _result(block: Body) -> Json:
    text = _joined(*map(_text, _blocks(block, "content")))
    text = f"Error: {text}" if block.get("is_error", bool) else text
    return {"role": "tool", "tool_call_id": block.require("tool_use_id", str), "content": text}


def _messages(given: Body) -> list[Json]:
    """Returns the results of tools that a message holds, and then the rest of it."""
    given.require("role", str)
    role = given.choice("role", "user", "assistant", "system")
    if given.fields.get("content") is None:
        raise given.invalid("content", "it is missing; give a string or a list of blocks")
    texts, thoughts, calls, results = [], [], [], []
    for block in _blocks(given, "content"):
        match block.require("type", str):
            case "thinking" | "redacted_thinking":  # only Anthropic can read the second
                thoughts.append(_reasoning(block))
            case "tool_use":
                function = {
                    "name": block.require("name", str),
                    "arguments": block.get("input", dict),
                }
                calls.append({"id": block.require("id", str), "function": function})
            case "tool_result":
                results.append(_result(block))
            case _:
                texts.append(_text(block))
    more = {"reasoning_content": _joined(*thoughts) or None, "tool_calls": calls or None}
    rest = {"role": role, "content": _joined(*texts)} | more
    return results if results and not (texts or calls) else [*results, rest]


def _tool(tool: Body) -> Json:
    if (kind := tool.get("type", str, "custom")) != "custom":
        raise not_offered(f"the tool {kind[:80]!r}", "give tools with an `input_schema`", "tools")
    examples = tool.get("input_examples", list)
    shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}" if examples else ""
    function = {
        "name": tool.require("name", str),
        "description": _joined(tool.get("description", str), shown),
        "parameters": tool.require("input_schema", dict),
        "strict": tool.get("strict", bool),
    }
    return {"type": "function", "function": function}


def _tool_choice(choice: Body) -> str | Json | None:
    if (kind := choice.choice("type", "auto", "any", "tool", "none")) == "tool":
        return {"type": "function", "function": {"name": choice.require("name", str)}}
    return "required" if kind == "any" else kind


def _options(body: Body, effort: str | None) -> Json:
    thinking, options = body.part("thinking"), {"stop": stops_in(body, "stop_sequences")}
    match thinking.choice("type", "enabled", "adaptive", "disabled"):
        case "enabled":
            options |= {
                "think": True,
                "think_budget": thinking.count("budget_tokens", 0, 2**31 - 1),
            }
        case "adaptive":
            options |= effort_options(effort)
        case _:
            options["think"] = False
    for form in (body.part("output_format"), body.part("output_config").part("format")):
        if form.choice("type", "json_schema"):
            options["json_schema"] = form.require("schema", dict)
    return options | options_in(body)


def request_in(body: Body) -> Request:
    refuse_lacking(body, _LACKING)
    for edit in body.part("context_management").parts("edits"):
        if edit.fields.get("keep") not in ("all", {"type": "all"}):
            raise not_offered("edits in `context_management`", "leave it out", "context_management")
    if not 0 < len(given := body.parts("messages")) <= MOST_MESSAGES:
        raise invalid("messages", f"give from 1 to {MOST_MESSAGES} of them")
    texts = map(_text, _blocks(body, "system"))
    system = _joined(*(text for text in texts if "\n" in text or not text.startswith(_BILLING)))
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [message for each in given for message in _messages(each)]
    effort = body.part("output_config").choice("effort", "low", "medium", "high", "xhigh", "max")
    choice = body.part("tool_choice")
    return Request(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        options=_options(body, effort),
        tools=[_tool(tool) for tool in body.parts("tools")],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
        chat_template_kwargs={"reasoning_effort": effort} if effort else None,
    )

"""From the bodies of OpenAI's Responses to requests."""

from collections.abc import Iterator

from atomic.generation import MOST_LOGPROBS, Request
from atomic.serve.body import Body, Json
from atomic.serve.failures import invalid, not_offered
from atomic.serve.protocols.openai.requests import MOST_MESSAGES
from atomic.serve.sampling import options_in, refuse_lacking, schema_in, variables_in

_LACKING: dict[str, list[object]] = {
    **{name: [] for name in ("conversation", "prompt", "moderation")},
    "background": [False],
    "context_management": [[]],
}


def _texts(item: Body, name: str) -> str:
    if isinstance(text := item.fields.get(name), str):
        return text
    texts = []
    for part in item.parts(name):
        if (kind := part.require("type", str)) != "refusal" and not kind.endswith("text"):
            raise not_offered(f"{kind[:80]!r} content", "send text alone", "input")
        texts.append(part.require("refusal" if kind == "refusal" else "text", str))
    return "\n".join(texts)


def _name(item: Body, namespace: str | None = None) -> str:
    """Returns a function's name as the model knows it."""
    namespace = namespace or item.get("namespace", str)
    return ".".join(filter(None, (namespace, item.require("name", str))))


def _turn(messages: list[Json], *lacking: str) -> Json:
    """Returns the assistant's message under way if it lacks these, or else begins the next."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, lacking)):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _add(messages: list[Json], item: Body) -> None:
    match item.get("type", str, "message"):
        case "message":
            item.require("role", str)
            role = item.choice("role", "user", "assistant", "system", "developer")
            if item.fields.get("content") is None:
                raise item.invalid("content", "it is missing; give a string or a list of parts")
            if role == "assistant":
                _turn(messages, "content")["content"] = _texts(item, "content")
            else:
                messages.append({"role": role, "content": _texts(item, "content")})
        case "reasoning":
            if text := _texts(item, "content") or _texts(item, "summary"):
                _turn(messages, "reasoning_content", "content")["reasoning_content"] = text
        case "function_call":
            function = {"name": _name(item), "arguments": item.require("arguments", str)}
            call = {"id": item.require("call_id", str), "function": function}
            _turn(messages).setdefault("tool_calls", []).append(call)
        case "function_call_output":
            result = {
                "tool_call_id": item.require("call_id", str),
                "content": _texts(item, "output"),
            }
            messages.append({"role": "tool"} | result)
        case kind:
            cure = "send messages, reasoning, function calls and their outputs"
            raise not_offered(f"{kind[:80]!r} items", cure, "input")


def _functions(tools: Body, namespace: str | None = None) -> Iterator[Json]:
    about = tools.get("description", str) if namespace else None  # said once, with the first
    for tool in tools.parts("tools"):
        if (kind := tool.require("type", str)) == "namespace" and not namespace:
            yield from _functions(tool, tool.require("name", str))
        elif kind == "function":
            function = {
                "name": _name(tool, namespace),
                "description": "\n".join(filter(None, (about, tool.get("description", str)))),
                "parameters": tool.get("parameters", dict),
                "strict": tool.get("strict", bool),
            }
            yield {"type": "function", "function": function}
            about = None
        else:
            codex = '; in Codex, set web_search = "disabled"' * (kind == "web_search")
            raise not_offered(f"{kind[:80]!r} tools", f"give functions alone{codex}", "tools")


def _tool_choice(body: Body) -> str | Json | None:
    if not isinstance(body.fields.get("tool_choice"), dict):
        return body.get("tool_choice", str)
    choice = body.part("tool_choice")
    if choice.choice("type", "function", "allowed_tools") != "allowed_tools":
        return {"type": "function", "function": {"name": _name(choice)}}
    allowed = {"mode": choice.get("mode", str), "tools": list(_functions(choice))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def request_in(body: Body, items: list[Body]) -> Request:
    """`items` are the whole conversation."""
    refuse_lacking(body, _LACKING)
    refuse_lacking(body.part("text"), {"verbosity": ["medium"]})
    refuse_lacking(body.part("reasoning"), {"mode": ["standard"]})
    if not 0 < len(items) <= MOST_MESSAGES:
        raise invalid("input", f"give text, or from 1 to {MOST_MESSAGES} items")
    instructions = body.get("instructions", str)
    messages: list[Json] = [{"role": "system", "content": instructions}] * bool(instructions)
    for item in items:
        _add(messages, item)
    options = options_in(body)
    if (limit := body.count("max_output_tokens", 0, 2**31 - 1)) is not None:
        options["max_tokens"] = limit
    if (form := body.part("text").part("format")).fields:
        options["json_schema"] = schema_in(form)
    top = body.count("top_logprobs", 0, MOST_LOGPROBS) or 0
    with_logprobs = top or "message.output_text.logprobs" in body.get("include", list, [])
    return Request(
        messages=messages,
        options=options,
        tools=list(_functions(body)),
        tool_choice=_tool_choice(body),
        parallel_tool_calls=body.get("parallel_tool_calls", bool, True),
        chat_template_kwargs=variables_in(body),
        logprobs=top if with_logprobs else None,
    )

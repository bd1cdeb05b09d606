"""From Ollama's bodies to requests."""

from dataclasses import replace
from itertools import chain
from typing import Any

from atomic.generation import MOST_LOGPROBS, Request
from atomic.model import Model
from atomic.serve.body import Body, Json
from atomic.serve.failures import invalid, not_offered
from atomic.serve.protocols.infill import infilling
from atomic.serve.protocols.openai.requests import MOST_MESSAGES
from atomic.serve.sampling import effort_options, options_in, refuse_lacking, with_default_filters
from atomic.text import Tokenizer

_LACKING: dict[str, list[Any]] = {"images": [[]], "_debug_render_only": [False]}


def _options(given: Body, model: Model) -> Json:
    """Ollama takes any number for an integer, and several values for no limit or no seed."""
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in given.fields.items()
    }
    numbers = Body(fields, "options.")
    for name, least in {"num_predict": 1, "seed": 0, "top_k": 0}.items():
        if numbers.get(name, int, least) < least:
            fields[name] = -1
    if (limit := numbers.count("num_predict", -1, 2**31 - 1)) is not None:
        fields["n_predict"] = limit
    return with_default_filters(options_in(numbers), model)


def _settings(body: Body, model: Model) -> Request:
    """Returns a request with all that /api/chat and /api/generate have in common."""
    refuse_lacking(body, _LACKING)
    options, variables = _options(body.part("options"), model), None
    if isinstance(think := body.fields.get("think"), str):
        options |= effort_options(body.choice("think", "low", "medium", "high", "max"))
        variables = {"reasoning_effort": think}
    if think is not None:
        options["think"] = isinstance(think, str) or body.get("think", bool)
    if think and not model.chat_format.sections.reasoning:
        raise invalid("think", "this model does not support thinking; leave it out")
    if (form := body.fields.get("format")) not in (None, ""):
        if form != "json" and not isinstance(form, dict):
            raise invalid("format", 'give "json" or a JSON Schema')
        options["json_schema"] = {"type": "object"} if form == "json" else form
    top = body.count("top_logprobs", 0, MOST_LOGPROBS) or 0
    logprobs = top if top or body.get("logprobs", bool) else None
    return Request(options=options, logprobs=logprobs, chat_template_kwargs=variables)


def _answered(result: Body, unanswered: list[Json]) -> str | None:
    """Returns the id of a result's call. Many clients give only its name, or only their order."""
    given, name = result.get("tool_call_id", str), result.get("tool_name", str)
    by_id = (call for call in unanswered if call["id"] == given)
    by_name = (call for call in unanswered if call["function"].get("name") == name)
    if not (call := next(chain(by_id, by_name, unanswered), None)):
        return given
    unanswered.remove(call)
    return str(call["id"])


def _messages(body: Body) -> list[Json]:
    if len(given := body.parts("messages")) > MOST_MESSAGES:
        raise invalid("messages", f"give at most {MOST_MESSAGES} of them")
    messages: list[Json] = []
    unanswered: list[Json] = []
    for index, each in enumerate(given):
        refuse_lacking(each, _LACKING)
        message: Json = {
            "role": each.require("role", str).lower(),
            "content": each.get("content", str, ""),
            "reasoning_content": each.get("thinking", str) or None,
        }
        if len(calls := each.parts("tool_calls")) > 1000:
            raise each.invalid("tool_calls", "give at most 1,000")
        if calls:
            message["tool_calls"] = [
                {
                    "id": call.get("id", str) or f"{index}.{number}",
                    "function": call.require("function", dict),
                }
                for number, call in enumerate(calls)
            ]
            unanswered = list(message["tool_calls"])
        if message["role"] == "tool":
            message["tool_call_id"] = _answered(each, unanswered)
        messages.append(message)
    return messages


def _tool(tool: Body) -> Json:
    """Ollama's Python client writes a union as `"type": "integer, string"`."""
    for schema in tool.part("function").part("parameters").get("properties", dict, {}).values():
        if isinstance(schema, dict) and isinstance(kind := schema.get("type"), str) and "," in kind:
            schema["type"] = sorted(kind.replace(" ", "").split(","))
    return tool.fields


def chat_request(body: Body, model: Model) -> Request:
    messages = _messages(body)
    continued = len(messages) > 1 and messages[-1]["role"] == "assistant"
    return replace(
        _settings(body, model),
        messages=messages,
        continue_final_message=continued and "tool_calls" not in messages[-1],
        tools=[_tool(tool) for tool in body.parts("tools")],
    )


def context_of(texts: list[str], tokenizer: Tokenizer) -> list[int]:
    """Returns a `context`: the system message and the turns, each closed by an id of no token.

    Ollama's holds the template's tokens too. This one lets the template render the next turn.
    """
    closing = tokenizer.vocabulary.rows
    return [token for text in texts for token in (*tokenizer.encode(text), closing)]


def _texts_in(context: list[Any], tokenizer: Tokenizer) -> list[str]:
    ends = [index for index, token in enumerate(context) if token == tokenizer.vocabulary.rows]
    if len(ends) % 2 == 0 or ends[-1] != len(context) - 1 or len(ends) > MOST_MESSAGES:
        raise invalid("context", "give one that this model returned here, or use /api/chat")
    return [tokenizer.decode(context[a + 1 : b]) for a, b in zip([-1, *ends], ends, strict=False)]


def generate_request(body: Body, model: Model) -> tuple[Request, list[str] | None]:
    """Also returns the texts of its `context`, if the prompt goes through the chat template."""
    request, prompt = _settings(body, model), body.get("prompt", str, "")
    template = "".join(body.get("template", str, "").split())
    if template not in ("", "{{.Prompt}}"):
        raise not_offered("Go's `template`", "send the whole prompt with `raw`", "template")
    system, context = body.get("system", str), body.get("context", list)
    if (suffix := body.get("suffix", str)) or template or body.get("raw", bool):
        if system or context:
            name = "system" if system else "context"
            raise invalid(name, "it needs the chat template; leave out `raw`, `suffix`, `template`")
        if suffix:
            ids = infilling(model.tokenizer, prompt, suffix, model.engine.longest).ids
            return replace(request, prompt=ids), None
        return replace(request, prompt=prompt), None
    earlier, *turns = _texts_in(context, model.tokenizer) if context else [""]
    texts = [system or earlier, *turns, prompt]
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return replace(request, messages=messages[0 if texts[0] else 1 :]), texts

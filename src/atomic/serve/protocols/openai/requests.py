"""From OpenAI's bodies to requests."""

from typing import Any

from atomic.generation import MOST_LOGPROBS, Request
from atomic.serve.body import Body, Json
from atomic.serve.failures import invalid, not_offered
from atomic.serve.protocols.infill import infilling
from atomic.serve.sampling import options_in, refuse_lacking, salt_in, variables_in
from atomic.text import Tokenizer

MOST_CHOICES = 32  # `n`, times the number of prompts
MOST_MESSAGES = 10_000

# As in `sampling`: fields that would change the reply, with the values at which they do not.
# fmt: off
_LACKING_IN_CHAT: dict[str, list[Any]] = {
    "function_call": ["none"], "modalities": [[], ["text"]], "audio": [], "moderation": [],
    "verbosity": ["medium"], "web_search_options": [],
    "documents": [[]], "echo": [False], "add_special_tokens": [False],  # vLLM
}
# fmt: on
_LACKING_IN_MESSAGE: dict[str, list[Any]] = {"function_call": [], "audio": [], "images": [[]]}
_LACKING_IN_TEXT: dict[str, list[Any]] = {"add_special_tokens": [True]}


def _shared(body: Body, used: tuple[str, ...] = ()) -> Json:
    n = body.count("n", 1, MOST_CHOICES) or 1
    if body.get("best_of", int, 1) > n:
        raise not_offered("`best_of`", "ask for `n` choices with `logprobs`", "best_of")
    return {"n": n, "options": options_in(body, used), "owner": salt_in(body)}


def _text_part(part: Body) -> Json:
    if (kind := part.require("type", str)) not in ("text", "refusal"):
        raise not_offered(f"{kind!r} content", "send text alone", "messages")
    return {"type": "text", "text": part.require(kind, str)}


def _message(given: Body) -> Json:
    given.require("role", str)
    role = given.choice("role", "system", "developer", "user", "assistant", "tool")
    refuse_lacking(given, _LACKING_IN_MESSAGE)
    if isinstance(content := given.fields.get("content"), list):
        content = [_text_part(Body(part, "messages.content.")) for part in content]
    elif role == "assistant":
        content = given.get("content", str) or given.get("refusal", str, "")
    else:
        content = given.require("content", str)
    more = {
        "name": given.get("name", str),
        "reasoning_content": given.get("reasoning_content", str) or given.get("reasoning", str),
        "tool_calls": given.get("tool_calls", list),
        "tool_call_id": given.get("tool_call_id", str),
    }
    return {"role": role, "content": content} | {key: value for key, value in more.items() if value}


def chat_request(body: Body) -> Request:
    if body.get("functions", list):
        raise not_offered("the old `functions`", "use `tools`", "functions")
    refuse_lacking(body, _LACKING_IN_CHAT)
    if not 0 < len(messages := body.require("messages", list)) <= MOST_MESSAGES:
        raise invalid("messages", f"give from 1 to {MOST_MESSAGES} of them")
    logprobs, top = body.get("logprobs", bool), body.count("top_logprobs", 0, MOST_LOGPROBS)
    if top and not logprobs:
        raise invalid("top_logprobs", "set `logprobs` to true as well")
    continued = body.get("continue_final_message", bool, False)
    return Request(
        messages=[_message(Body(each, f"messages.{i}.")) for i, each in enumerate(messages)],
        tools=body.get("tools", list),
        tool_choice=body.fields.get("tool_choice"),
        parallel_tool_calls=body.get("parallel_tool_calls", bool, True),
        chat_template_kwargs=variables_in(body),
        continue_final_message=continued,
        logprobs=(top or 0) if logprobs else None,
        **_shared(body, ("continue_final_message", "add_generation_prompt") * continued),
    )


def text_requests(body: Body, tokenizer: Tokenizer, longest: int | None) -> list[Request]:
    refuse_lacking(body, _LACKING_IN_TEXT)
    shared, logprobs = _shared(body), body.count("logprobs", 0, MOST_LOGPROBS)
    if body.get("echo", bool) and logprobs is not None:
        raise not_offered("a prompt's logprobs", "leave out `echo` or `logprobs`", "echo")
    prompts = body.fields.get("prompt")
    if not isinstance(prompts, list) or all(type(each) is int for each in prompts):
        prompts = [prompts]
    if not all(isinstance(each, str | list) for each in prompts):
        raise invalid("prompt", "give a string, a list of token ids, or a list of either")
    if len(prompts) * shared["n"] > MOST_CHOICES:
        raise invalid("prompt", f"the prompts times `n` may be {MOST_CHOICES} at most")
    if suffix := body.get("suffix", str):
        if body.get("echo", bool) or not all(isinstance(each, str) for each in prompts):
            raise invalid("suffix", "it goes with a prompt in text, and without `echo`")
        prompts = [infilling(tokenizer, prompt, suffix, longest).ids for prompt in prompts]
    return [Request(prompt=prompt, logprobs=logprobs, **shared) for prompt in prompts]

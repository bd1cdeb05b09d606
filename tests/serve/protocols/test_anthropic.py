import json

import anthropic
import httpx2
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from atomic.generation import Request
from support.scripted import CITIES, CITY, FLAG, FLAGS, HISTORY, TOOLS, events_of
from support.server import user

ROUTE = "/v1/messages"
WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def client(cued):
    with httpx2.Client(trust_env=False) as http:
        yield anthropic.Anthropic(
            base_url=cued.url, api_key="client-key", max_retries=0, http_client=http
        )


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages, seed=1, **fields):
        fields["messages"] = user(messages) if isinstance(messages, str) else messages
        fields = {"model": "any", "max_tokens": 400, "extra_body": {"seed": seed}} | fields
        if request.param == "whole":
            return Message.model_validate(client.messages.create(**fields).to_dict(), strict=True)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_thinking_comes_back_with_its_signature(ask):
    first = ask("!think", thinking=THINKING)
    thinking, answer = first.content
    assert (thinking.thinking, answer.text) == ("Hmm.", "Hello, wörld")
    assert (first.stop_reason, first.model, first.usage.output_tokens) == ("end_turn", "coder", 27)
    hidden = ask("!think", thinking=THINKING | {"display": "omitted"})
    assert hidden.content[0].thinking == "" and thinking.signature
    sizes = set()
    for each in (first, hidden):
        said = [block.to_dict() for block in each.content]
        usage = ask([*user("a"), {"role": "assistant", "content": said}, *user("!plain")]).usage
        sizes.add(usage.input_tokens + usage.cache_read_input_tokens)
    assert len(sizes) == 1


def test_calls_of_tools(ask):
    reply = ask("!call", tools=[WEATHER])
    said, *calls = reply.content
    assert (said.text, reply.stop_reason) == ("Wait.", "tool_use")
    assert [call.input for call in calls] == CITIES and len({call.id for call in calls}) == 2
    cut = ask("!call", tools=[WEATHER], max_tokens=60)
    assert (cut.stop_reason, cut.content[-1].name) == ("max_tokens", "weather")
    switch = {"name": "switch", "input_schema": FLAG}
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool"}):
        (call,) = ask("Hi", tools=[switch], tool_choice=choice | {"name": "switch"}).content
        assert call.input in FLAGS


def test_what_an_agent_sends_gives_the_librarys_reply(client, model):
    calls = [{"type": "tool_use", "id": c["city"], "name": "weather", "input": c} for c in CITIES]
    thought = {"type": "thinking", "thinking": "Greet.", "signature": "another server's"}
    results = [
        {"type": "tool_result", "tool_use_id": "Köln", "content": "Rain"},
        {"type": "tool_result", "tool_use_id": "Oslo", "content": [text("Snow")], **EPHEMERAL},
    ]
    asked = {
        "model": "claude",
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.", **EPHEMERAL)],
        "messages": [
            *user([text("Hi")]),
            {"role": "assistant", "content": [thought, text("Hello")]},
            *user("Weather?"),
            {"role": "assistant", "content": [text("Wait."), *calls]},
            *user(results),
        ],
        "tools": [WEATHER | EPHEMERAL],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["interleaved-thinking-2025-05-14"],
    }
    expected = model.chat(HISTORY, tools=TOOLS, think=False, seed=1, max_tokens=20, top_k=5)
    size, messages = expected.usage.prompt_tokens, client.beta.messages
    assert messages.count_tokens(**asked).input_tokens == size
    warming = messages.create(**asked, max_tokens=0)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    more = {"extra_body": {"seed": 1, "top_k": 5}, "metadata": {"user_id": "u"}}
    reply = messages.create(**asked, **more, max_tokens=20)
    assert reply.content[0].text == expected.text
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == size
    assert reply.usage.cache_read_input_tokens > size / 2


def test_a_prefilled_answer_is_continued(ask, cued, model):
    messages = [*user("Hi"), {"role": "assistant", "content": "The"}]
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think></think>The"
    expected = "".join(model.generate(prompt, seed=1, max_tokens=9))
    assert ask(messages, max_tokens=9).content[0].text == expected
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    found = cued.chat(messages, seed=1, max_tokens=9, extra_body=vllm)
    assert found.choices[0].message.content == expected
    request = Request(messages=messages, continue_final_message=True)
    assert model.tokenizer.decode(model.preparer.prompt(request).ids) == prompt


def test_stops_and_schemas(ask):
    reply = ask("!plain", stop_sequences=["x", "wö"])
    assert (reply.content[0].text, reply.stop_sequence) == ("Hello, ", "wö")
    assert reply.stop_reason == "stop_sequence"
    shaped = ask("Hi", output_config={"format": {"type": "json_schema", "schema": FLAG}})
    assert json.loads(shaped.content[0].text) in FLAGS


def test_the_events_are_the_documented_ones(cued):
    response = cued.post(ROUTE, messages=user("!think"), thinking=THINKING, stream=True)
    events = events_of(response)
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event, strict=True)
        assert f"event: {event['type']}\n" in response.text
    block = ["content_block_start", "content_block_stop"]
    kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]
    assert events[0]["message"]["usage"]["input_tokens"] == events[-2]["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages.0.content"),
        ({"messages": user([{"type": "text"}])}, 400, "messages.0.content.0.text"),
        ({"messages": user([{"type": "image"}])}, 501, "image"),
        ({"messages": user([{"type": "tool_result", "tool_use_id": "a"}])}, 400, "earlier call"),
        ({"messages": user("a" * 3000)}, 400, "prompt is too long"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, 400, "continued"),
        ({"tools": [{"type": "web_search_20250305"}]}, 501, "web_search"),
        ({"mcp_servers": [{}]}, 501, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, 501, "context_management"),
        ({"stop_sequences": [1]}, 400, "stop_sequences"),
        ({"thinking": {"type": "deep"}}, 400, "thinking.type"),
    ],
)
def test_refusals_name_their_cause(cued, fields, status, words):
    response = cued.post(ROUTE, **{"messages": user("a"), "max_tokens": 1} | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json(), strict=True).error
    assert (response.status_code, error.type) == (status, "invalid_request_error")
    assert words in error.message


def test_errors_reach_the_client(client, ask):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.count_tokens(model="a", messages=user("a"))
    with pytest.raises(anthropic.APIStatusError, match="a cued failure"):
        ask("!fail")

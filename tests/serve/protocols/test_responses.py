import asyncio
import json
from typing import get_args

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from atomic.generation import Progress
from atomic.serve.body import Body
from atomic.serve.protocol import Replies
from atomic.serve.protocols import parts
from atomic.serve.protocols.responses.output import Output
from atomic.serve.protocols.responses.store import Store
from support.scripted import CITIES, FLAG, FLAGS, HISTORY, TOOLS, WEATHER, events_of
from support.server import error_of, user

ROUTE = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER}
NO_THINKING = {"reasoning": {"effort": "none"}}
KINDS = {
    name: kind
    for kind in get_args(get_args(ResponseStreamEvent)[0])
    for name in get_args(kind.model_fields["type"].annotation)
}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, cued):
    def ask(given, **fields):
        fields = {"model": "any", "input": given, "extra_body": {"seed": 1}} | fields
        if request.param == "whole":
            found = cued.client.responses.create(**fields)
        else:
            with cued.client.responses.stream(**fields) as stream:
                found = list(stream)[-1].response
        return Response.model_validate(found.to_dict(warnings=False), strict=True)

    return ask


def test_text_reasoning_and_usage(ask):
    reply = ask("!think", metadata={"a": "b"})
    assert (reply.output[0].content[0].text, reply.output_text) == ("Hmm.", "Hello, wörld")
    assert (reply.status, reply.model, reply.metadata) == ("completed", "coder", {"a": "b"})
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (
        27,
        12,
    )
    assert ask("!think", reasoning={"summary": "auto"}).output[0].summary[0].text == "Hmm."
    cut = ask("!plain", max_output_tokens=3, top_logprobs=2)
    assert (cut.output_text, cut.status, cut.output[0].status) == ("Hel", *["incomplete"] * 2)
    assert cut.incomplete_details.reason == "max_output_tokens"
    found = [(each.token, len(each.top_logprobs)) for each in cut.output[0].content[0].logprobs]
    assert found == [("H", 2), ("e", 2), ("l", 2)]


def test_calls_choices_and_schemas(ask):
    said, *calls = ask("!call", tools=[FUNCTION]).output
    assert said.content[0].text == "Wait." and [json.loads(c.arguments) for c in calls] == CITIES
    sky = {"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}
    (call,) = ask("!space", tools=[sky]).output
    assert (call.namespace, call.name) == ("sky", "weather")
    switch = {"type": "function", "name": "switch"}
    tools, one = [FUNCTION, switch | {"parameters": FLAG}], {"parallel_tool_calls": False}
    for choice in (switch, {"type": "allowed_tools", "mode": "required", "tools": [switch]}):
        (call,) = ask("Hi", tools=tools, tool_choice=choice, **one, **NO_THINKING).output
        assert json.loads(call.arguments) in FLAGS
    form = {"type": "json_schema", "name": "flag", "schema": FLAG}
    assert json.loads(ask("Hi", text={"format": form}, **NO_THINKING).output_text) in FLAGS


def test_what_an_agent_sends_gives_the_librarys_reply(ask, model):
    def said(text):
        return {"role": "assistant", "content": [{"type": "output_text", "text": text}]}

    call = {"type": "function_call", "name": "weather"}
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Greet."}]},
        said("Hello"),
        *user("Weather?"),
        said("Wait."),
        *(call | {"call_id": each["city"], "arguments": json.dumps(each)} for each in CITIES),
        {"type": "function_call_output", "call_id": "Köln", "output": "Rain"},
        {"type": "function_call_output", "call_id": "Oslo", "output": "Snow"},
    ]
    more = {"include": ["reasoning.encrypted_content"], "store": False, "prompt_cache_key": "k"}
    more |= {"instructions": "Be brief.", "tools": [FUNCTION], "max_output_tokens": 20}
    reply = ask(items, **more, **NO_THINKING)
    expected = model.chat(HISTORY, tools=TOOLS, think=False, seed=1, max_tokens=20)
    assert reply.output_text == expected.text
    assert reply.usage.input_tokens == expected.usage.prompt_tokens


def test_a_stored_response_is_continued_by_its_owner_alone(ask, cued, model):
    first = ask("!think", instructions="Not carried over.")
    second = ask("!plain", previous_response_id=first.id)
    earlier = {"role": "assistant", "content": "Hello, wörld"}
    thought = earlier | {"reasoning_content": "Hmm."}
    history = [*user("!think"), thought, *user("!plain"), earlier, *user("More")]
    size = model.chat(history, max_tokens=0).usage.prompt_tokens
    responses = cued.client.responses
    assert (
        responses.input_tokens.count(input="More", previous_response_id=second.id).input_tokens
        == size
    )
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    referring = [*user("!think"), *references, *user("!plain")]
    assert ask(referring).usage.input_tokens == second.usage.input_tokens
    assert responses.retrieve(second.id).output_text == second.output_text

    other = cued.client.with_options(api_key="other").responses
    for attempt in (
        lambda: other.create(model="a", input="a", previous_response_id=first.id),
        lambda: other.create(model="a", input=referring),
        lambda: other.retrieve(first.id),
        lambda: other.delete(first.id),
        lambda: responses.retrieve(ask("!plain", store=False).id),
        lambda: responses.delete(first.id) or responses.retrieve(first.id),
    ):
        with pytest.raises((openai.BadRequestError, openai.NotFoundError), match="no such"):
            attempt()
    assert ask("!plain", previous_response_id=second.id).status == "completed"


def test_the_store_is_bounded_and_keeps_what_is_used():
    store, inputs = Store(), [{"content": "a" * (7 << 20)}]
    for number in range(12):
        assert store.keep("", {"id": str(number)}, inputs) and store.find("", "0")
    assert [n for n in range(12) if store.drop("", str(n))] == [0, *range(4, 12)]
    assert not store.keep("", {"id": "large"}, inputs * 2) and not store.find("", "large")


@pytest.mark.parametrize("cue", ["!think", "!call"])
@pytest.mark.parametrize("summary", [None, "auto"])
def test_the_events_are_the_documented_ones(cued, cue, summary):
    more = {"tools": [FUNCTION], "reasoning": {"summary": summary}}
    events = events_of(cued.post(ROUTE, input=cue, stream=True, **more))
    for event in events:
        KINDS[event["type"]].model_validate(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert deltas == (
            item.get("arguments") or (item.get("content") or item["summary"])[0]["text"]
        )


@pytest.mark.parametrize(("quiet", "signs"), [(-1, 4), (1e9, 1)])
def test_a_long_prefill_gives_signs_of_life(monkeypatch, quiet, signs):
    async def steps():
        for done in range(3):
            yield [(0, Progress(done, 3))]

    async def kinds():
        return [
            item["type"] async for item in Output("m", Body({}), bool).stream(Replies("m", steps()))
        ]

    monkeypatch.setattr(parts, "QUIET_SECONDS", quiet)
    assert asyncio.run(kinds()) == ["response.created", *["response.in_progress"] * signs]


def test_a_failure_in_a_stream(cued):
    *_, failed, last = events = events_of(cued.post(ROUTE, input="!fail", stream=True))
    assert KINDS["error"].model_validate(last, strict=True).sequence_number == len(events) - 1
    assert failed["response"]["error"]["message"] == last["message"] == "a cued failure"
    with pytest.raises(openai.APIError, match="a cued failure"):
        list(cued.client.responses.create(model="a", input="!fail", stream=True))


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"input": None}, 400, "input"),
        ({"input": [{"role": "user"}]}, 400, "input.0.content"),
        ({"input": user([{"type": "input_image"}])}, 501, "input_image"),
        ({"input": [{"type": "computer_call"}]}, 501, "computer_call"),
        ({"tools": [{"type": "web_search"}]}, 501, "disabled"),
        ({"tool_choice": {"type": "mcp"}}, 400, "tool_choice.type"),
        ({"background": True}, 501, "background"),
        ({"conversation": "c"}, 501, "conversation"),
        ({"text": {"verbosity": "low"}}, 501, "verbosity"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format.schema"),
        ({"store": "no"}, 400, "store"),
        ({"metadata": 3}, 400, "metadata"),
    ],
)
def test_refusals_name_their_cause(cued, fields, status, words):
    assert words in error_of(cued.post(ROUTE, **{"input": "a"} | fields), status)["message"]

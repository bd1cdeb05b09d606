"""SmolLM2 behind the server."""

import json

import pytest

from support.server import Server, streamed, user

pytestmark = pytest.mark.published

WEATHER = {
    "name": "get_weather",
    "description": "Gives the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def test_a_tool_calling_round_trip(smollm2):
    messages = user("What is the weather in Paris?")
    options = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    options |= {"max_tokens": 60, "parallel_tool_calls": False}
    with Server(smollm2("135M").file("q8_0")) as server:
        (choice,) = server.chat(messages, tool_choice="required", **options).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert "Paris" in json.loads(call.function.arguments)["city"]
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}
        messages += [choice.message, result]
        answer = streamed(server.chat(messages, tool_choice="none", stream=True, **options))
    assert "23" in answer or "sunny" in answer.lower(), answer

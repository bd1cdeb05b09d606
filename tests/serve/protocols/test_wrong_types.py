"""A body with any one value replaced gets a reply or a refusal, and never an internal error."""

import json
from random import Random

import pytest

from support.scripted import CITY, FLAG, TOOLS, WEATHER
from support.server import user

ODD = [None, True, -1, 2**70, 1e300, "", "\ud800", [], [[]], [None], {}, {"type": []}]
TEXT = {"type": "text", "text": "a"}
FUNCTION = {"type": "function", **WEATHER}
OPTIONS = {"options": {"num_predict": 1, "seed": 1, "stop": ["x"]}, "keep_alive": -1}
LLAMA = {"n_cmpl": 1, "n_probs": 1, "n_indent": 1, "t_max_predict_ms": 1, "n_predict": 1}
BODIES = {
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            *user([{"type": "document", "title": "t", "source": {"type": "text", "data": "d"}}]),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a", "signature": "atomic:YQ=="},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]),
            {"role": "assistant", "content": "So"},
        ],
        "tools": [{"name": "weather", "input_schema": CITY, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
        "stop_sequences": ["x"],
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [
            *user([{"type": "input_text", "text": "a"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "sky", "tools": [FUNCTION]}],
        "tool_choice": {"type": "function", "name": "weather", "namespace": "sky"},
        "text": {"format": {"type": "json_schema", "schema": FLAG}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["message.output_text.logprobs"],
        "previous_response_id": None,
        "max_output_tokens": 1,
    },
    "/api/chat": OPTIONS
    | {
        "messages": [
            *user("a"),
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "content": "a", "tool_name": "f"},
        ],
        "tools": TOOLS,
        "think": "low",
    },
    "/api/generate": OPTIONS
    | {"prompt": "a", "context": [97, 272], "format": "json", "suffix": ""},
    "/completion": LLAMA
    | {"prompt": [["a", 97]], "logit_bias": [[1, 1]], "samplers": ["infill"], "min_p": 0},
    "/infill": LLAMA
    | {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"filename": "f", "text": "t"}],
        "response_fields": ["content"],
    },
}


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield (*path, key)
        if isinstance(value[key], dict | list):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("tries", [1, pytest.param(len(ODD), marks=pytest.mark.slow)])
@pytest.mark.parametrize("route", BODIES)
def test_a_wrong_value_is_refused(cued, route, tries):
    random = Random(0)
    assert cued.post(route, **BODIES[route]).status_code == 200
    for *path, last in places(BODIES[route]):
        for odd in random.sample(ODD, tries):
            inner = body = json.loads(json.dumps(BODIES[route]))
            for key in path:
                inner = inner[key]
            inner[last] = odd
            response = cued.post(route, **body)
            assert response.status_code in (200, 400, 501), (path, last, odd, response.text)
            assert "internal error" not in response.text

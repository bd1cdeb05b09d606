"""Schemas and tool calls with published weights."""

import json

import jsonschema
import pytest

import atomic

pytestmark = pytest.mark.published


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 16}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
TASKS = {
    "Invent a person.": record(name=WORD, age=AGE),
    "Name three fruits.": {"type": "array", "items": WORD, "minItems": 3, "maxItems": 3},
    "Is 'I love it' positive?": record(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"}),
    "Invent a flight.": record(
        code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"},
        day={"type": "string", "format": "date"},
    ),
    "Invent a pet and its owner.": record(
        pet={"$ref": "#/$defs/being"},
        owner={"anyOf": [{"$ref": "#/$defs/being"}, {"type": "null"}]},
    )
    | {"$defs": {"being": record(name=WORD)}},
}


@pytest.fixture(scope="module")
def model(smollm2):
    return atomic.load(smollm2("135M").file("q8_0"))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)])
def test_replies_follow_their_schemas(model, seeds):
    for question, schema in TASKS.items():
        messages = [{"role": "user", "content": f"{question} Answer in JSON."}]
        for seed in seeds:
            reply = model.chat(messages, json_schema=schema, seed=seed, max_tokens=300)
            jsonschema.validate(json.loads(reply.text), schema)


def test_a_required_call_takes_its_argument_from_the_question(model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": record(city=WORD)}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    [call] = model.chat(messages, tools=tools, temperature=0, **options).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Paris"})


@pytest.mark.slow
def test_escapes_are_copied_unharmed(smollm2):
    model = atomic.load(smollm2("360M").file("q8_0"))
    for text in (r'{"city": "Z\u00fcrich"}', r'{"path": "a\/b"}'):
        messages = [{"role": "user", "content": f"Copy this JSON exactly: {text}"}]
        reply = model.chat(messages, json_schema={"type": "object"}, temperature=0, max_tokens=40)
        assert json.loads(reply.text) == json.loads(text)

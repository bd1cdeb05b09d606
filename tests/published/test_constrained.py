"""Schemas and tool calls with published weights."""

import json

import jsonschema
import pytest

import atomic
from atomic.chat.tools import prepare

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
SEEDS = 20  # for each task


@pytest.fixture(scope="module")
def model(smollm2):
    return atomic.load(smollm2("135M").file("q8_0"))


def test_a_hundred_replies_follow_their_schemas(model):
    for question, schema in TASKS.items():
        messages = [{"role": "user", "content": f"{question} Answer in JSON."}]
        for seed in range(SEEDS):
            reply = model.chat(messages, json_schema=schema, seed=seed, max_tokens=300)
            jsonschema.validate(json.loads(reply.text), schema)


def test_a_required_call_takes_its_argument_from_the_question(model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": record(city=WORD)}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    settings = model._settings({"temperature": 0, "max_tokens": 100})
    use = prepare(model.chat_format, messages, settings, tools, "required", False)
    parser, pieces = use.parser(), model._generation(use.prompt, settings, use.constraint())
    deltas = [delta for piece in pieces for delta in parser.push(piece.text)]
    assert deltas[0].name == "weather"
    assert json.loads("".join(delta.arguments for delta in deltas)) == {"city": "Paris"}

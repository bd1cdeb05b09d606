import gc
import json
import sys
import weakref
from functools import reduce

import jsonschema
import pytest

import atomic
from atomic.errors import InputError
from atomic.generation import grammar
from atomic.generation.prompt import Prompt
from support import constraints, tiny
from support.constraints import USER_DEFINED, allowed, allows

QUESTION = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "âge": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "âge", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["日本", "<|im_end|>", "<think>", None]}},
}
TAGS = ["</think>", "<answer>", "</answer>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    blueprint = constraints.blueprint(tokens=[*TAGS, "<|endoftext|>"], kind=USER_DEFINED)
    return constraints.load(blueprint, tmp_path_factory.mktemp("grammar"))


def constraint_for(model, schema, thinking=False, spaced=False, text="Hi"):
    prompt = Prompt(model.tokenizer.encode(text), thinking, spaced)
    return grammar.json_constraint(model.tokenizer, schema, prompt)


def test_random_models_follow_the_schema(talking_file):
    model = atomic.load(talking_file, threads=1)
    options = {"json_schema": SCHEMA, "think": False, "top_k": 0, "logit_bias": {258: -100}}
    replies = {model.chat(QUESTION, seed=seed, **options).text for seed in range(5)}
    replies.add("".join(model.generate("Hello", seed=0, **options)))
    assert len(replies) > 3
    for reply in replies:
        jsonschema.validate(json.loads(reply), SCHEMA)


def test_a_scratchpad_that_is_cut_short_is_followed_by_json(tmp_path):
    model = constraints.load(tiny.atomic(), tmp_path)
    for seed in range(8):
        options = {"think_budget": 4, "seed": seed, "logit_bias": {3: -100, 6: seed}}
        jsonschema.validate(
            json.loads(model.chat(QUESTION, json_schema=SCHEMA, **options).text), SCHEMA
        )


def test_a_model_may_open_its_own_scratchpad(tmp_path):
    blueprint = constraints.blueprint(tokens=TAGS, kind=USER_DEFINED)
    script = [ord("\n"), 258, ord("x"), 262, ord(" "), 263, ord("7"), 264, 257]
    model = constraints.load(tiny.scripted(blueprint, script), tmp_path)
    reply = model.chat(QUESTION, json_schema={"type": "integer"}, temperature=0)
    assert (reply.reasoning, reply.text) == ("x", "7")


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        ("[1]", {}, True),
        ("[1", {}, False),
        ("", {}, False),
        ("[\n    1,\n    2\n]", {}, True),
        ("[\n\n1]", {}, False),
        ("[\n" + " " * 41 + "1]", {}, False),
        ("[1] ", {}, False),
        (" [1]", {}, False),
        (" [1]", {"spaced": True}, True),
        ("<think>\n\n[1]", {}, True),  # it is not shown the scratchpad
        ("<think>\n\n\n\n[1]", {}, False),
        ("<think><think>[1]", {}, False),
        ("<think>[1]", {"thinking": True}, False),
        ("<think>[1]", {"thinking": None}, False),
        ("<think>[1]", {"text": "<think>\n\n</think>\n\n"}, False),
        ("\n<answer>[1]\n</answer>", {"thinking": True}, True),
        ("<answer>[1]", {}, True),
        ("<answer>[1</answer>", {}, False),
        ("<answer>1</answer>2", {}, False),
        ("<answer>1 2", {}, False),
        ("[1]</answer>", {}, False),
    ],
)
def test_what_may_surround_and_space_a_value(model, text, prompt, expected):
    assert allows(model, constraint_for(model, {}, **prompt), text) == expected


def test_a_schema_cannot_lift_the_bounds(model):
    schema = {"x-guidance": {"whitespace_pattern": " +"}}
    assert not allows(model, constraint_for(model, schema), "[    1]")


def test_strings_hold_no_control_or_unused_token_and_any_ending_ends(model):
    vocabulary, constraint = model.tokenizer.vocabulary, constraint_for(model, {"type": "string"})
    constraint.accept(ord('"'))
    assert {token for token in allowed(model, constraint) if token > 255} == {259, 260, 261}
    constraint.accept(ord('"'))
    assert allowed(model, constraint) == vocabulary.endings == {257, 265}


def chain(length):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"type": "null"}}}


def holding_itself():
    schema = {}
    schema["anyOf"] = [schema, schema]
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "pattern"),
        ({"type": "object", "required": "name"}, "required"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#"}, "cannot be used"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"const": float("nan")}, "cannot spell"),
        ({"const": {1, 2}}, "cannot spell"),
        ({"const": "\ud800"}, "cannot spell"),
        ({"const": "x" * 200_000}, "shorten"),
        (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "nested"),
        (holding_itself(), "nested"),
        (chain(999), "too many definitions"),
        ({"properties": {f"{n}": {} for n in range(1001)}}, "list fewer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_at_once(model, schema, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        model.chat(QUESTION, json_schema=schema, stream=True)
    assert "\n" not in str(refusal.value)


def test_a_schema_just_within_the_limits_works(model):
    assert allows(model, constraint_for(model, chain(399)), "null")
    assert allows(model, constraint_for(model, {"enum": list(range(2000))}), "1999")


def test_a_reference_to_another_document_is_not_read(model, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "null"}')
    with pytest.raises(InputError, match="nothing is fetched"):
        constraint_for(model, {"$ref": other.as_uri()})


def test_a_matcher_that_fails_raises(model):
    with pytest.raises(atomic.AtomicError, match="cannot follow"):
        constraint_for(model, {"type": "null"}).accept(ord("x"))


def test_the_vocabulary_is_read_once_and_freed_with_its_model(tmp_path):
    model = constraints.load(tiny.llama(), tmp_path)
    assert constraint_for(model, {})._tokens is constraint_for(model, SCHEMA)._tokens
    tokenizer = weakref.ref(model.tokenizer)
    del model
    gc.collect()
    assert tokenizer() is None


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(atomic.AtomicError, match="`serve` extra"):
        constraints.load(tiny.llama(), tmp_path).chat(QUESTION, json_schema={})


def test_the_turn_cannot_end_in_the_scratchpad(tmp_path):
    blueprint = tiny.scripted(tiny.atomic(), [8 + ord("\n"), 3])
    model = atomic.load(blueprint.write(tmp_path / "m.gguf"), threads=1)
    messages, options = [{"role": "user", "content": "a"}], {"think_budget": 4, "seed": 0}
    assert model.chat(messages, **options) == atomic.Reply()
    assert model.chat(messages, json_schema={"const": 7}, **options).text.strip() == "7"

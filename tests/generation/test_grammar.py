import gc
import json
import re
import weakref
from decimal import Decimal
from functools import reduce
from random import Random

import jsonschema
import llguidance
import pytest

import atomic
from atomic.errors import InputError
from atomic.generation import Prompt, Sections, Tags, grammar, grammar_lark
from support import constraints, schemas, tiny
from support.constraints import USER_DEFINED, allowed, allows, random_reply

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
SECTIONS = Sections(Tags("<think>", "</think>"), Tags("<answer>", "</answer>"))
SEEDS = [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    blueprint = constraints.blueprint(tokens=[*TAGS, "<|endoftext|>"], kind=USER_DEFINED)
    return constraints.load(blueprint, tmp_path_factory.mktemp("grammar"))


def constraint_for(model, schema, thinking=False, spaced=False, text="Hi", sections=SECTIONS):
    prompt = Prompt(model.tokenizer.encode(text), thinking, spaced, sections=sections)
    return grammar.Grammar(model.tokenizer, prompt, schema).constraint()


def takes(model, schema, text):
    return allows(model, constraint_for(model, schema), text)


@pytest.mark.parametrize("seeds", SEEDS)
def test_every_spelling_of_a_valid_value_is_allowed(model, seeds):
    for random in map(Random, seeds):
        schema, value = random.choice([schemas.example, schemas.record])(random)
        text = schemas.spelled(random, value)
        jsonschema.validate(json.loads(text), schema)
        assert takes(model, schema, text), (schema, text)


@pytest.mark.parametrize("seeds", SEEDS)
def test_all_that_is_allowed_is_valid(model, seeds):
    for random in map(Random, seeds):
        schema, _ = random.choice([schemas.example, schemas.record])(random)
        text = random_reply(model, constraint_for(model, schema, sections=Sections()), random)
        schemas.validate(json.loads(text, parse_float=Decimal), schema)


def listing(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


ABC = listing("a", "b", "c", required=["b"])
MAP = {"patternProperties": {"^x": {"type": "null"}, "y$": {"type": ["null", "boolean"]}}}
PETS = [listing(n, required=["kind"], allOf=[{"properties": {"kind": {"const": n}}}]) for n in "ab"]
TREE = {"$defs": {"t": {"$anchor": "t", "type": "array", "items": {"$ref": "#t"}}}, "$ref": "#t"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({}, [r'"Z\u00fcrich \/ \ud83d\uDE00 \u0041"'], [r'"\ud83d"', r'"\x41"', '"\n"', "'a'"]),
        ({"maxLength": 1}, [r'"\ud83d\ude00"', '""'], [r'"\na"']),
        ({"const": "ü/"}, [r'"\u00FC\/"'], [r'"\u00fd/"']),
        ({}, ['"x </think> <think> <answer></answer> y"'], ["</think>1"]),
        (ABC, ['{"c":1,"b":2,"a":3}', '{"b":1}'], ['{"a":1}', '{"b":1,"b":1}', '{"b":1,"d":1}']),
        (ABC, [], ["{}", '{"b":1,}', '{"a":1,"b":2,"a":3}']),
        (listing(), ['{"d":1}'], []),
        (listing("a", required=["z"]), ['{"z":"","a":1}'], ['{"a":1}']),
        (listing("a", additionalProperties=True), ['{"d":"","a":1,"e":1}'], [r'{"\u0061":""}']),
        ({"allOf": [listing("a"), listing("b")]}, ['{"b":1,"a":1}'], ['{"c":1}']),
        ({"allOf": [listing("a", additionalProperties=False), listing("b")]}, ["{}"], ['{"b":1}']),
        (listing("a", anyOf=[listing("b"), listing("c")]), ['{"c":1,"a":1}'], ['{"d":1}']),
        (MAP, ['{"xy":null,"y":true,"z":1}'], ['{"xy":true}', '{"y":1}']),
        (listing("a", **MAP), ['{"x":null,"a":1}'], ['{"z":1}']),
        (listing("a", "b", "c", minProperties=2, maxProperties=2), ['{"c":1,"a":1}'], ['{"a":1}']),
        ({"maxProperties": 1}, ["{}", '{"a":1}'], ['{"a":1,"b":1}']),
        ({"oneOf": PETS}, ['{"b":1,"kind":"b"}'], ['{"b":1,"kind":"a"}']),
        ({"oneOf": [{"const": n} for n in range(900)]}, ["899"], ["900"]),
        ({"enum": [1, True, "a", "bb", 2.5], "maxLength": 1}, ["true", "2.50"], ['"bb"', "false"]),
        ({"allOf": [{"enum": [1, "a"]}, {"enum": [True, "a"]}]}, ['"a"'], ["1", "true"]),
        ({"prefixItems": [{"const": 1}], "items": {"const": 2}}, ["[]", "[1,2,2]"], ["[2]"]),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[1,1]"]),
        ({"minItems": 2, "maxItems": 3}, ["[1,2]", "[1,2,3]"], ["[1]", "[1,2,3,4]"]),
        ({"maxItems": 0}, ["[]"], ["[1]"]),
        (TREE, ["[[],[[]]]"], ["[1]"]),
        ({"properties": {"a": {"pattern": "^a$", "minLength": 2, "type": "string"}}}, ["{}"], []),
        ({"multipleOf": 0.25, "maximum": 2**63 - 1}, ["-1.75", "3"], ["0.3"]),
        ({"minimum": 1, "exclusiveMinimum": True}, ["1.01"], ["1", "1.0"]),
        ({"type": "integer"}, ["-5", "5.0", "1e3", "-12E+02"], ["5.5", "05", "1e-1"]),
        ({"type": "integer", "maximum": 1000}, ["1000.0", "1e3", "-2e3"], ["1001.0", "2e3"]),
    ],
)
def test_what_a_schema_allows(model, schema, valid, invalid):
    assert [text for text in valid + invalid if takes(model, schema, text)] == valid


def test_numbers_are_allowed_just_within_their_bounds(model):
    bounds = [0, 1, -1, 0.5, 0.001, -0.25, 99.5, 100, 1e-7, 5e-324, 1.7976931348623157e308]
    bounds += [-1.7976931348623157e308, 2**63 - 1, -(2**63), 2**64 - 1]
    exact = [Decimal(repr(bound)) for bound in bounds]
    near = [value for n in exact for value in (n, n.next_plus(), n.next_minus(), n * 10) if n]
    texts = ["0", "0.0", *(f"{value:{form}}" for value in near for form in "fe")]
    random = Random(0)
    for _ in range(12):
        low, high = sorted(random.sample(bounds, 2))
        lower = random.choice(["minimum", "exclusiveMinimum"])
        upper = random.choice(["maximum", "exclusiveMaximum"])
        schema = {lower: low, upper: high}
        validator = jsonschema.Draft202012Validator(
            {k: Decimal(repr(v)) for k, v in schema.items()}
        )
        for text in texts:
            if len(text) < 60 and (
                abs(Decimal(text)) in (abs(low), abs(high)) or random.random() < 0.3
            ):
                assert takes(model, schema, text) == validator.is_valid(Decimal(text)), (
                    schema,
                    text,
                )
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    edges = [-(2**63) - 1, -(2**63), 2**63 - 1, 2**63]
    assert [takes(model, int64, str(n)) for n in edges] == [False, True, True, False]


@pytest.mark.parametrize(
    "pattern",
    [
        *["", "b", "^a", "b$", "^$|^ab+$", "^(a|b$)", "(^|/)a", r"^[\w.-]{2,}$"],
        *[r"^\d+\.\D$", "^.?$", r"[^\W]\s", "(?i)^AB", "^(?:a|é)*?$", r"^[\u00e0-\u00ff]$", "a{b"],
    ],
)
def test_patterns_match_as_in_python(model, pattern):
    for text in ["", "a", "ab", "abb", "ba", "x/a", "1.é", "é", "aé", "a b", "\nx", "a{b", "😀"]:
        expected = bool(re.search(pattern, text, re.ASCII))
        assert takes(model, {"pattern": pattern}, json.dumps(text)) == expected, text


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", ["2023-01-31", "2000-02-29"], ["2100-02-29", "2023-04-31", "2023-13-01"]),
        ("time", ["00:00:00Z"], ["24:00:00Z", "10:00:00"]),
        ("duration", ["P1W", "PT5M", "P1Y2M"], ["P", "PT", "P1H"]),
        ("email", ["a@b.c"], ["a@", "a..b@c"]),
        ("hostname", ["a-b.c"], ["-a", "a..b"]),
        ("ipv4", ["255.0.10.199"], ["256.0.0.1", "1.2.3"]),
        ("ipv6", ["::", "::1", "1::", "1:2:3:4:5:6:7::", "1:2:3:4:5:6:7:8"], ["1::2::3", ":::"]),
        ("ipv6", ["::ffff:1.2.3.4", "1:2:3:4:5:6::8"], ["1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"]),
        ("uri", ["urn:a:b", "http://[::1]:80/a"], ["a b:c", "/a", "a:%g0", "http://a:b/"]),
    ],
)
def test_formats(model, name, valid, invalid):
    assert [t for t in valid + invalid if takes(model, {"format": name}, f'"{t}"')] == valid


@pytest.mark.parametrize("count", [64, 500, 900])
def test_a_wide_object_takes_its_keys_in_any_order(model, count):
    names = [f"p{n}" for n in range(count)]
    schema, some = listing(*names), Random(0).sample(names, 64)
    assert takes(model, schema, json.dumps(dict.fromkeys(some, 1)))
    assert not takes(model, schema, '{"p40": 1, "p40": 1}')
    schema["required"] = names
    assert takes(model, schema, json.dumps(dict.fromkeys(names[1::-1] + names[2:], 1)))
    assert not takes(model, schema, json.dumps(dict.fromkeys(names[1:], 1)))


def test_random_models_follow_the_schema(talking_file):
    model = atomic.load(talking_file, threads=1)
    options = {"json_schema": SCHEMA, "think": False, "top_k": 0, "logit_bias": {258: -100}}
    replies = {model.chat(QUESTION, seed=seed, **options).text for seed in range(5)}
    replies.add("".join(model.generate("Hello", seed=0, **options)))
    assert len(replies) > 3
    for reply in replies:
        jsonschema.validate(json.loads(reply), SCHEMA)


def thinker():
    """Returns a model whose prompt opens the scratchpad."""
    return constraints.blueprint(tiny.CHATML + "<think>", ["</think>"], USER_DEFINED)


def test_a_scratchpad_that_is_cut_short_is_followed_by_json(tmp_path):
    model = constraints.load(thinker(), tmp_path)
    for seed in range(4):
        reply = model.chat(QUESTION, json_schema=SCHEMA, think_budget=4, seed=seed)
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_token_that_closes_the_scratchpad_cannot_start_the_answer(tmp_path):
    blueprint = constraints.blueprint(tiny.CHATML + "<think>", [">x"], kind=1)
    model = constraints.load(tiny.scripted(blueprint, [258, *b"a</think", 262]), tmp_path)
    reply = model.chat(QUESTION, json_schema={"const": 7}, temperature=0)
    assert (reply.reasoning, reply.text) == ("a", "7")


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
        ('<answer>"</answer>"</answer>', {"sections": SECTIONS._replace(reasoning=None)}, True),
        ("<think>[1]", {"sections": Sections()}, False),
        ("<answer>[1]", {"sections": Sections()}, False),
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
    assert {token for token in allowed(model, constraint) if token > 255} == {*range(258, 265)}
    constraint.accept(ord('"'))
    assert allowed(model, constraint) == vocabulary.endings == {257, 265}


def chain(length, keyword=None):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    links = {name: {keyword: link} if keyword else link for name, link in links.items()}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"type": "null"}}}


def holding_itself():
    schema = {}
    schema["anyOf"] = [schema, schema]
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "no type"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "pattern"),
        ({"type": "object", "required": "name"}, "required"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        ({"$ref": "#"}, "cannot be used"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"const": float("nan")}, "cannot spell"),
        ({"const": {1, 2}}, "cannot spell"),
        ({"const": "\ud800"}, "cannot spell"),
        ({"const": "x" * 200_000}, "shorten"),
        (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "nested"),
        (holding_itself(), "nested"),
        (chain(999, "items"), "deep"),
        ({"pattern": "(?=a)"}, "looks ahead"),
        ({"format": "colour"}, "colour"),
        ({"items": {"format": "path", "title": "Folder"}}, "'path' in 'Folder'"),
        ({"items": {"uniqueItems": True, "title": "Tags"}}, "uniqueItems in 'Tags'"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, "oneOf"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 60}, "too large"),
        ({"minimum": "1"}, "minimum"),
        ({"properties": {f"{n}": {} for n in range(1001)}}, "1,000 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_at_once(model, schema, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        model.chat(QUESTION, json_schema=schema, stream=True)
    assert "\n" not in str(refusal.value)
    assert "json_schema" in str(refusal.value)


def test_a_schema_just_within_the_limits_works(model):
    assert allows(model, constraint_for(model, chain(399)), "null")
    assert takes(model, chain(99, "items"), "[" * 99 + "null" + "]" * 99)
    assert allows(model, constraint_for(model, {"enum": list(range(2000))}), "1999")


def test_a_reference_to_another_document_is_not_read(model, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "null"}')
    with pytest.raises(InputError, match="nothing is fetched"):
        constraint_for(model, {"$ref": other.as_uri()})


def test_a_matcher_that_fails_raises(model):
    with pytest.raises(atomic.AtomicError, match="cannot follow"):
        constraint_for(model, {"type": "null"}).accept(ord("x"))


def test_the_vocabulary_and_grammars_are_kept_and_freed_with_their_model(tmp_path, monkeypatch):
    made = []
    for module, name in ((llguidance, "TokenizerWrapper"), (grammar_lark, "LLMatcher")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real, **k: made.append(f) or f(*a, **k))
    model = constraints.load(tiny.llama(), tmp_path)
    for schema in [{}, SCHEMA] * 3:
        assert not takes(model, schema, "{")
    assert [each.__name__ for each in made] == ["TokenizerWrapper", "LLMatcher", "LLMatcher"]
    tokenizer = weakref.ref(model.tokenizer)
    del model
    gc.collect()
    assert tokenizer() is None


def test_the_turn_cannot_end_in_the_scratchpad(tmp_path):
    model = constraints.load(tiny.scripted(thinker(), [258, ord("x"), 257]), tmp_path)
    reply = model.chat(QUESTION, json_schema={"const": 7}, seed=0)
    assert (reply.reasoning, reply.text.strip()) == ("x", "7")

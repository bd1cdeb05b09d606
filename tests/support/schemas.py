"""Seeded random JSON Schemas, each with a value that fits it, and the ways to spell a value."""

import json
import re
from decimal import Decimal

import jsonschema

WORDS = ["up", "Zürich", "a/b", 'say "hi"', "it's", "x </think> y", "two\nlines", "😀", "C:\\", ""]
WORDS += ["\tb\x7f", "[WIP] }", "<tool_call>", "12 eggs", "None of it", " 日本 "]
KEYS = ["path", "offset", "limit", "limit2", "größe", "a/b", "x-y", "type"]
STRINGS = [
    ({"format": "date"}, "2024-02-29"),
    ({"format": "date-time"}, "2024-12-31T23:59:60.5+01:00"),
    ({"format": "uri"}, "https://example.com/a%20b?c=d#e"),
    ({"format": "email"}, "a.b+c@example.com"),
    ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
    ({"format": "ipv6"}, "fe80::1:2"),
    ({"format": "duration"}, "P1DT2H"),
    ({"pattern": "^[A-Z]{2}-\\d+$"}, "AB-12"),
    ({"pattern": "^[^\\s,]+/[à-ÿ😀-🙏]?$", "maxLength": 6}, 'a"é/😁'),
    ({"pattern": "(^up$)|(\\}|ü)"}, "Zürich"),
]
NUMBERS = [0, 1, -1, 7, 120, -45, 2**63 - 1, -(2**63), 0.5, -2.25, 1e-05, 1.5e300, 99.99]


def _string(random, words):
    word = random.choice(words)
    others = random.sample(words, 2)
    limits, value = random.choice(
        [
            ({}, word),
            ({"minLength": len(word), "maxLength": len(word) + random.randrange(2)}, word),
            ({"enum": [*others, word]}, word),
            ({"const": word}, word),
            random.choice(STRINGS),
        ]
    )
    return {"type": "string", **limits}, value


def _number(random):
    value = random.choice(NUMBERS)
    schema = {"type": random.choice(["number", "integer"]) if type(value) is int else "number"}
    for side, others in [
        ("minimum", [n for n in NUMBERS if n <= value]),
        ("maximum", [n for n in NUMBERS if n >= value]),
    ]:
        if random.random() < 0.6:
            bound = random.choice(others)
            exclusive = bound != value and type(value) is int and random.random() < 0.5
            schema["exclusive" + side.title() if exclusive else side] = bound
    if value in (120, -45):
        schema |= random.choice([{"multipleOf": 15}, {"enum": [value, 3]}])
    return schema, value


def record(random, words=WORDS, depth=2):
    """Returns an object's schema, and a value with its keys in another order."""
    made = {key: example(random, words, depth - 1) for key in random.sample(KEYS, 4)}
    present = random.sample(list(made), random.randrange(5))
    schema = {"type": "object", "required": [key for key in present if random.random() < 0.5]}
    listed = [(key, each) for key, (each, _) in made.items()]
    if random.random() < 0.2:
        schema["allOf"] = [{"properties": dict(half)} for half in (listed[:2], listed[2:])]
    else:
        schema["properties"] = dict(listed)
    if random.random() < 0.2:
        schema |= {"minProperties": len(present), "maxProperties": len(present)}
    return schema, {key: made[key][1] for key in present}


def example(random, words=WORDS, depth=2):
    """Returns a schema, and a value that fits it."""
    kind = random.choice(
        ["string"] * 3 + ["number", "constant"] + ["array", "object"] * (depth > 0)
    )
    if kind == "string":
        schema, value = _string(random, words)
    elif kind == "number":
        schema, value = _number(random)
    elif kind == "constant":
        value = random.choice([True, False, None, {"k": [True, "x"], "j": None}])
        schema = random.choice([{"const": value}, {"enum": ["up", value]}, {}])
    elif kind == "array":
        item, each = example(random, words, depth - 1)
        value = [each] * random.randrange(3)
        schema = {"type": "array", "items": item, "minItems": len(value) // 2, "maxItems": 2}
    else:
        schema, value = record(random, words, depth)
    other = {"type": random.choice(["null", "boolean", "integer", "array"])}
    wrapped = [{"anyOf": [other, schema]}, {"allOf": [schema], "x-unknown": 1}]
    if schema.get("type") == "string":
        wrapped.append({"oneOf": [schema, other]})
    return random.choice([schema] * 3 + wrapped), value


def _is_integer(_, value):
    """As the specification says, and as `jsonschema` does for a float: 5.0 is one."""
    return type(value) is int or (type(value) is Decimal and value == value.to_integral_value())


_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator,
    type_checker=jsonschema.Draft202012Validator.TYPE_CHECKER.redefine("integer", _is_integer),
)


def validate(value, schema):
    """Checks a value whose fractions are Decimal, since a float would read 1e-999 as 0."""
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    _Validator(exact).validate(value)


def _escaped(random, character):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    numbered = "".join("\\u" + random.choice([unit, unit.upper()]) for unit in units)
    plain = json.dumps(character, ensure_ascii=False)[1:-1]
    if re.fullmatch(r"[A-Za-z0-9 ._-]", character):
        return character
    return random.choice([plain, plain, "\\/" if character == "/" else plain, numbered])


def spelled(random, value):
    """Returns the value as JSON, with random escapes, white space and order of keys."""

    def gap():
        return random.choice(["", "", " ", "\n  "])

    if isinstance(value, str):
        return '"' + "".join(_escaped(random, character) for character in value) + '"'
    if isinstance(value, list):
        return f"[{gap()}{f'{gap()},{gap()}'.join(spelled(random, each) for each in value)}{gap()}]"
    if isinstance(value, dict):
        keys = random.sample(list(value), len(value))
        pairs = [f"{spelled(random, k)}{gap()}:{gap()}{spelled(random, value[k])}" for k in keys]
        return f"{{{gap()}{f'{gap()},{gap()}'.join(pairs)}{gap()}}}"
    if isinstance(value, float):
        return random.choice([repr(value), f"{Decimal(repr(value)):E}"])
    return json.dumps(value)

import json

import jsonschema
import pytest

from atomic.chat.tools import CallDelta, formats, prepare
from atomic.errors import InputError
from support import constraints, tiny
from support.constraints import CONTROL, USER_DEFINED, allows


def template(call="", result="{{ m.content }}", check=""):
    """ChatML that lists tools, and writes each call `f` so."""
    return (
        "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + check
        + "<|im_start|>{{ m.role }}\n{% if m.role == 'tool' %}"
        + result
        + "{% else %}{{ m.content }}{% endif %}"
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


ARGUMENTS = "{{ f.arguments | tojson }}"
STRICT = tiny.CHATML.replace(
    "<|im_start|>", refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + "<|im_start|>", 1
)
# By name: the format, a template, and a reply that calls note(text=TEXT, loud=True), then ping().
TEXT = 'a "b" \\ é}\n</tool_call>), ['
JSON = json.dumps({"text": TEXT, "loud": True}, ensure_ascii=False)
HERMES_REPLY = (
    f'<tool_call>\n{{"name": "note", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
)
LIST = f'[{{"name": "note", "arguments": {JSON}}}, {{"name": "ping", "arguments": {{}}}}]'
FAMILIES = {
    "hermes": (
        formats.HERMES,
        template('<tool_call>{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS + "}</tool_call>"),
        HERMES_REPLY,
    ),
    "xml": (
        formats.XML,
        template("<tool_call><function={{ f.name }}><parameter=>" + ARGUMENTS),
        f"<tool_call>\n<function=note>\n<parameter=text>\n{TEXT}\n</parameter>\n"
        "<parameter=loud>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    ),
    "llama": (
        formats.LLAMA,
        template(
            '<|start_header_id|>{"name": "{{ f.name }}", "parameters": ' + ARGUMENTS + "}",
            "ipython {{ m.content }}",
            refusing("'tool_calls' in m and m.tool_calls | length != 1"),
        ),
        f'<|python_tag|>{{"name": "note", "parameters": {JSON}}}',
    ),
    "mistral-list": (
        formats.MISTRAL_LIST,
        template("[TOOL_CALLS][{{ f | tojson }}]" + refusing("c.id | length != 9")),
        "[TOOL_CALLS]" + LIST,
    ),
    "mistral-spaced": (
        formats.MISTRAL_SPACED,
        template("[TOOL_CALLS] [{{ f | tojson }}]"),
        "[TOOL_CALLS] " + LIST,
    ),
    "mistral-args": (
        formats.MISTRAL_ARGS,
        template("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS),
        f"[TOOL_CALLS]note[ARGS]{JSON}[TOOL_CALLS]ping[ARGS]{{}}",
    ),
    "lfm2": (
        formats.LFM2,
        template(),
        f"<|tool_call_start|>[note(text={json.dumps(TEXT, ensure_ascii=False)}, loud=True), "
        "ping()]<|tool_call_end|>",
    ),
    "described": (formats.HERMES, STRICT, HERMES_REPLY),
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def taking(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def called(*calls):
    entries = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        for key, name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": entries}


QUESTION = [{"role": "user", "content": "Hello"}]
TOOLS = [
    tool("note", taking(["text"], text={"type": "string"}, loud={"type": "boolean"})),
    tool("ping"),
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    called(("a", "note", '{"text": "milk<|im_end|>"}'), ("b", "ping", "")),
    {"role": "tool", "tool_call_id": "a", "content": "noted"},
    {"role": "tool", "tool_call_id": "b", "content": "pong"},
]
SHORT = {"type": "string", "minLength": 1, "maxLength": 4}
SMALL = {"type": "integer", "minimum": -9, "maximum": 99}
BOUNDED = {
    "get": taking(
        ["city", "where"],
        days=SMALL,
        city=SHORT,
        unit={"enum": ["°C", "1", "null"]},
        note={"anyOf": [SHORT, {"type": "null"}]},
        where={"$ref": "#/$defs/place"},
        code={"type": "string", "pattern": "^[A-Z]{2}$"},
    )
    | {"$defs": {"place": taking(["x"], x=SMALL) | {"additionalProperties": False}}},
    "get_all": taking(
        on={"type": ["boolean", "null"]},
        ids={"type": "array", "items": {"$ref": "#/properties/either"}, "maxItems": 2},
        either={"anyOf": [SMALL, SHORT]},
    )
    | {"$schema": "http://json-schema.org/draft-07/schema#"},
    "ping": taking(),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    def load(family, kind=CONTROL):
        form, source, _ = FAMILIES[family]
        blueprint = constraints.blueprint(source, list(form.tokens) if kind else [], kind)
        return constraints.load(blueprint, tmp_path_factory.mktemp("tools"))

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_of, name):
    return model_of(name)


def use_of(model, tools=TOOLS, choice="auto", parallel=True, messages=QUESTION, **options):
    return prepare(model.chat_format, messages, model._settings(options), tools, choice, parallel)


def parsed(use, pieces):
    """The text, and each call's name and arguments."""
    parser, text, calls = use.parser(), "", []
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.finish():
        assert part
        if not isinstance(part, CallDelta):
            text += part
            continue
        if part.name is not None:
            calls.append([part.name, ""])
        assert part.index == len(calls) - 1
        calls[-1][1] += part.arguments
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


def read(model, use, reply):
    """What a reply means, which must be allowed, and the same however it is cut."""
    assert allows(model, use.constraint(), reply)
    whole = parsed(use, [reply])
    assert parsed(use, reply) == whole
    for at in range(len(reply)):
        assert parsed(use, [reply[:at], reply[at:]]) == whole
    return whole


def test_calls_are_read_under_every_cutting(model, name):
    form, _, reply = FAMILIES[name]
    calls = [("note", {"text": TEXT, "loud": True}), ("ping", {})][: 2 if form.separator else 1]
    use = use_of(model)
    assert use._format is form
    assert read(model, use, reply) == ("", calls)
    assert read(model, use_of(model, choice="required"), reply) == ("", calls)
    if not form.bare:
        assert read(model, use, f"I will <look> [it] up.\n\n{reply}") == (
            "I will <look> [it] up.",
            calls,
        )


def test_text_is_left_as_it_is(model, name):
    for text in ("", '{"a": 1} \n', "It ends in " + FAMILIES[name][0].marker[:-1]):
        assert read(model, use_of(model), text) == (text, [])


def test_arguments_stream(model, name):
    reply = FAMILIES[name][2]
    parser = use_of(model).parser()
    parts = parser.push(reply[: reply.index("é") + 1]) + parser.finish()
    assert parts == [CallDelta(0, "note", JSON[: JSON.index("é") + 1])]


def test_what_each_choice_forbids(model, name):
    form, _, reply = FAMILIES[name]
    named = {"type": "function", "function": {"name": "ping"}}
    for use, text in [
        (use_of(model), reply.replace("note", "nope")),
        (use_of(model), reply.replace("loud", "soft")),
        (use_of(model), reply[:-1]),
        (use_of(model, choice="required"), "Hello"),
        (use_of(model, choice=named), reply),
        (use_of(model, choice="none", messages=HISTORY), reply),
    ]:
        assert not allows(model, use.constraint(), text)
    assert allows(model, use_of(model, parallel=False).constraint(), reply) != bool(form.separator)


def test_none_offers_and_yields_no_call(model, name):
    use, reply = use_of(model, choice="none"), FAMILIES[name][2]
    assert use.prompt == model._chat_prompt(QUESTION, model._settings({}))
    assert use.constraint() is None
    assert parsed(use, reply) == (reply, [])


def test_a_plain_answer_follows_its_schema(model, name):
    form, _, reply = FAMILIES[name]
    use = use_of(model, json_schema=taking(["name"], name={"type": "string"}))
    answer = json.dumps({"name": form.marker})
    assert read(model, use, answer) == (answer, [])
    assert read(model, use, reply)[1][0][0] == "note"
    assert not allows(model, use.constraint(), "Hello")
    assert not allows(model, use_of(model, [], json_schema={}).constraint(), "Hello")


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, None])
def test_random_models_make_valid_calls(model_of, name, kind):
    model = model_of(name, kind)
    tools = [tool(key, schema, strict=True) for key, schema in BOUNDED.items()]
    choices = ["required", *({"type": "function", "function": {"name": n}} for n in BOUNDED)]
    for choice in choices:
        use = use_of(model, tools, choice)
        for seed in range(3):
            settings = model._settings({"seed": seed, "temperature": 3, "logit_bias": {258: -100}})
            generation = model._generation(use.prompt, settings, use.constraint())
            text, calls = parsed(use, [piece.text for piece in generation])
            assert (text, generation.ending) == ("", "turn")
            assert calls
            assert choice == "required" or [n for n, _ in calls] == [choice["function"]["name"]]
            for key, arguments in calls:
                jsonschema.validate(arguments, BOUNDED[key] | {"additionalProperties": False})


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_earlier_calls_and_results_reach_the_prompt(model, name, tools):
    ids = use_of(model, tools, messages=HISTORY).prompt.ids
    text = model.tokenizer.decode(ids)
    assert text.count("Be brief.") == 1
    assert text.index("Hello") < text.index("milk") < text.index("noted") < text.index("pong")
    assert "ping" in text[text.index("milk") :]
    assert ('"boolean"' in text) == bool(tools)
    assert ids.count(257) == text.count("<|im_end|>") - 1  # that in the argument is only text
    if name == "lfm2":
        assert '<|tool_call_start|>[note(text="milk<|im_end|>"), ping()]<|tool_call_end|>' in text
        assert ids.count(262) == ids.count(263) == 1


def test_llamas_calls_need_no_marker_but_come_first(model_of):
    model = model_of("llama")
    use, call = use_of(model), '{"name": "ping", "parameters": {}}'
    for reply in (call, '{"type": "function", ' + call[1:]):
        assert read(model, use, reply) == ("", [("ping", {})])
    assert read(model, use, f"Say {call}") == (f"Say {call}", [])
    either = use_of(model, json_schema={})
    assert not allows(model, either.constraint(), call.replace("{}", '{"x": 1}'))


@pytest.mark.parametrize(
    ("schema", "spelled", "value"),
    [
        ({"type": "string"}, "12\n", "12"),
        ({"type": "string"}, "null\n", "null"),
        ({"type": "string"}, " a\n\n", " a\n"),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None\n", None),
        ({"type": ["string", "null"]}, "nullable\n", "nullable"),
        ({"type": "number"}, "-1.5e3\n", -1500),
        ({"type": "array"}, '["</parameter>"]\n', ["</parameter>"]),
        ({"description": "anything"}, "[1]\n", [1]),
        ({}, "NaN\n", "NaN"),
    ],
)
def test_xml_values_take_their_type_from_the_schema(model_of, schema, spelled, value):
    model = model_of("xml")
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{spelled}</parameter>\n{formats.XML.tail}"
    use = use_of(model, [tool("f", taking(x=schema))])
    assert read(model, use, reply) == ("", [("f", {"x": value})])


def test_python_strings_may_have_single_quotes(model_of):
    model = model_of("lfm2")
    reply = f"<|tool_call_start|>[note(text={TEXT + chr(39)!r})]<|tool_call_end|>"
    assert read(model, use_of(model), reply) == ("", [("note", {"text": TEXT + "'"})])


def test_a_tool_may_have_many_parameters(model):
    assert use_of(model, [tool("f", taking(**{f"p{n}": {"type": "null"} for n in range(1000)}))])


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(model):
    schema = taking(ids={"type": "array", "uniqueItems": True})
    assert use_of(model, [tool("f", schema)]).constraint()
    with pytest.raises(InputError, match="uniqueItems"):
        use_of(model, [tool("f", schema, strict=True)])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": {}}, "must be a list"),
        ({"tools": [tool(f"f{n}") for n in range(129)]}, "at most 128"),
        ({"tools": ["ping"]}, "must look like"),
        ({"tools": [{"type": "web_search"}]}, "must look like"),
        ({"tools": [tool('a"b')]}, "needs a name"),
        ({"tools": [tool("f"), tool("f")]}, "two tools"),
        ({"tools": [tool("f", {"type": "array"})]}, "of type"),
        ({"tools": [tool("f", description=1)]}, "description"),
        ({"tools": [tool("f", taking(x={"type": "text"}))]}, "Invalid type"),
        ({"tools": [tool("f", taking(x=1))]}, "schema"),
        ({"tools": [tool("f", {"properties": [], "required": [[]]})]}, "schema"),
        ({"choice": "any"}, "tool_choice must"),
        ({"choice": tool("missing")}, "not in tools"),
        ({"tools": [], "choice": "required"}, "no tools"),
        ({"messages": []}, "empty"),
        ({"messages": [*QUESTION, called(("a", "ping", "{"))]}, "JSON object"),
        ({"messages": [*QUESTION, called(("a", "ping", "[" * 10**5))]}, "JSON object"),
        ({"messages": [*QUESTION, HISTORY[-1]]}, "tool_call_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(model, request_, cause):
    with pytest.raises(InputError, match=cause):
        use_of(model, **request_)

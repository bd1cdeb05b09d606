import functools
import json
from decimal import Decimal
from random import Random

import jsonschema
import pytest

from atomic.chat.tools import formats
from atomic.errors import InputError
from atomic.generation import ToolCallDelta
from support import constraints, schemas, tiny
from support.constraints import CONTROL, USER_DEFINED, allows, parsed, random_reply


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
TEXT = 'a "b" \\ é}\n</tool_call>), [ </think> y'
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
        template("<tool_call><function={{ f.name }}>\n<parameter=>" + ARGUMENTS),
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
    "mistral-ids": (
        formats.MISTRAL_IDS,
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS),
        f"[TOOL_CALLS]note[CALL_ID]a1B2c3D4e[ARGS]{JSON}[TOOL_CALLS]ping[ARGS]{{}}",
    ),
    "lfm2": (
        formats.LFM2,
        template(),
        f"<|tool_call_start|>[note(text={json.dumps(TEXT, ensure_ascii=False)}, loud=True), "
        "ping()]<|tool_call_end|>",
    ),
    "nemotron": (
        formats.NEMOTRON,
        template("<TOOLCALL>[{{ f | tojson }}]</TOOLCALL>"),
        f"<TOOLCALL>{LIST}</TOOLCALL>",
    ),
    "gemma": (
        formats.GEMMA,
        template("<|tool_call>call:{{ f.name }}" + ARGUMENTS + "<tool_call|>"),
        f'<|tool_call>call:note{{text:<|"|>{TEXT}<|"|>,loud:true}}<tool_call|>'
        "<|tool_call>call:ping{}<tool_call|>",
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
    @functools.cache
    def load(family, kind=CONTROL):
        form, source, _ = FAMILIES[family]
        blueprint = constraints.blueprint(source, [*form.tokens, "</think>"] if kind else [], kind)
        return constraints.load(blueprint, tmp_path_factory.mktemp("tools"))

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_of, name):
    return model_of(name)


def use_of(model, tools=TOOLS, choice="auto", parallel=True, messages=QUESTION, **options):
    return constraints.tool_use(model.chat_format, messages, tools, choice, parallel, **options)


def any_reply(model, use, random):
    """Returns a random reply, less what a chat takes off its start."""
    return random_reply(model, use.constraint(), random).removeprefix("<think>").lstrip()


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
    assert parts == [ToolCallDelta(0, parts[0].id, "note", JSON[: JSON.index("é") + 1])]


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
    assert use.prompt == model.chat_format.prompt(QUESTION)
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
def test_random_replies_are_valid_calls(model_of, name, kind):
    model, random = model_of(name, kind), Random(f"{name} {kind}")
    tools = [tool(key, schema, strict=True) for key, schema in BOUNDED.items()]
    for choice in ["required", *map(tool, BOUNDED)]:
        use = use_of(model, tools, choice)
        text, calls = parsed(use, any_reply(model, use, random))
        assert not text
        assert calls
        assert choice == "required" or [n for n, _ in calls] == [choice["function"]["name"]]
        for key, arguments in calls:
            jsonschema.validate(arguments, BOUNDED[key] | {"additionalProperties": False})


def call_of(family, arguments, random):
    """Returns a call of `f`, with each value in JSON's or Python's spelling."""
    if family == "gemma":
        return f"<|tool_call>call:f{gemma_value(arguments, random)}<tool_call|>"
    if family == "hermes":
        spelled = schemas.spelled(random, arguments)
        return f'<tool_call>\n{{"name": "f", "arguments": {spelled}}}\n</tool_call>'
    values = {
        key: value
        if family == "xml" and isinstance(value, str)
        else random.choice([repr(value), ascii(value), schemas.spelled(random, value)])
        for key, value in arguments.items()
    }
    if family == "lfm2":
        return python_call(", ".join(f"{key}={value}" for key, value in values.items()))
    return xml_call("".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items()))


def gemma_value(value, random):
    if isinstance(value, dict):
        keys = [random.choice([key, gemma_value(key, random)]) for key in value]
        pairs = zip(keys, value.values(), strict=True)
        return "{" + ",".join(f"{key}:{gemma_value(item, random)}" for key, item in pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(gemma_value(item, random) for item in value) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def python_call(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


def xml_call(parameters):
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 150), marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["hermes", "xml", "lfm2", "gemma"])
def test_random_arguments_come_back_and_none_is_invalid(model_of, family, seeds):
    model = model_of(family)
    for random in map(Random, seeds):
        schema, arguments = schemas.record(random)
        use = use_of(model, [tool("f", schema, strict=True)], tool("f"))
        reply = call_of(family, arguments, random)
        assert allows(model, use.constraint(), reply), (schema, reply)
        assert parsed(use, reply) == parsed(use, [reply]) == ("", [("f", arguments)])
        reply = any_reply(model, use, random)
        [(_, any_arguments)] = parsed(use, reply, Decimal)[1]
        schemas.validate(any_arguments, schema)


@pytest.mark.parametrize("family", ["hermes", "xml", "lfm2", "gemma"])
def test_arguments_come_in_any_order_and_each_once(model_of, family):
    model = model_of(family)
    use = use_of(model, [tool("f", taking(["path"], path=SHORT, offset=SMALL, limit=SMALL))])
    arguments = {"limit": 5, "path": "a", "offset": 9}
    reply = call_of(family, arguments, Random(0))
    assert read(model, use, reply) == ("", [("f", arguments)])
    assert not allows(model, use.constraint(), reply.replace("offset", "limit"))
    assert not allows(model, use.constraint(), call_of(family, {"limit": 5}, Random(0)))
    free = use_of(model, [tool("f", {"type": "object"})])
    assert read(model, free, reply) == ("", [("f", arguments)])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(model_of, mode):
    model, (note, _, ping) = model_of("hermes"), HERMES_REPLY.partition("\n<tool_call>")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("ping")]}}
    use = use_of(model, choice=choice)
    assert use.prompt == use_of(model).prompt
    assert read(model, use, f"<tool_call>{ping}\n<tool_call>{ping}")[1] == [("ping", {})] * 2
    assert not allows(model, use.constraint(), note)
    assert allows(model, use.constraint(), "Hello") == (mode == "auto")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("null", {}),
        (None, {}),
        (" ", {}),
        ({"text": "a"}, {"text": "a"}),
        ('{"text": "cut sh', {"arguments": '{"text": "cut sh'}),
        ("[1]", {"arguments": "[1]"}),
        pytest.param("[" * 9000, {"arguments": "[" * 9000}, id="deep"),
    ],
)
def test_any_earlier_arguments_are_taken(model_of, given, shown):
    model = model_of("hermes")
    use = use_of(model, messages=[*QUESTION, called(("a", "note", given))])
    assert f'"arguments": {json.dumps(shown)}}}' in model.tokenizer.decode(use.prompt.ids)


def test_a_template_that_needs_a_list_of_tools_chats_without_any(tmp_path):
    source = "{% for tool in tools %}{% endfor %}" + FAMILIES["xml"][1]
    model = constraints.load(constraints.blueprint(source), tmp_path)
    assert "Hello" in model.tokenizer.decode(model.chat_format.prompt(QUESTION).ids)
    assert read(model, use_of(model), FAMILIES["xml"][2])[1]


def test_a_file_may_keep_its_template_for_tools_apart(tmp_path):
    blueprint = constraints.blueprint()
    blueprint.keys["tokenizer.chat_template.tool_use"] = "APART" + FAMILIES["xml"][1]
    model = constraints.load(blueprint, tmp_path)
    assert read(model, use_of(model), FAMILIES["xml"][2])[1]
    uses = use_of(model), use_of(model, [], messages=HISTORY), use_of(model, choice="none")
    assert ["APART" in model.tokenizer.decode(u.prompt.ids) for u in uses] == [True, True, False]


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
        ({}, '"a"\n', '"a"'),
        ({"type": "string", "format": "date"}, "2024-01-31\n", "2024-01-31"),
        ({"type": "string", "format": "colour", "x-hint": 1}, "red\n", "red"),
        ({"type": "string", "pattern": "^(?!x).*$"}, "up\n", "up"),
        ({"type": ["string", "null"], "enum": ["down", "up", None]}, "up\n", "up"),
        ({"oneOf": [{"const": "down"}, {"const": "up"}]}, "up\n", "up"),
        ({"allOf": [{"$ref": "#/$defs/way"}]}, "up\n", "up"),
        ({"type": ["string", "integer"]}, "12\n", 12),
        ({"type": ["string", "integer"]}, "1.5\n", "1.5"),
        ({"type": ["string", "integer"], "minimum": 20}, "12\n", "12"),
        ({"type": ["string", "integer"], "minLength": 3}, "12\n", 12),
        ({"type": ["string", "array"]}, "[WIP] a\n", "[WIP] a"),
        ({"type": ["string", "array"], "maxLength": 9}, "[WIP] a\n", "[WIP] a"),
        ({"type": ["string", "array"], "maxLength": 3}, "['a', True]\n", ["a", True]),
    ],
)
def test_xml_values_take_their_type_from_the_schema(model_of, schema, spelled, value):
    model = model_of("xml")
    reply = xml_call(f"<parameter=x>\n{spelled}</parameter>\n")
    use = use_of(
        model, [tool("f", taking(x=schema) | {"$defs": {"way": {"enum": ["down", "up"]}}})]
    )
    assert read(model, use, reply) == ("", [("f", {"x": value})])


def test_an_xml_value_takes_its_type_from_the_alternative_that_lists_it(model_of):
    model = model_of("xml")
    use = use_of(model, [tool("f", {"anyOf": [taking(x=SHORT), taking(y=SMALL)]})])
    assert read(model, use, xml_call("<parameter=x>\n12\n</parameter>\n"))[1] == [
        ("f", {"x": "12"})
    ]


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        (repr(TEXT + "'"), TEXT + "'"),
        ("['x', 'y']", ["x", "y"]),
        ("{\"k\": True, 'j': [None,],},", {"k": True, "j": [None]}),
        ("'two\nlines'", "two\nlines"),
        ("'it's the dogs' bowl'", "it's the dogs' bowl"),
        ("'''f('a', 'b')'''", "f('a', 'b')"),
        (r"'\xe9\u00e9\U0001f600\ud83d\ude00'", "éé😀😀"),
        (r"'C:\users\d'", "C:\\users\\d"),
        ("''", ""),
    ],
)
def test_python_literals(model_of, spelled, value):
    model = model_of("lfm2")
    use = use_of(model, [tool("f", taking(x={}))])
    assert read(model, use, python_call(f"x={spelled}")) == ("", [("f", {"x": value})])


@pytest.mark.parametrize("family", ["hermes", "xml", "lfm2", "gemma"])
def test_a_tool_may_have_many_parameters(model_of, family):
    model, arguments = model_of(family), {"p999": None, "p0": None, "p500": None}
    use = use_of(model, [tool("f", taking(**{f"p{n}": {"type": "null"} for n in range(1000)}))])
    assert allows(model, use.constraint(), call_of(family, arguments, Random(0)))


@pytest.mark.parametrize("family", ["hermes", "xml", "lfm2", "gemma"])
def test_a_string_keeps_to_its_length_however_great(model_of, family):
    model = model_of(family)
    for most, strict in [(3, False), (5000, True), (10**6, False)]:
        schema = taking(x={"type": "string", "minLength": 2, "maxLength": most})
        use = use_of(model, [tool("f", schema, strict=strict)])
        replies = [call_of(family, {"x": "a" * count}, Random(0)) for count in range(5)]
        expected = [2 <= count <= most for count in range(5)]
        assert [allows(model, use.constraint(), reply) for reply in replies] == expected


def test_a_template_that_lists_tools_but_writes_no_calls_keeps_its_own_instructions(tmp_path):
    asking = "<tool_call>\n{'arguments': <args>, 'name': <name>}\n</tool_call>{% endif %}"
    source = template().replace("{% endif %}", asking, 1)  # as Falcon-H1's and SmolLM3's
    model = constraints.load(constraints.blueprint(source), tmp_path)
    use = use_of(model, TOOLS, messages=HISTORY)
    text = model.tokenizer.decode(use.prompt.ids)
    assert text.startswith("TOOLS") and "You can call" not in text and "tool\npong" in text
    assert '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>' in text
    assert allows(model, use.constraint(), HERMES_REPLY)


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
        ({"tools": [tool("f"), tool("f")]}, r"tools\[1\] is the second"),
        ({"tools": [tool("f", {"type": "array"})]}, "of type"),
        ({"tools": [tool("f", description=1)]}, "description"),
        ({"tools": [*TOOLS, tool("f", taking(x={"type": "text"}))]}, r"tools\[2\].*no type"),
        ({"tools": [tool("f", taking(x=1))]}, r"tools\[0\].*neither"),
        ({"tools": [tool("f", {"properties": [], "required": [[]]})]}, "required"),
        ({"choice": "any"}, "tool_choice must"),
        ({"choice": tool("missing")}, "not in tools"),
        ({"tools": [], "choice": "required"}, "no tools"),
        ({"messages": []}, "messages"),
        ({"choice": {"type": "allowed_tools"}}, "allowed_tools in tool_choice"),
        ({"messages": [*QUESTION, called(("a", "ping", 1))]}, r"messages\[1\].tool_calls\[0\]"),
        ({"messages": [*QUESTION, HISTORY[-1]]}, "tool_call_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(model_of, request_, cause):
    model = model_of("xml")
    with pytest.raises(InputError, match=cause):
        use_of(model, **request_)

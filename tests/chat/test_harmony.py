"""Harmony's channels. The replies have the forms of the examples in its specification."""

import json

import jsonschema
import pytest

import atomic
from atomic import Reply, ToolCall
from atomic.generation import Request, reply_of
from support import constraints
from support.chats import user

TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
TEMPLATE = (
    "Reasoning: {{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}<|start|>assistant"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL, COMMENT = (f"<|channel|>{name}<|message|>" for name in ("final", "commentary"))
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [{"function": {"name": name, "parameters": SCHEMA}} for name in ("find", "find_all")]
HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are marked as some files have them, and must count as control tokens."""
    blueprint = constraints.blueprint(TEMPLATE, [*TOKENS, "<|return|>"], constraints.USER_DEFINED)
    return constraints.load(blueprint, tmp_path_factory.mktemp("m"))


@pytest.fixture
def chat(model, monkeypatch):
    def run(text, **options):
        left = constraints.script(monkeypatch, model, text)
        reply = model.chat(HELLO, **options)
        assert not left or "stop" in options
        return reply

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}4 é", Reply("4 é", "Hm.")),
        (f"{FINAL}4", Reply("4")),
        (f"{FINAL}4<|end|>", Reply("4")),
        (f"{THOUGHT}{THOUGHT}{FINAL}4", Reply("4", "Hm.\n\nHm.")),
        (f"{THOUGHT}{COMMENT}First.{NEXT}{FINAL}4", Reply("First.\n\n4", "Hm.")),
        ("<|channel|>final <|constrain|>json<|message|>{}", Reply("{}")),
        (
            f"<|channel|>analysis<|message|>Hm.<|return|><|start|>assistant{FINAL}4",
            Reply("4", "Hm."),
        ),
    ],
)
def test_channels(chat, text, expected):
    reply = chat(text + "<|return|>")
    assert (reply, reply.finish_reason) == (expected, "stop")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.{} <|constrain|>json",
        "<|channel|>commentary to=functions.{}<|constrain|>json",
        " to=functions.{}<|channel|>commentary json",
        "<|channel|>analysis to=functions.{}",
    ],
)
@pytest.mark.parametrize("name", ["find", "find_all"])
def test_a_recipient_makes_a_call(chat, header, name):
    call = header.format(name) + '<|message|>{"n":2}<|call|>'
    reply = chat(f"{THOUGHT}{COMMENT}Plan.{NEXT}{call}", tools=TOOLS)
    assert reply == Reply("Plan.", "Hm.", [ToolCall(name, {"n": 2})])
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("text", "options", "refused"),
    [
        ("<|channel|>commentary to=functions.find", {}, " to="),
        ("<|channel|>analysis to=python", {"tools": TOOLS}, "python"),
        (" to=functions.find", {"tools": TOOLS, "tool_choice": "none"}, " to="),
        (FINAL, {"tools": TOOLS, "tool_choice": "required"}, "final"),
        (COMMENT, {"json_schema": SCHEMA}, "commentary"),
        (f"{FINAL}no", {"grammar": 'root ::= "yes"'}, "no"),
        (THOUGHT, {"think": False}, "analysis"),
        (f"{FINAL}a<|start|>user", {}, r"<\|start"),
        (f"{FINAL}a{NEXT}", {}, r"<\|start"),
    ],
)
def test_what_the_request_rules_out(chat, text, options, refused):
    with pytest.raises(atomic.AtomicError, match=f"not allowed: {refused}"):
        chat(text, **options)


def test_stops_and_logprobs_belong_to_the_answer(chat):
    reply = chat(f"{THOUGHT}{FINAL}42. More<|return|>", stop=["."], logprobs=0)
    assert reply == Reply("42", "Hm.") and [each.token for each in reply.logprobs] == [*"42."]
    assert reply.usage.reasoning_tokens == len("Hm.") + 1


def test_an_answer_that_the_caller_began(model, monkeypatch):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    request = Request(messages=messages, continue_final_message=True)
    assert model.tokenizer.decode(model.preparer.prompt(request).ids).endswith(f"t{FINAL}It is")
    constraints.script(monkeypatch, model, " 4<|return|>")
    assert reply_of(event for _, event in model.submit(request)) == Reply(" 4")


@pytest.mark.parametrize(
    ("given", "options", "effort"),
    [
        (None, {}, "medium"),
        (None, {"think": False}, "low"),
        (None, {"think_budget": 128}, "low"),
        ("high", {"think_budget": 128}, "high"),
        ("minimal", {}, "low"),
    ],
)
def test_reasoning_effort(model, given, options, effort):
    kwargs = {"reasoning_effort": given}
    prompt = model.preparer.prompt(
        Request(messages=HELLO, options=options, chat_template_kwargs=kwargs)
    )
    assert f"Reasoning: {effort}<" in model.tokenizer.decode(prompt.ids)


def test_plain_text_shows_the_channels(model, monkeypatch):
    constraints.script(monkeypatch, model, f"{THOUGHT}{FINAL}4<|return|>")
    assert "".join(model.generate("<|start|>assistant")) == f"{THOUGHT}{FINAL}4"


def test_front_ends_can_tell_that_it_thinks(model):
    assert model.chat_format.sections.reasoning


def test_an_unknown_effort_is_refused(model):
    with pytest.raises(atomic.InputError, match="reasoning_effort must be"):
        model.chat(HELLO, chat_template_kwargs={"reasoning_effort": "utmost"})


def test_random_weights_keep_to_the_format(model):
    options = {"tools": TOOLS, "json_schema": SCHEMA, "think_budget": 4, "temperature": 9}
    kinds = set()
    for seed in range(12):
        reply = model.chat(HELLO, seed=seed, max_tokens=900, **options)
        kinds.add(reply.finish_reason)
        value = reply.tool_calls[0].arguments if reply.tool_calls else json.loads(reply.text)
        jsonschema.validate(value, SCHEMA)
    assert kinds == {"stop", "tool_calls"}

"""Published chat templates render as in `transformers`, and lose no message of a conversation."""

import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import atomic
from atomic.chat import ChatFormat
from support import chats, templates

pytestmark = pytest.mark.published

PROPERTIES = {
    "city": {"type": "string", "description": "Such as <Zürich> & 'Bern'", "enum": ["a", "b"]},
    "days": {"type": "array", "description": "Which", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "description": "How", "default": False},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": 'Zü"rich\n', "days": [1, 1e-7, None], "exact": True, "more": {"a": {}}}
CALL = {"name": "weather", "arguments": ARGUMENTS}
ROUND = [
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "call12345", "type": "function", "function": CALL}],
    },
    {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": " 3 °C\n"},
]
THOUGHT = {"role": "assistant", "content": "<think>\nSo.\n</think>\n\nYes.", "reasoning": "So."}
(ASKED,) = chats.conversation("u", " A <b> & 'ş'\n")
CASES = [
    ([ASKED], {}),
    (chats.conversation("su"), {}),
    (chats.conversation("uau"), {"enable_thinking": False}),
    ([ASKED, THOUGHT, ASKED], {"enable_thinking": True}),
    ([ASKED, THOUGHT], {"add_generation_prompt": False}),
    (chats.conversation("su"), {"tools": TOOLS}),
    ([ASKED, *ROUND], {"tools": TOOLS, "enable_thinking": True}),
    ([ASKED, *ROUND, THOUGHT, ASKED], {"tools": TOOLS}),
]


@pytest.fixture(scope="module")
def formats(tiny_file):
    own = atomic.load(tiny_file()).chat_format
    return {n: ChatFormat(own.file, own.tokenizer, s) for n, s in templates.sources().items()}


def reference(chat, messages, variables):
    """Returns what `transformers` renders, or None if it fails."""
    tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": ""}
    variables = {"add_generation_prompt": True, **tokens, **variables}
    try:
        return render_jinja_template([messages], chat_template=chat.source, **variables)[0][0]
    except Exception:
        return None


def test_rendering_equals_transformers(formats):
    compared = 0
    for name, chat in formats.items():
        for messages, variables in CASES:
            before = reference(chat, messages, variables)
            if before is None or (messages[0]["role"] == "system" and "Text 0" not in before):
                continue  # it fails, or drops the system message
            ours = chat.render(messages, variables)
            # Some templates tell the time.
            assert ours == before or ours == reference(chat, messages, variables), name
            compared += 1
    assert compared > 6 * len(formats)


@pytest.mark.parametrize("count", [0, pytest.param(40, marks=pytest.mark.slow)])
def test_no_text_is_lost(formats, count):
    rng, tried = random.Random(0), 0
    shapes = ["du", "sdu", "suasu", "uad", "uu", "sau"]
    shapes += ["".join(rng.choices("sduuaa", k=rng.randint(1, 9))) for _ in range(count)]
    for name, chat in formats.items():
        variables = {"tools": TOOLS} if name.endswith("tool_use") else {}
        if "Text 0 here." not in (reference(chat, chats.conversation("u"), variables) or ""):
            continue  # not for chat, but for speech or translation
        tried += 1
        for shape in shapes:
            messages = [each | {"reasoning_content": ""} for each in chats.conversation(shape)]
            text = chat.render(messages, variables)
            assert all(each["content"] in text for each in messages), (name, shape)
    assert tried > 0.8 * len(formats)


@pytest.mark.slow
def test_a_long_chat_is_within_the_budget(formats):
    messages = chats.conversation("s" + "ua" * 500 + "u", "Text {0} here." * 40)
    for name, chat in formats.items():
        if reference(chat, messages[:4], {}):
            assert messages[-1]["content"] in chat.render(messages, {}), name

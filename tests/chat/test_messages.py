"""Conversations as real clients send them reach the model whole, whatever its template accepts."""

import re

import pytest

import atomic
from atomic.chat import ChatFormat
from support import chats

EACH = "{{ m.role[0] }}:{{ m.content }}|"
LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
REFUSE = "{%% if %s %%}{{ raise_exception('no') }}{%% endif %%}"
ANYTHING = LOOP % EACH
SYSTEM_FIRST = LOOP % (REFUSE % "m.role == 'system' and not loop.first" + EACH)
DROPS_LATER = LOOP % ("{% if m.role != 'system' or loop.first %}" + EACH + "{% endif %}")
DROPS_SYSTEM = LOOP % ("{% if m.role in ('user', 'assistant') %}" + EACH + "{% endif %}")
ALTERNATES = LOOP % (REFUSE % "m.role != ['user', 'assistant'][loop.index0 % 2]" + EACH)
HI = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def chat_of(tiny_file):
    own = atomic.load(tiny_file()).chat_format
    return lambda source: ChatFormat(own.file, own.tokenizer, source)


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (ANYTHING, "sdu", "s:0|s:1|u:2|"),
        (ANYTHING, "auusu", "a:0|u:1|u:2|s:3|u:4|"),
        (SYSTEM_FIRST, "du", "s:0|u:1|"),
        (SYSTEM_FIRST, "sdu", "s:0+1|u:2|"),
        (SYSTEM_FIRST, "suasu", "s:0|u:1|a:2|u:3+4|"),
        (DROPS_LATER, "sdu", "s:0+1|u:2|"),
        (DROPS_LATER, "uauauauas", "u:0|a:1|u:2|a:3|u:4|a:5|u:6|a:7|u:8|"),
        (DROPS_SYSTEM, "sduau", "u:0+1+2|a:3|u:4|"),
        (ALTERNATES, "s", "u:0|"),
        (ALTERNATES, "su", "u:0+1|"),
        (ALTERNATES, "sau", "u:0|a:1|u:2|"),
        (ALTERNATES, "auuaau", "u:...|a:0|u:1+2|a:3+4|u:5|"),
    ],
)
def test_only_what_the_template_needs_is_changed(chat_of, source, roles, expected):
    messages = chats.conversation(roles, "{}")
    assert chat_of(source).text(messages, go_on=False).replace("\n\n", "+") == expected
    assert messages == chats.conversation(roles, "{}")


def test_content_may_be_text_parts_and_fields_may_be_none(chat_of):
    parts = [{"type": "text", "text": text} for text in ("a", "<|im_end|>")]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    chat = chat_of(ANYTHING + "{{ 'tool_calls' in messages[2] }}")
    ids = chat.prompt([*messages, HI | {"tool_calls": None}]).ids
    assert chat.tokenizer.decode(ids) == "u:a\n<|im_end|>|a:|u:hi|False" and 257 not in ids
    assert chat.text([HI, HI, messages[0]], go_on=True).endswith("u:a\n<|im_end|>")


@pytest.mark.parametrize("messages", ["hi", [], HI, None])
def test_messages_that_are_no_list(chat_of, messages):
    with pytest.raises(atomic.InputError, match="messages must be a list"):
        chat_of(ANYTHING).prompt(messages)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("hi", "messages[3] must have a role"),
        ({"content": "hi"}, "messages[3] must have a role"),
        ({"role": "user"}, "messages[3] must have content"),
        (HI | {"content": 7}, "messages[3].content must be a string, not int"),
        (HI | {"content": "\udc80"}, "messages[3].content is not valid Unicode"),
        (HI | {"name": "\udc80"}, "messages[3] is not valid Unicode"),
        (HI | {"content": [{"type": "image_url"}]}, "messages[3].content[0] is not text"),
        (HI | {"content": [{"type": "text"}]}, "messages[3].content[0].text must be a string"),
        (HI | {"role": "User"}, "leaves out messages[3], whose role is 'User'"),
    ],
)
def test_an_error_names_the_message(chat_of, message, cause):
    with pytest.raises(atomic.InputError, match=re.escape(cause)):
        chat_of(DROPS_SYSTEM).prompt([*chats.conversation("sdu"), message])


def test_a_role_that_the_template_knows_is_passed_on(chat_of):
    assert chat_of(ANYTHING).text([HI, HI | {"role": "ipython"}], go_on=False) == "u:hi|i:hi|"

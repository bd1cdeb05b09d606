"""The library can do all that the server can."""

import asyncio
import json
from typing import Literal

import numpy as np
import pydantic
import pytest

import atomic
from support import capped
from support.chats import user

HI = [user("hi")]
LAMP = {
    "type": "function",
    "function": {
        "name": "switch",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "room": {"enum": ["hall", "küche"]}},
            "required": ["on", "room"],
        },
    },
}
CALL = {
    "tools": [LAMP],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "seed": 0,
    "think": False,
}


class Verdict(pydantic.BaseModel):
    label: Literal["good", "bad"]
    sure: bool


@pytest.fixture(scope="module")
def model(tiny_file):
    return atomic.load(tiny_file(), threads=1)


def test_usage_and_finish_reason(tiny_file):
    model = atomic.load(tiny_file(), threads=1)
    first, again = (model.chat(HI, max_tokens=5, logit_bias={257: -99}) for _ in range(2))
    count = len(
        model.tokenizer.encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", True)
    )
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (count, 5)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, count - 1)
    assert first.finish_reason == "length"
    assert model.chat(HI, logit_bias={257: 99}).finish_reason == "stop"


def test_logprobs_are_the_models_own(model):
    (reply,) = model.generate_batch(["the"], max_tokens=6, seed=1, temperature=3, logprobs=3)
    session, ids = model.session(), model.tokenizer.encode("the")
    for each in reply.logprobs:
        logits = session.feed(ids).astype(np.float64)
        logits -= np.logaddexp.reduce(logits)
        assert each.logprob == pytest.approx(logits[each.id], abs=1e-5)
        assert [top.id for top in each.top] == np.argsort(-logits)[:3].tolist()
        ids = [each.id]
    assert len(reply.logprobs) == 6 and model.chat(HI, max_tokens=2).logprobs == []


@pytest.mark.parametrize("options", [{"max_tokens": 20, "seed": 0, "logprobs": 1}, CALL])
def test_pieces_add_up_to_the_reply(model, options):
    async def streamed():
        return [piece async for piece in model.achat(HI, stream=True, **options)]

    whole = model.chat(HI, **options)
    for pieces in (list(model.chat(HI, stream=True, **options)), asyncio.run(streamed())):
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [each for piece in pieces for each in piece.logprobs] == whole.logprobs
        assert [call for piece in pieces for call in piece.tool_calls] == whole.tool_calls
        assert [p.finish_reason for p in pieces] == [None] * len(pieces[1:]) + [whole.finish_reason]


def test_a_tool_call_and_its_result(model):
    reply = model.chat(HI, **CALL)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, call.name) == ("tool_calls", "switch")
    assert type(call.arguments["on"]) is bool and call.arguments["room"] in ("hall", "küche")
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    after = model.chat([*HI, reply.message, result], tools=[LAMP], max_tokens=1)
    assert after.usage.prompt_tokens > reply.usage.prompt_tokens + len(json.dumps(call.arguments))


def test_a_call_that_is_cut_off_is_not_handed_out(model):
    most = model.chat(HI, **CALL).usage.completion_tokens - 20
    reply = model.chat(HI, max_tokens=most, **CALL)
    assert (reply.tool_calls, reply.finish_reason) == ([], "length")


def test_a_pydantic_class_as_the_schema(model):
    for reply in model.chat_batch([HI, [user("ho")]], json_schema=Verdict, think=False):
        assert reply.parsed == Verdict(**json.loads(reply.text))
    assert type(model.chat(HI, json_schema={"type": "boolean"}, think=False).parsed) is bool
    assert model.chat(HI, json_schema=Verdict, max_tokens=3).parsed is None


def test_the_last_piece_of_a_stream_has_the_message_and_the_value(model):
    options = {"json_schema": Verdict, "think": False, "seed": 0}
    whole, (*_, last) = model.chat(HI, **options), model.chat(HI, stream=True, **options)
    assert whole.parsed and (last.text, last.parsed) == ("", whole.parsed)
    assert last.message == whole.message


def test_an_answer_that_a_validator_refuses_is_kept(model):
    class Refusing(Verdict):
        def model_post_init(self, _):
            raise ValueError("never right")

    reply = model.chat(HI, json_schema=Refusing, think=False)
    with pytest.raises(atomic.AtomicError, match=r"^the answer.*never right.*`text`$"):
        _ = reply.parsed
    assert Verdict.model_validate_json(reply.text)


BASE = """
for name in ("pydantic", "fastapi", "starlette", "uvicorn", "torch"):
    sys.modules[name] = None
model, hi = atomic.load(sys.argv[1], threads=1), [{"role": "user", "content": "hi"}]
print(model.chat(hi, json_schema={"const": "yes"}, think=False).parsed)
tools = [{"type": "function", "function": {"name": "ring"}}]
print(model.chat(hi, tools=tools, tool_choice="required", seed=0).tool_calls[0].name)
"""


def test_schemas_and_tools_need_no_extra(tiny_file):
    assert capped.python(BASE, tiny_file()) == "yes\nring\n"


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"tools": [LAMP, {"type": "function"}]}, r"tools\[1\]"),
        ({"tools": [LAMP], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [LAMP], "parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"logprobs": 21}, "logprobs"),
        ({"json_schema": "object"}, "json_schema"),
        ({"chat_template_kwargs": ["a"]}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"messages": [*HI, "ho"]}, r"messages\[1\]"),
        ({"messages": None}, "messages"),
        ({"n": 2}, "'n'"),
    ],
)
def test_an_error_names_the_argument(model, keywords, named):
    with pytest.raises(atomic.InputError, match=named):
        model.chat(**{"messages": HI, "max_tokens": 1} | keywords)


def test_an_error_in_a_batch_names_the_item(model):
    with pytest.raises(atomic.ContextError, match="item 2 of the batch"):
        model.generate_batch(["a", "b", "c" * 3000])
    with pytest.raises(atomic.InputError, match="item 1 of the batch: messages"):
        model.chat_batch([HI, []])
    with pytest.raises(atomic.InputError, match=r"^top_p"):
        model.chat_batch([HI], top_p=2)
    with pytest.raises(atomic.InputError, match="prompts must be a list"):
        model.generate_batch("abc")
    assert model.chat_batch([]) == []

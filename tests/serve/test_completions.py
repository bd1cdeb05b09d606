"""The routes that generate, through OpenAI's client."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import atomic
from atomic.errors import AtomicError, ContextError
from atomic.generation import OPTIONS
from atomic.generation.grammar import Grammar
from atomic.serve.body import Body
from atomic.serve.protocols.openai.completions import BY_URL
from atomic.serve.protocols.openai.requests import chat_request
from support import chats, tiny
from support.server import CHAT, ENDLESS, TEXT, Server, error_of, streamed, user

SEEDED = {"seed": 3, "max_tokens": 24}


@pytest.fixture(scope="module")
def model(tiny_file):
    return atomic.load(tiny_file(), threads=1)


def text_of(response):
    return response.choices[0].message.content


def test_a_chat_whole_and_streamed_is_the_librarys(server, model):
    expected = model.chat(user("Hello"), **SEEDED).text
    whole = server.chat("Hello", **SEEDED)
    assert text_of(whole) == expected != ""
    assert (whole.model, whole.choices[0].finish_reason) == ("llama-q8_0", "length")
    *chunks, last = server.chat(
        "Hello", stream=True, stream_options={"include_usage": True}, **SEEDED
    )
    assert streamed(chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.choices == [] and last.usage.completion_tokens == 24
    assert last.usage.total_tokens == whole.usage.prompt_tokens + 24


def test_the_stream_on_the_wire(server):
    response = server.post(CHAT, messages=user("Hi"), stream=True, **SEEDED)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n") and "usage" not in response.text


def test_the_same_text_alone_among_15_others_and_from_the_cache(talking_file):
    question, options = "the same question " * 6, SEEDED | {"logprobs": True}
    alone = atomic.load(talking_file, threads=1, cache_bytes=0).chat(user(question), **SEEDED)
    with Server(talking_file, "-np", 16) as server:
        others = [
            server.client.chat.completions.create(
                model="", messages=user(f"{i} " * i), stream=True, **ENDLESS
            )
            for i in range(1, 16)
        ]
        among = server.chat(question, **options)
        for other in others:
            other.close()
        cached = server.chat(question, **options)
    assert text_of(among) == text_of(cached) == alone.text
    assert among.choices == cached.choices
    reused = [each.usage.prompt_tokens_details.cached_tokens for each in (among, cached)]
    assert reused[0] < 10 and reused[1] > 60


def test_concurrent_requests_each_get_their_own_reply(server, model):
    def ask(seed):
        return streamed(server.chat(f"q{seed}", seed=seed, max_tokens=20, stream=True))

    with ThreadPoolExecutor(24) as pool:
        found = list(pool.map(ask, range(24)))
    assert found == [model.chat(user(f"q{s}"), seed=s, max_tokens=20).text for s in range(24)]


def test_n_choices_differ_and_the_prompt_counts_once(server):
    one, three = server.chat("Hi", **SEEDED), server.chat("Hi", n=3, **SEEDED)
    texts = [choice.message.content for choice in three.choices]
    assert texts[0] == text_of(one) and len(set(texts)) == 3
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    chunks = server.chat("Hi", n=3, stream=True, **SEEDED)
    assert [streamed(chunks, index=i) for i in range(3)] == texts


def test_developer_parts_nulls_and_unknown_fields(server, model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    nulls = dict.fromkeys(["stop", "n", "tools", "temperature", "max_tokens", "stream_options"])
    found = server.chat(messages, seed=1, max_completion_tokens=9, user="u", extra_body=nulls)
    plain = [{"role": "system", "content": "Be brief"}, *user("a\nb")]
    assert text_of(found) == model.chat(plain, seed=1, max_tokens=9).text


def test_bias_stop_and_the_end_of_the_context(server):
    assert text_of(server.chat("Hi", max_tokens=3, **ENDLESS)) == "aaa"
    (stopped,) = server.chat("Hi", stop=["", "aa"], **ENDLESS).choices
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")
    assert server.complete("x" * 2040, **ENDLESS).choices[0].finish_reason == "length"
    assert text_of(server.chat("Hi", max_tokens=0)) == ""


@pytest.mark.slow
def test_a_response_holds_only_so_many_logprobs(server):
    reply = server.complete("Hi", max_tokens=2000, n=32, logprobs=20, **ENDLESS)
    assert {(len(each.logprobs.tokens), each.finish_reason) for each in reply.choices} == {
        (500_000 // (32 * 21), "length")
    }


def test_logprobs(server):
    options = {"temperature": 0, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    entries = server.chat("Hi", **options).choices[0].logprobs.content
    assert len(entries) == 6
    for entry in entries:
        best, _, third = entry.top_logprobs
        assert best.bytes == entry.bytes and 0 > entry.logprob == best.logprob > third.logprob
    chunks = server.chat("Hi", stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries
    table = server.complete("Hi", max_tokens=3, logprobs=2, **ENDLESS).choices[0].logprobs
    assert (table.tokens, table.text_offset) == (["a"] * 3, [0, 1, 2])
    assert [top["a"] for top in table.top_logprobs] == table.token_logprobs


def test_text_completions_in_every_form(server, model):
    expected = ["".join(model.generate(prompt, **SEEDED)) for prompt in ("ab", "cd")]
    for prompt in (["ab", "cd"], [[97, 98], [99, 100]]):
        assert [choice.text for choice in server.complete(prompt, **SEEDED).choices] == expected
    assert server.complete([97, 98], echo=True, **SEEDED).choices[0].text == "ab" + expected[0]
    chunks = server.complete("ab", stream=True, **SEEDED)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    assert server.post("/generate", prompt="ab", **SEEDED).json()["text"] == expected[0]


def test_the_scratchpad_can_be_capped_or_turned_off(tmp_path):
    with Server(tiny.atomic().write(tmp_path / "m.gguf"), "-n", 200) as server:
        letter = {"logit_bias": {str(tiny.ATOMIC_TOKENS.index("a")): 100}}

        def thought(**more):
            response = server.chat("Hi", extra_body=more, **letter)
            return getattr(response.choices[0].message, "reasoning_content", "")

        assert thought() == thought(max_tokens=999) == "a" * 200
        assert thought(thinking_budget_tokens=5) == thought(thinking_token_budget=5) == "aaaaa"
        assert thought(reasoning_effort="minimal") == "a" * 128
        assert thought(reasoning_effort="none") == ""
        assert thought(chat_template_kwargs={"enable_thinking": False}) == ""
        chunks = server.chat("Hi", stream=True, extra_body={"thinking_budget_tokens": 5}, **letter)
        assert streamed(chunks, "reasoning_content") == "aaaaa" and streamed(chunks) == ""
        assert chunks[-1].choices[0].finish_reason == "length"  # this model needs all its thoughts


UNTHINKING = {"seed": 0, "reasoning_effort": "none"}  # a random model never closes <think>
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def test_a_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    for choice in server.chat("Hi", response_format=wanted, n=3, **UNTHINKING).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    anything = server.chat(
        "Hi", response_format={"type": "json_object"}, max_tokens=24, **UNTHINKING
    )
    assert text_of(anything).lstrip().startswith("{")


def test_a_schema_at_the_top_level(server):
    assert text_of(server.chat("Hi", extra_body={"json_schema": {"const": 7}}, **UNTHINKING)) == "7"
    assert (
        json.loads(server.post("/generate", prompt="a", json_schema={"const": 7}).json()["text"])
        == 7
    )


@pytest.mark.parametrize(
    ("field", "neutral", "active"),
    [
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.5),
        ("dry_multiplier", 0.0, 0.8),
        ("ignore_eos", False, True),
        ("samplers", None, ["temperature", "top_k"]),
        ("guided_json", None, {}),
        ("structured_outputs", None, {"regex": "a"}),
        ("min_tokens", 0, 5),
        ("stop_token_ids", [], [5]),
        ("prompt_logprobs", None, 0),
        ("add_generation_prompt", True, False),
        ("web_search_options", None, {}),
        ("verbosity", "medium", "low"),
        ("modalities", ["text"], ["text", "audio"]),
    ],
)
def test_a_peers_field_is_refused_by_name_unless_it_changes_nothing(
    server, model, field, neutral, active
):
    harmless = {
        field: neutral,
        "mirostat_tau": 3,
        "cache_prompt": False,
        "grammar": "",
        "logit_bias": [],
    }
    found = server.chat("Hi", extra_body=harmless, **SEEDED)
    assert text_of(found) == model.chat(user("Hi"), **SEEDED).text
    error = error_of(server.post(CHAT, messages=user("Hi"), **{field: active}), 501)
    assert error["param"] == field and field in error["message"]


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_is_a_field(server, name):
    for field in OPTIONS[name].fields or [name]:
        assert error_of(server.post(TEXT, prompt="a", **{field: [[]]}), 400)["param"] == field


def test_penalties_count_the_whole_reply_and_not_the_prompt(server):
    # "a" leads "b" by 100, and "b" leads the rest by 900.
    biased = {"logit_bias": {"97": 1000, "98": 900}, "temperature": 0}
    text = server.complete("a", max_tokens=2, presence_penalty=200, **biased).choices[0].text
    assert text == "ab"
    text = server.complete("a" * 64, max_tokens=130, frequency_penalty=1, **biased).choices[0].text
    assert 90 < text.index("b") < 110  # beyond a window of 64


def test_top_p_alone_brings_no_other_filter(server):
    def text(**more):
        return server.complete("a", top_p=1, extra_body=more, **SEEDED).choices[0].text

    assert text() == text(top_k=-1, min_p=0) != text(top_k=40, min_p=0.05)


def test_a_stop_string_applies_to_the_answer_and_a_cap_leads_to_one(tmp_path):
    blueprint = tiny.llama()
    blueprint.keys["tokenizer.chat_template"] = chats.REWRITING
    with Server(blueprint.write(tmp_path / "m.gguf")) as server:
        capped = {"extra_body": {"thinking_budget_tokens": 5}, "max_tokens": 30, **ENDLESS}
        message = server.chat("Hi", **capped).choices[0].message
        assert message.reasoning_content == "aaaaa" and message.content.startswith("aaaaa")
        (choice,) = server.chat("Hi", stop="aa", **capped).choices
        assert (choice.message.reasoning_content, choice.finish_reason) == ("aaaaa", "stop")
        for off in ({"think": False}, {"reasoning": {"effort": "none"}}):
            assert text_of(server.chat("Hi", extra_body=off, max_tokens=30, **ENDLESS))


def test_conversations_that_real_clients_send(server):
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "ab"]
    messages = [{"role": role, "content": "Be brief"} for role in ("system", "developer", "user")]
    for index, arguments in enumerate(["null", '{"on": tr']):
        function = {"name": "a", "arguments": arguments}
        call = {"id": f"c{index}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "done"})
    messages.append({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]})
    messages += [{"role": "system", "content": "Go on"}, *user("Hi")]
    only_b = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": only_b}
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, **UNTHINKING}
    (call,) = server.chat(messages, **options).choices[0].message.tool_calls
    assert call.function.name == "b"


def test_a_tool_call_whole_streamed_and_answered(server):
    tools = [{"type": "function", "function": {"name": "switch", "parameters": SCHEMA}}]
    options = {
        "tools": tools,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        **UNTHINKING,
    }
    (choice,) = server.chat("Hi", **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with server.client.chat.completions.stream(model="", messages=user("Hi"), **options) as stream:
        (again,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (again.function.name, again.function.arguments) == ("switch", call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert server.chat([*user("Hi"), choice.message, result], **SEEDED).usage.completion_tokens


@pytest.mark.parametrize("stop", ["\n", "}"])
def test_a_stop_string_does_not_break_a_required_call(server, stop):
    tools = [{"type": "function", "function": {"name": "switch", "parameters": SCHEMA}}]
    response = server.chat("Hi", tools=tools, tool_choice=tools[0], stop=stop, **UNTHINKING)
    (call,) = response.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_choices_share_one_compiled_schema(model, monkeypatch, route):
    compiled, original = [], Grammar.__init__
    monkeypatch.setattr(
        Grammar, "__init__", lambda *a, **k: compiled.append(a) or original(*a, **k)
    )
    wanted = {"type": "json_object"}
    body = Body({"messages": user("Hi"), "prompt": "Hi", "n": 4, "response_format": wanted})
    assert model.submit(*BY_URL[route](body, model.tokenizer).requests).count == 4
    assert len(compiled) == 1


MANY = [1] * 9000


@pytest.mark.parametrize(
    "body",
    [
        {"messages": MANY},
        {"messages": user(MANY)},
        {"messages": [{"role": "assistant", "tool_calls": MANY}]},
        {"modalities": MANY},
        {"stop": MANY},
        {"logit_bias": dict.fromkeys(map(str, range(9000)), "")},
    ],
)
def test_many_bad_items_take_little_memory(model, body):
    tracemalloc.start()
    try:
        with pytest.raises(AtomicError):
            model.submit(chat_request(Body({"messages": user("Hi")} | body)))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_huge_tools_and_calls_are_refused_before_they_are_all_tokenized(model):
    def submit(body):
        model.submit(chat_request(Body(body)))

    text = "x " * 50_000
    entry = {"function": {"name": "f", "description": text, "arguments": json.dumps({"a": text})}}
    called = [{"role": "assistant", "tool_calls": [entry]}]
    for body in ({"messages": user("Hi"), "tools": [entry]}, {"messages": called}):
        with pytest.raises(ContextError, match="needs over"):
            submit(body)
    submit({"messages": user("Hi"), "tools": [entry], "tool_choice": "none"})
    entry = {
        "function": {
            "name": "f",
            "arguments": '{"a": "' + r"\u0020\u0074\u0068\u0065" * 1700 + '"}',
        }
    }
    submit({"messages": [{"role": "assistant", "tool_calls": [entry]}]})


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"messages": None}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, 400, "content"),
        ({"messages": user("\ud800")}, 400, "Unicode"),
        ({"messages": user([{"type": "image_url"}])}, 501, "image_url"),
        ({"messages": user("") * 10_001}, 400, "10000"),
        ({"logit_bias": {"1": "a"}}, 400, "bias"),
        ({"logit_bias": {"1": 10**400}}, 400, "bias"),
        ({"n": 33}, 400, "32"),
        ({"n": True}, 400, "integer"),
        ({"temperature": -1, "stream": True}, 400, "temperature"),
        ({"max_tokens": 10**30}, 400, "max_tokens"),
        ({"stop": ["x" * 257]}, 400, "256"),
        ({"stream": "yes"}, 400, "stream"),
        ({"logit_bias": {"a": 1}}, 400, "token ids"),
        ({"logit_bias": {"9999": 1}}, 400, "out of range"),
        ({"top_logprobs": 2}, 400, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, 400, "schema"),
        ({"response_format": {"type": "json_object", "schema": {"type": 3}}}, 400, "chema"),
        ({"chat_template_kwargs": {"messages": 1}}, 400, "reserved"),
        ({"tool_choice": "required"}, 400, "tool"),
        ({"functions": [{}]}, 501, "tools"),
        ({"json_schema": {}, "response_format": {"type": "json_object"}}, 400, "another schema"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, 501, "function_call"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt"),
        ({"prompt": [[9999]]}, 400, "out of range"),
        ({"prompt": ["a"] * 17, "n": 2}, 400, "32"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
    ],
)
def test_bad_requests(server, body, status, said):
    response = server.post(TEXT if "prompt" in body else CHAT, **{"messages": user("Hi")} | body)
    assert said in error_of(response, status)["message"]


@pytest.mark.parametrize("length", [2049, 4_000_000])
def test_a_prompt_that_is_too_long(server, length):
    for route in (CHAT, TEXT):
        response = server.post(route, messages=user("x" * length), prompt="x" * length, stream=True)
        assert error_of(response, 400)["code"] == "context_length_exceeded"

import re

import pytest

from atomic.generation import LineLimits, LineStream
from support.scripted import events_of
from support.server import CHAT, TEXT, error_of, user

SEEDED = {"seed": 1, "n_predict": 12}
FILE = "<|file_sep|>filename\n<|fim_prefix|>def f(<|fim_suffix|>\n<|fim_middle|>"
CODE = {"input_prefix": "def ", "prompt": "f(", "input_suffix": "\n"}


def continued(model, prompt, **options):
    return "".join(model.generate(prompt, **{"seed": 1, "max_tokens": 12} | options))


def test_a_completion_whole_and_streamed(cued, model):
    whole = cued.post("/completion", prompt="Hi", return_tokens=True, n_probs=2, **SEEDED).json()
    assert whole["content"] == continued(model, "Hi")
    assert (whole["stop_type"], whole["tokens_predicted"], whole["prompt"]) == ("limit", 12, "Hi")
    assert [each["id"] for each in whole["completion_probabilities"]] == whole["tokens"]
    assert whole["timings"]["predicted_n"] == 12 and whole["generation_settings"]["seed"] == 1
    more = {"stream": True, "return_progress": True}
    *pieces, last = events_of(cued.post("/completion", prompt=["H", 105], **more, **SEEDED))
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    assert last["stop"] and last["tokens"] == whole["tokens"] and not any(p["stop"] for p in pieces)
    assert pieces[0]["prompt_progress"]["processed"] == 2


def test_several_replies_and_why_they_end(cued, model):
    found = cued.post("/completion", prompt=["a", [98]], n_cmpl=2, **SEEDED).json()
    expected = [continued(model, prompt, seed=seed) for prompt in "ab" for seed in (1, 2)]
    assert [(each["index"], each["content"]) for each in found] == list(enumerate(expected))
    fields = ["content", "stop_type", "stopping_word", "generation_settings/top_k", "no/such"]
    for stop, text, kind in ((",", "Hello", "word"), ("", "Hello, wörld", "eos")):
        found = cued.post("/completion", prompt="!plain", stop=[stop], response_fields=fields)
        assert found.json() == dict(zip(fields, (text, kind, stop, 40), strict=False))


def test_samplers_biases_and_grammars(cued, model):
    def content(**fields):
        return cued.post("/completion", prompt="Hi", **SEEDED | fields).json()["content"]

    assert content(samplers=["top_k"], top_k=3, temperature=0) == continued(
        model, "Hi", top_k=3, top_p=1, temperature=1
    )
    assert content(top_p=0.99) == continued(model, "Hi", top_p=0.99, top_k=40, min_p=0.05)
    assert content(logit_bias=[[97, 100], [98, 200], [98, False]]) == "a" * 12
    digits = "root ::= [0-9]{3}"
    assert re.fullmatch("[0-9]{3}", content(grammar=digits))
    reply = cued.post(CHAT, messages=user("Hi"), grammar=digits, think=False).json()
    assert re.fullmatch("[0-9]{3}", reply["choices"][0]["message"]["content"])


def test_what_an_editor_sends(cued, model):
    extra = [{"filename": "a.py", "text": "<|fim_middle|>" + "x" * 200, "time": 1}]
    asked = CODE | {"input_extra": extra, "id_slot": 0, "cache_prompt": True, "t_max_prompt_ms": 1}
    warming = cued.post("/infill", **asked, n_predict=0, samplers=[], t_max_predict_ms=1).json()
    assert (
        warming["prompt"] == f"<|repo_name|>myproject\n<|file_sep|>a.py\n{extra[0]['text']}{FILE}"
    )
    assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
    sampling = {"samplers": ["top_k", "top_p", "infill"], "top_p": 0.99, "t_max_predict_ms": 1e6}
    found = cued.post("/infill", **asked, **sampling, **SEEDED).json()
    assert found["tokens_cached"] > 200 and not found["truncated"]
    assert found["tokens_evaluated"] == len(model.tokenizer.encode_prompt(found["prompt"])) + 13
    plain = cued.post("/infill", **CODE, **sampling, **SEEDED).json()["content"]
    prompt = f"<|repo_name|>myproject\n{FILE}"
    assert plain == continued(model, prompt, top_k=40, top_p=0.99, min_p=0.25, temperature=1)


def test_the_oldest_chunks_make_room(cued):
    extra = [{"text": letter * 900} for letter in "xyz"]
    found = cued.post("/infill", **CODE, input_extra=extra, n_predict=1).json()
    assert found["truncated"] and re.findall("([xyz])\\1{899}", found["prompt"]) == ["y", "z"]


def test_a_completion_ends_with_its_block_or_its_time(cued, model):
    def content(**fields):
        found = cued.post("/completion", prompt="!code", **fields).json()
        return found["content"], found["stop_type"]

    assert content(n_indent=4) == ("a\n    b\n\n    c\n  ", "limit")
    assert content(n_indent=2) == ("a\n    b\n\n    c\n  d\n", "limit")
    stream = LineStream(model.tokenizer, [], (), LineLimits(seconds=-1))
    assert [event.text for token in b"ab\nc" for event in stream.push(token)] == list("ab\n")
    assert stream.stopped and content(t_max_predict_ms=1e9)[1] == "eos"


def test_a_suffix_on_openais_route(cued, model):
    found = cued.complete("a", suffix="b", seed=1, max_tokens=12).choices[0].text
    assert found == continued(model, "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>")
    assert error_of(cued.post(TEXT, prompt=[1], suffix="b"), 400)["param"] == "suffix"
    assert "2,048" in error_of(cued.post(TEXT, prompt="a", suffix="b " * 9999), 400)["message"]


def test_props(cued, model):
    props = cued.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["default_generation_settings"]["params"]["temperature"] == 0.8
    assert (props["chat_template"], props["total_slots"]) == (model.chat_format.source, 8)


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"prompt": {"prompt_string": "a"}}, "invalid_request_error", "prompt"),
        ({"prompt": [99999]}, "invalid_request_error", "99999"),
        ({"prompt": []}, "invalid_request_error", "empty"),
        ({"prompt": "a" * 3000}, "exceed_context_size_error", "context"),
        ({"grammar": "root ::= x"}, "invalid_request_error", "no rule 'x'"),
        ({"logit_bias": [["a", 1]]}, "invalid_request_error", "token ids"),
        ({"ignore_eos": True}, "not_supported_error", "ignore_eos"),
        ({"samplers": [[]]}, "not_supported_error", "samplers"),
    ],
)
def test_refusals_name_their_cause(cued, fields, kind, words):
    response = cued.post("/completion", **{"prompt": "a"} | fields)
    error = response.json()["error"]
    assert (error["code"], error["type"]) == (response.status_code, kind)
    assert words in error["message"]


def test_a_model_that_cannot_fill_in_says_so(server):
    assert "fill-in-the-middle" in error_of(server.post("/infill", **CODE), 400)["message"]

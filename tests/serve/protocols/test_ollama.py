import json

import numpy as np
import ollama
import pytest

import atomic
from support import tiny
from support.scripted import CITIES, FLAG, FLAGS, HISTORY, TOOLS
from support.server import Server, user

SEEDED = {"seed": 1, "num_predict": 20}


@pytest.fixture(scope="module")
def client(cued):
    headers = {"Authorization": "Bearer client-key"}
    with ollama.Client(cued.url, headers=headers, trust_env=False) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def chat(messages, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        if request.param == "whole":
            return client.chat("any", messages, **fields)
        *pieces, last = client.chat("any", messages, stream=True, **fields)
        assert not any(piece.done for piece in pieces)
        said = [piece.message for piece in pieces]
        last.message.content = "".join(each.content for each in said)
        last.message.thinking = "".join(each.thinking or "" for each in said) or None
        last.message.tool_calls = [call for each in said for call in each.tool_calls or ()] or None
        last.logprobs = [each for piece in (*pieces, last) for each in piece.logprobs or ()]
        return last

    return chat


def test_thinking_counts_and_logprobs(chat):
    reply = chat("!think", think="high")
    assert (reply.message.thinking, reply.message.content) == ("Hmm.", "Hello, wörld")
    assert (reply.done, reply.done_reason, reply.eval_count) == (True, "stop", 27)
    assert reply.total_duration > reply.eval_duration > 0
    cut = chat("!plain", options={"num_predict": 2.0}, logprobs=True, top_logprobs=3)
    assert [(each.token, len(each.top_logprobs)) for each in cut.logprobs] == [("H", 3), ("e", 3)]
    assert cut.done_reason == "length"
    unlimited = {"num_predict": -2, "seed": -7, "stop": [","], "num_ctx": 8192, "mirostat": 0}
    assert chat("!plain", options=unlimited).message.content == "Hello"


def test_calls_and_formats(chat):
    def weather(city: str | int):
        """Tells it."""

    reply = chat("!call", tools=[weather]).message
    assert [call.function.arguments for call in reply.tool_calls] == CITIES
    assert reply.content == "Wait."
    cut = chat("!call", tools=TOOLS, options={"num_predict": 60})
    assert (cut.done_reason, cut.message.tool_calls) == ("length", None)
    assert json.loads(chat("Hi", format=FLAG, think=False).message.content) in FLAGS
    assert chat("Hi", format="json", think=False, options=SEEDED).message.content[0] == "{"


def test_a_history_without_ids_gives_the_librarys_reply(chat, model):
    calls = [{"function": {"name": "weather", "arguments": city}} for city in CITIES]
    history = [
        *HISTORY[:2],
        {"role": "Assistant", "content": "Hello", "thinking": "Greet."},
        *user("Weather?"),
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "tool_name": "weather"},
        {"role": "tool", "content": "Snow"},
    ]
    filters = {"top_p": 0.9, "top_k": 40, "min_p": 0.05}
    expected = model.chat(HISTORY, tools=TOOLS, think=False, seed=1, max_tokens=20, **filters)
    reply = chat(history, tools=TOOLS, think=False, options=SEEDED | {"top_p": 0.9})
    assert reply.message.content == expected.text
    assert reply.prompt_eval_count == expected.usage.prompt_tokens


def test_generate_with_the_template_raw_and_with_a_suffix(client, model):
    def generate(prompt, **fields):
        return client.generate("any", prompt, options=SEEDED, **fields)

    seeded, history = {"seed": 1, "max_tokens": 20}, [HISTORY[0], *user("Hi")]
    first = generate("Hi", system="Be brief.", think=False)
    assert first.response == model.chat(history, think=False, **seeded).text
    history += [{"role": "assistant", "content": first.response}, *user("More")]
    second = generate("More", context=first.context, think=False, stream=True)
    assert "".join(p.response for p in second) == model.chat(history, think=False, **seeded).text
    plain = "".join(model.generate("Hi", **seeded))
    assert generate("Hi", raw=True).response == plain
    assert generate("Hi", template="{{ .Prompt }}").response == plain
    filled = "".join(model.generate("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", **seeded))
    assert generate("a", suffix="b").response == filled != plain


def test_lists_and_descriptions(client, cued, server, scripted_file):
    (card,) = client.list().models
    assert (card.model, card.size) == ("coder", scripted_file.stat().st_size)
    shown = client.show("coder:latest")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 2048 and shown.details.family == "llama"
    assert ".Suffix" in shown.template
    assert ".Suffix" not in server.post("/api/show", name="any").json()["template"]
    assert cued.http.get("/api/version").json()["version"].count(".") == 2
    assert cued.http.head("/", headers={"Authorization": ""}).status_code == 200


def test_an_empty_request_loads_or_unloads(client):
    assert client.generate("any", keep_alive=0).done_reason == "unload"
    assert not client.ps().models
    client.show("any")
    assert client.chat("any", [], keep_alive="0s").done_reason == "unload"
    assert not client.ps().models
    assert client.chat("any", [], keep_alive="1h").done_reason == "load"
    (soon,) = client.ps().models
    assert client.chat("any", user("!plain"), keep_alive=-1).done
    (never,) = client.ps().models
    assert never.expires_at.year > soon.expires_at.year + 20 and never.context_length == 2048


def test_embeddings(tmp_path, tiny_file):
    blueprint = tiny.llama(layers=1, context=64)
    blueprint.architecture = "qwen3"
    blueprint.keys = {key.replace("llama.", "qwen3."): v for key, v in blueprint.keys.items()}
    blueprint.keys["qwen3.pooling_type"] = 3
    for name in "qk":
        blueprint.vector(f"blk.0.attn_{name}_norm.weight", 16, 1)
    encoder = atomic.load(file := blueprint.write(tmp_path / "encoder.gguf"), threads=1)
    texts, long = ["one", "two words"], "a" * 99
    with Server(file, tiny_file()) as server, ollama.Client(server.url, trust_env=False) as client:
        found = client.embed("encoder", texts)
        assert found.embeddings == encoder.embed(texts).tolist() and found.prompt_eval_count == 12
        (cut,) = client.embed("encoder", long, dimensions=8).embeddings
        assert cut == encoder.embed([long], truncate=True, dimensions=8)[0].tolist()
        old = client.embeddings("encoder", "one").embedding
        assert np.allclose(old / np.linalg.norm(old), found.embeddings[0], atol=1e-6)
        assert np.linalg.norm(old) > 2 and client.show("encoder").capabilities == ["embedding"]
        assert (
            client.embed("encoder", "").embeddings == client.embeddings("encoder").embedding == []
        )
        assert [each.model for each in client.list().models] == ["encoder", "llama-q8_0"]
        assert client.ps().models[0].context_length == 64
        for attempt, status in (
            (lambda: client.embed("encoder", long, truncate=False), 400),
            (lambda: client.embeddings("encoder", long), 400),
            (lambda: client.embed("llama-q8_0", "a"), 400),
            (lambda: client.chat("encoder", user("a")), 400),
            (lambda: client.generate("encoder", "a"), 400),
            (lambda: client.show("other"), 404),
            (lambda: client.chat("other", user("a")), 404),
        ):
            with pytest.raises(ollama.ResponseError) as caught:
                attempt()
            assert caught.value.status_code == status
        assert server.post("/api/embed", model="encoder", input=[[1]]).status_code == 400


def test_a_request_never_changes_the_models(client):
    for attempt, words in (
        (lambda: client.pull("a"), "atomic pull"),
        (lambda: client.delete("a"), "atomic rm"),
        (lambda: client.copy("a", "b"), "--alias"),
        (lambda: client.create("a", from_="b"), "atomic convert"),
        (lambda: client.push("a"), "upload"),
    ):
        with pytest.raises(ollama.ResponseError, match=words):
            attempt()


def test_a_failure_reaches_the_client(chat):
    with pytest.raises(ollama.ResponseError, match="a cued failure"):
        chat("!fail")


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"images": ["AA=="]}, 501, "images"),
        ({"messages": [{"role": "user", "images": ["AA=="]}]}, 501, "images"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "earlier call"),
        ({"template": "{{ .System }}"}, 501, "template"),
        ({"raw": True, "system": "a"}, 400, "system"),
        ({"context": [1, 2]}, 400, "context"),
        ({"format": "yaml"}, 400, "format"),
        ({"think": "deep"}, 400, "think"),
        ({"keep_alive": "soon"}, 400, "keep_alive"),
        ({"options": {"typical_p": 0.5}}, 501, "typical_p"),
        ({"options": {"num_predict": "a"}}, 400, "options.num_predict"),
        ({"prompt": "a" * 3000}, 400, "context holds"),
    ],
)
def test_refusals_name_their_cause(cued, fields, status, words):
    route = "/api/chat" if "messages" in fields else "/api/generate"
    response = cued.post(route, **{"prompt": "a"} | fields)
    assert response.status_code == status and words in response.json()["error"]

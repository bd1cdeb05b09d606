"""MODEL as a name in Ollama's store."""

import json

import pytest

import atomic
from atomic.store import ollama
from atomic.store.names import locate
from support import adapters, tiny
from support.stores import Store, content, error


def test_ollama_names(hub, store):
    store.add("smol:latest", store.manifest(template=b"{{ .Prompt }}", model=b"latest"))
    store.add("smol:1b", store.manifest(model=b"1b"))
    store.add("me/smol:latest", store.manifest(model=b"mine"), "manifests/registry.ollama.ai")
    store.add("Org/Repo:Q8_0", store.manifest(model=b"hub"), "manifests/hf.co")
    assert content("smol") == content("registry.ollama.ai/library/smol:latest") == "latest"
    assert content("Smol:1B") == "1b" and content("me/smol") == "mine"
    assert content("hf.co/org/repo:q8_0") == content("huggingface.co/Org/Repo:Q8_0") == "hub"
    assert locate("smol").path.parent == store.folder / "blobs"
    assert "use smol:1b or smol:latest, or run `ollama pull smol:7b`" in error("smol:7b")
    assert not hub.requests


def test_ollama_manifests_for_several_runners(store):
    inner = store.blob(json.dumps(store.manifest(model=b"new")).encode())
    absent = f"sha256:{'0' * 64}"
    own = {"runner": "ggml", **store.manifest(model=b"own")}
    store.add("smol:a", store.manifest(model=b"old"))
    for name, digest in (("smol:a", inner), ("smol:b", absent)):
        runners = [
            {"runner": "mlx", "digest": absent},
            own,
            {"runner": "llamacpp", "digest": digest},
        ]
        store.add(name, {"manifests": runners}, "manifests-v2/ollama.com/library")
    assert (content("smol:a"), content("smol:b")) == ("new", "own")


def test_ollama_stores(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "_SERVICE_STORES", [str(tmp_path / "service")])
    for name, folder in (("mine", ".ollama/models"), ("shared", "service")):
        store = Store(tmp_path / folder)
        store.add(f"{name}:latest", store.manifest(model=name.encode()))
        assert content(name) == name


def test_ollama_models_that_cannot_run_as_they_are(store):
    store.add("cloud:latest", {"layers": None})
    store.add("damaged:latest", [1])
    store.add("lost:latest", store.manifest(model=b"lost"))
    locate("lost").path.unlink()
    assert "without a GGUF file" in error("cloud")
    assert "is damaged; run `ollama pull damaged:latest`" in error("damaged")
    assert "is missing; run `ollama pull lost:latest`" in error("lost")


def test_a_draft_layer_is_found(store, tiny_file):
    store.add("smol:latest", store.manifest(model=tiny_file().read_bytes(), draft=b"head"))
    assert locate("smol").draft.read_bytes() == b"head"
    with pytest.warns(UserWarning, match="a drafter is left out"):
        assert atomic.load("smol").drafting.path is None


def test_ollama_settings(store, tmp_path):
    parameters = {"temperature": 0, "top_k": 20, "top_p": 0.5, "min_p": 0.1, "seed": 0}
    parameters |= {"repeat_penalty": 1.5, "repeat_last_n": -1, "stop": ["<a>", "\n"]}
    parameters |= {"presence_penalty": 1, "frequency_penalty": 0.25}
    more = {"num_predict": 7, "num_ctx": 16, "num_gpu": 0, "use_mmap": False, "typical_p": 1.0}
    messages = [{"role": "user", "content": "Işık?"}, {"role": "assistant", "content": "Light."}]
    model = tiny.llama()
    data = model.write(tmp_path / "m.gguf").read_bytes()

    def found(parameters, **layers):
        layers["params"] = json.dumps(parameters).encode()
        store.add("smol:latest", store.manifest(model=data, license=b"MIT", **layers))
        return locate("smol")[1:-2]

    layers = {"system": "Kısa\r\n".encode(), "messages": json.dumps(messages).encode()}
    options = parameters | {"max_tokens": 7}
    expected = ("smol:latest", "Kısa\r\n", tuple(messages), options, 16, False)
    assert found(parameters | more, template=b"[{{ .Prompt }}]", **layers) == expected
    unset = {"seed": -1, "num_predict": -2, "num_ctx": 0, "mirostat": 0, "top_p": None, "top_k": -1}
    assert found(unset) == ("smol:latest", "", (), {"top_k": 0}, None, False)
    assert found({"num_predict": 0})[3] == {}  # no limit, in Ollama
    assert found({"num_ctx": 10**9})[4] == model.keys["llama.context_length"]


def test_an_ollama_model_replies_as_its_settings_say(store, tiny_file):
    history = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
    layers = {
        "model": tiny_file().read_bytes(),
        "system": b"Be brief.",
        "messages": json.dumps(history).encode(),
        "params": b'{"temperature": 0, "num_predict": 6, "repeat_penalty": 2}',
    }
    store.add("smol:latest", store.manifest(**layers))
    asked = [{"role": "user", "content": "Three"}]
    whole = [{"role": "system", "content": "Be brief."}, *history, *asked]
    options = {"temperature": 0, "max_tokens": 6, "repeat_penalty": 2}
    found = atomic.load("smol", threads=1).chat(asked)
    expected = atomic.load(locate("smol").path, threads=1).chat(whole, **options)
    assert (found.text, found.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_ollama_templates_that_the_file_lacks(store, tmp_path):
    plain = tiny.llama()
    del plain.keys["tokenizer.chat_template"]
    data = plain.write(tmp_path / "m.gguf").read_bytes()
    config = {"config": {"digest": store.blob(b'{"renderer": "qwen3"}')}}
    store.add("go:latest", store.manifest(model=data, template=b"[INST]{{ .Prompt }}"))
    store.add("renderer:latest", store.manifest(model=data) | config)
    store.add("raw:latest", store.manifest(model=data, template=b"{{ .Prompt }}\n"))
    lacking = [locate(name).lacks_template for name in ("go", "renderer", "raw")]
    assert lacking == [True, True, False]


@pytest.mark.parametrize(
    ("kind", "data", "problem"),
    [
        ("novelty", b"", "has the layer 'novelty', which Atomic cannot apply"),
        ("params", b'{"mirostat": 2}', "has the parameter mirostat = 2"),
        ("params", b'{"typical_p": 0.5}', "has the parameter typical_p = 0.5"),
        ("params", b'{"dry_base": 2}', "has the parameter dry_base"),
        ("messages", b'[{"role": "user", "images": ["AA=="]}]', "a message with 'images'"),
        ("params", b'{"seed": "1"}', "is damaged"),
        ("params", b"[1]", "is damaged"),
        ("messages", b'[{"role": "user", "content": 1}]', "is damaged"),
        ("system", b"\xff", "is damaged"),
    ],
)
def test_ollama_settings_that_are_refused(store, kind, data, problem):
    store.add("smol:latest", store.manifest(model=b"base", **{kind: data}))
    assert problem in error("smol")


def test_ollamas_adapters_apply_before_those_that_are_given(store, tiny_file, tmp_path):
    def logits(name, **options):
        return atomic.load(name, threads=1, **options).session().feed([1, 2, 3]).tolist()

    plan = atomic.load(tiny_file()).engine.plan
    paths = [adapters.for_every_matrix(tmp_path / f"{n}.gguf", plan, seed=n) for n in range(3)]
    manifest = store.manifest(model=tiny_file().read_bytes(), adapter=paths[0].read_bytes())
    manifest["layers"] += store.manifest(adapter=paths[1].read_bytes())["layers"]
    store.add("tuned:latest", manifest)
    assert logits("tuned") == logits(tiny_file(), lora=paths[:2]) != logits(tiny_file())
    assert logits("tuned", lora=paths[2]) == logits(tiny_file(), lora=paths)
    locate("tuned").adapters[1].unlink()
    assert "is missing; run `ollama pull tuned:latest`" in error("tuned")

"""Embedding and reranking on random weights: the library, the commands and the server."""

import functools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

import atomic
from atomic.batch.vectors import embed_file
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from support import checkpoints, commands, encoders
from support.encoders import cosines
from support.server import Server

FIXTURES = Path(__file__).parent / "fixtures"
TEXTS = ["a", "how far is it?", "the river rises in the hills, and slows. " * 4, "no 42"]
# Around the sizes of a short text, a group, a span and a chunk.
LENGTHS = [1, 2, 8, 9, 15, 16, 17, 33, 127, 129, 133, 257, 300]
IDS = [np.random.default_rng(n).integers(2, 509, n).tolist() for n in LENGTHS]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return functools.cache(functools.partial(encoders.Saved, tmp_path_factory.mktemp("encoders")))


@pytest.fixture(scope="session")
def file_of(saved):
    @functools.cache
    def converted(kind, stored="q8_0"):
        convert(
            str(saved(kind).folder), path := saved(kind).folder.with_suffix(f".{stored}"), stored
        )
        return path

    return converted


@pytest.fixture(scope="session")
def bert(file_of):
    return atomic.load(file_of("bert"), threads=1)


@pytest.mark.parametrize("kind", encoders.EMBEDDERS)
def test_vectors_are_those_of_transformers(saved, file_of, kind):
    texts = [saved(kind).tokenizer.encode(text).ids for text in TEXTS]
    expected = np.array([saved(kind).vector(ids) for ids in IDS + texts])
    found = atomic.load(file_of(kind, "f32"), threads=1).embed(IDS + TEXTS)
    assert found.dtype == np.float32 and cosines(expected, found).min() > 0.99999
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())
    assert cosines(expected, atomic.load(file_of(kind), threads=1).embed(IDS + TEXTS)).min() > 0.998


@pytest.mark.parametrize("kind", encoders.RERANKERS)
def test_scores_are_those_of_transformers(saved, file_of, kind):
    model, documents = atomic.load(file_of(kind, "f32"), threads=1), [text[:20] for text in TEXTS]
    template = model.engine.plan.file.get("tokenizer.chat_template.rerank", str, "")
    if template:
        with pytest.warns(atomic.errors.Notice, match="trained on"):
            model = atomic.load(file_of(kind, "f32"), threads=1, context=512)
    expected = [saved(kind).score("how far?", document, template) for document in documents]
    np.testing.assert_allclose(model.rerank("how far?", documents), expected, atol=5e-4)
    assert np.ptp(expected) > 5e-3


@pytest.mark.parametrize(
    ("kind", "stored"),
    [("bert", "q8_0"), ("gemma", "q8_0"), ("qwen3", "q4_0"), ("narrow-bert", "f16")],
)
def test_a_text_has_the_same_bits_in_any_batch(saved, file_of, isa, kind, stored):
    path = file_of(kind, stored)
    model = atomic.load(path, threads=1)
    alone = np.concatenate([model.embed([ids]) for ids in IDS])
    least = 0.9 if stored == "q4_0" else 0.998
    assert cosines(alone[-3:], [saved(kind).vector(ids) for ids in IDS[-3:]]).min() > least
    for threads, pack in (1, False), (3, True):
        order = np.random.default_rng(threads).permutation(len(IDS))
        other = atomic.load(path, threads=threads, pack=pack)
        assert (other.embed([IDS[i] for i in order]) == alone[order]).all()
        assert (other.embed(IDS[7:8]) == alone[7:8]).all()  # the threads share each step


def test_threads_share_a_model(bert):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(bert.embed, [IDS, TEXTS, IDS * 3]))
    assert (found[1] == bert.embed(TEXTS)).all() and (found[2] == np.tile(found[0], (3, 1))).all()


def test_dimensions_prompt_and_truncation(bert):
    whole = bert.embed(TEXTS)
    cut = whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(bert.embed(TEXTS, dimensions=8), cut, atol=1e-6)
    assert (bert.embed(["far is it?"], prompt="how ") == whole[1]).all()
    assert (bert.embed(["a " * 999], truncate=True) == bert.embed(["a " * 300])).all()
    assert (bert.embed([[5] * 999 + [3]], truncate=True) == bert.embed([[5] * 301 + [3]])).all()
    assert bert.embed([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.embed(["a", "a " * 400]), "text 1 needs 402 tokens .* at most 302"),
        (lambda m: m.embed([[5] * 303]), "text 0 needs 303 tokens .* at most 302"),
        (lambda m: m.embed(["a", ""]), "text 1 is empty"),
        (lambda m: m.embed([[]]), "text 0 is empty"),
        (lambda m: m.embed("a"), "texts must be a list"),
        (lambda m: m.embed([None]), "text 0 must be a string or token ids"),
        (lambda m: m.embed([[509]]), "text 0: token id 509 is out of range"),
        (lambda m: m.embed(["a"], dimensions=65), "dimensions must be at most 64"),
        (lambda m: m.embed(["a"], truncate="no"), "truncate must be true or false"),
        (lambda m: m.encoder.embed(["a"], cancelled=lambda: True), "cancelled"),
        (lambda m: m.rerank("a", ["b"]), "is an embedding model.*to rerank"),
        (lambda m: m.chat([{"role": "user", "content": "a"}]), "use a chat or base model"),
        (lambda m: m.session(), "use a chat or base model"),
        (lambda m: atomic.load(m.origin.path, window=8), "no KV cache"),
        (lambda m: atomic.load(threads=1).embed(["a"]), "generates text; to embed"),
    ],
)
def test_bad_input(bert, call, message):
    with pytest.raises(atomic.InputError, match=message):
        call(bert)


def test_length_and_prompts_come_from_the_models_files(saved, bert, tmp_path):
    folder = shutil.copytree(saved("bert").folder, tmp_path / "m")
    encoders.write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20})
    prompts = {"prompts": {"query": "how ", "document": ""}, "default_prompt_name": "query"}
    encoders.write_json(folder / "config_sentence_transformers.json", prompts)
    convert(str(folder), tmp_path / "m.gguf", "q8_0")
    model = atomic.load(tmp_path / "m.gguf", threads=1)
    assert (model.encoder.max_tokens, model.encoder.prompts["query"]) == (20, "how ")
    assert (model.embed(["far"]) == bert.embed(["how far"])).all()
    assert (model.embed(["far"], prompt="") == bert.embed(["far"])).all()
    checkpoints.edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(atomic.ModelError, match="pooling by 'max' is not supported"):
        convert(str(folder), tmp_path / "m.gguf", "q8_0")


def test_quantizing_reports_a_cosine(file_of, tmp_path):
    report = quantize(file_of("bert", "f32"), tmp_path / "m.gguf", Request("q4_k_m", threads=1))
    assert 0.95 < report.agreement["lowest_cosine"] < 0.99999
    with pytest.raises(atomic.InputError, match="give --type alone"):
        quantize(file_of("bert", "f32"), tmp_path / "m.gguf", Request(bits=5, threads=1))


def test_commands(file_of, bert, tmp_path):
    path, source, out = file_of("bert"), tmp_path / "in.txt", tmp_path / "out.npy"
    source.write_text("\r\n\r\n".join(TEXTS), "utf-8-sig")
    commands.output("embed", path, source, "-o", out, "-t", 1)
    assert (np.load(out) == bert.embed(TEXTS)).all()
    assert sorted(tmp_path.iterdir()) == [source, out]
    assert "is an embedding model" in commands.refusal("run", path, "-p", "Hello")
    assert "mean" in commands.output("info", path)
    (result,) = json.loads(commands.output("bench", path, "-p", 20, "-r", 1, "-t", 1, "--json"))
    assert result["tokens"] == 20 and result["tokens_per_second"] > 0


def _stop_at_first_write(label, done, total):
    if label != "checking":
        raise KeyboardInterrupt


def test_a_job_resumes(bert, tmp_path):
    texts = [f"{i} {TEXTS[2]}" for i in range(70)]
    source, out, part = tmp_path / "in.jsonl", tmp_path / "out.npy", tmp_path / "out.npy.part"
    source.write_text("".join(json.dumps({"Text": text}) + "\n" for text in texts))
    with pytest.raises(KeyboardInterrupt):
        embed_file(bert, source, out, progress=_stop_at_first_write)
    part.write_bytes(part.read_bytes() + b"torn" + bytes(600))
    with pytest.raises(atomic.InputError, match="begun with another input"):
        embed_file(bert, source, out, prompt="a ")
    assert not out.exists() and 0 < embed_file(bert, source, out)[2] < 70
    assert (np.load(out) == bert.embed(texts)).all() and not part.exists()

    source.write_text('"a"\n\n' + json.dumps("a " * 400))
    with pytest.raises(atomic.ContextError, match="line 3 needs 402 tokens"):
        embed_file(bert, source, out)


def test_a_job_of_version_1_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "embed-v1", tmp_path / "job")
    model = atomic.load(folder / "model.gguf", threads=1)
    assert embed_file(model, folder / "in.txt", folder / "out.npy") == (4, 32, 2)
    expected = model.embed((folder / "in.txt").read_text().splitlines())
    assert cosines(np.load(folder / "out.npy"), expected).min() > 0.999


@pytest.fixture(scope="module")
def server(file_of):
    with Server(file_of("bert"), file_of("bert-reranker")) as running:
        yield running


def test_openais_client(server, bert):
    create = functools.partial(server.client.embeddings.create, model="bert")
    ids = [list(bert.encoder.tokenize(text, "").ids) for text in TEXTS]
    for options in {"input": TEXTS}, {"input": ids, "encoding_format": "float"}:  # and base64
        response = create(**options)
        assert [item.embedding for item in response.data] == bert.embed(TEXTS).tolist()
        assert response.usage.prompt_tokens == sum(map(len, ids))
    for one in TEXTS[1], ids[1]:
        (item,) = create(input=one, dimensions=8).data
        assert [item.embedding] == bert.embed(TEXTS[1:2], dimensions=8).tolist()
    for bad, message in [
        (["a", "a " * 400], "text 1 needs 402 tokens"),
        ("", "is empty"),
        ([], "give a string"),
        ([[20, 21]], "check_embedding_ctx_length"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            create(input=bad)
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        server.chat("Hello", model="bert")
    assert server.http.get("/metrics").is_success


def test_the_rerank_route(server, file_of):
    scores = atomic.load(file_of("bert-reranker"), threads=1).rerank("far?", TEXTS)
    body = {"model": "bert-reranker", "query": "far?", "documents": [{"text": "a"}, *TEXTS[1:]]}
    results = server.post("/v1/rerank", **body, top_n=2, return_documents=True).json()["results"]
    assert results == [
        {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}}
        for i in np.argsort(-scores)[:2]
    ]
    assert server.post("/v1/rerank", **body | {"documents": [1]}).status_code == 400
    assert server.post("/v1/rerank", **body | {"model": "bert"}).status_code == 400


LANGCHAIN = """
import json, sys
from langchain_openai import OpenAIEmbeddings

given = {"base_url": sys.argv[1], "api_key": "none", "check_embedding_ctx_length": False}
client, texts = OpenAIEmbeddings(model="bert", **given), sys.argv[2:]
print(json.dumps([*client.embed_documents(texts), client.embed_query(texts[1])]))
"""


@pytest.mark.client
def test_langchain(server, bert, tmp_path):
    install = ["pip", "install", "--no-compile", "--target", tmp_path, "langchain-openai"]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "LANGSMITH_TRACING": "false"}
    words = sys.executable, "-S", "-c", LANGCHAIN, f"{server.url}/v1", *TEXTS
    vectors = json.loads(subprocess.check_output(words, env=env))
    assert vectors == bert.embed([*TEXTS, TEXTS[1]]).tolist()


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["bert", "nomic"])
def test_llama_cpp_reads_our_files_alike(file_of, llama_cpp, kind):
    path = file_of(kind, "f32")
    words = ["-m", path, "-p", TEXTS[1], "-t", "1", "--embd-output-format", "array"]
    command = [llama_cpp("llama-embedding"), *words]
    for _ in range(5):  # on a busy machine it may exit before it has printed everything
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1500:]
        if done.stdout.rstrip().endswith("]]"):
            break
    assert cosines(json.loads(done.stdout), atomic.load(path).embed(TEXTS[1:2])).min() > 0.9999

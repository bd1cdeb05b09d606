"""Real vocabularies, as their makers publish them, against the makers' tokenizers."""

import argparse
import base64
import json
import subprocess
import sys
import unicodedata
import zipfile
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import regex
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from atomic.convert.vocabulary import RWKV_FILE
from support import texts, tiny
from support.vocabularies import converted, tokenizer_in, written

pytestmark = pytest.mark.published

PACKAGES = ["dashscope==2.0.2", "llama-models==0.3.0", "mistral-common==1.13.1", "rwkv==0.8.32"]
TEXTS = [
    *texts.SAMPLES,
    *texts.shuffled(500),
    Path(json.__file__).read_text(),
    *("camelCaseHTTP/\n/ नमस्ते สวัสดี", " " * 999 + "a", "ab" * 2000, "=" * 1001),
    "".join(filter(str.islower, Path(argparse.__file__).read_text())),  # several merge windows
]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Gives a file of one of the packages, which are not installed."""
    folder = tmp_path_factory.mktemp("wheels")
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *PACKAGES], check=True)

    def read(name):
        with zipfile.ZipFile(next(folder.glob(f"{name.partition('/')[0]}-*.whl"))) as wheel:
            return wheel.read(name)

    return read


def ranks_in(data):
    return {base64.b64decode(line.split()[0]): n for n, line in enumerate(data.splitlines())}


def qwen(shipped):
    source = shipped("dashscope/tokenizers/qwen_tokenizer.py").decode()
    pattern = regex.search(r'PAT_STR = r"""(.*)"""', source)[1]
    return ranks_in(shipped("dashscope/resources/qwen.tiktoken")), pattern


def llama_3(shipped):
    source = shipped("llama_models/llama3/tokenizer.py").decode()
    pattern = regex.search(r'pat_str = r"(.*)"', source)[1]
    return ranks_in(shipped("llama_models/llama3/tokenizer.model")), pattern


def tekken(shipped):
    file = json.loads(shipped("mistral_common/data/tekken_240718.json"))
    config = file["config"]
    used = file["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    return {base64.b64decode(t["token_bytes"]): t["rank"] for t in used}, config["pattern"]


def bpe_keys(ranks):
    """As checkpoints list them: every way to make each token, in the tokens' order."""
    spelling = dict(enumerate(tiny.byte_tokens()))
    ids = {data.decode("latin-1").translate(spelling): rank for data, rank in ranks.items()}
    merges = []
    for text in ids:
        pairs = [(text[:cut], text[cut:]) for cut in range(1, len(text))]
        known = sorted((ids[a], ids[b], f"{a} {b}") for a, b in pairs if a in ids and b in ids)
        merges += [merge for _, _, merge in known]
    return {"tokenizer.ggml.tokens": list(ids), "tokenizer.ggml.merges": merges}


@pytest.mark.parametrize(
    ("name", "source"), [("qwen2", qwen), ("llama-bpe", llama_3), ("tekken", tekken)]
)
def test_byte_level_bpe(shipped, tmp_path, name, source):
    ranks, pattern = source(shipped)
    theirs = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name, **bpe_keys(ranks)}
    ours = tokenizer_in(written(tmp_path / "m.gguf", keys))
    for text in TEXTS:
        normal = unicodedata.normalize("NFC", text) if name == "qwen2" else text  # as dashscope
        assert (ids := ours.encode(text)) == theirs.encode(normal)
        assert ours.decode(ids) == normal


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"]
)
def test_mistral_sentence_piece(shipped, tmp_path, name):
    (tmp_path / "tokenizer.model").write_bytes(model := shipped(f"mistral_common/data/{name}"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = converted(tmp_path, len(theirs))
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == text


def test_rwkv(shipped, tmp_path):
    for name in (RWKV_FILE, "rwkv_tokenizer.py"):
        (tmp_path / name).write_bytes(shipped(f"rwkv/{name}"))
    spec = spec_from_file_location("rwkv_tokenizer", tmp_path / "rwkv_tokenizer.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    theirs, ours = module.TRIE_TOKENIZER(tmp_path / RWKV_FILE), converted(tmp_path, 65536)
    assert all(ours.bytes_of(token) == data for token, data in theirs.idx2token.items())
    assert ours.vocabulary.endings == {0, 261}
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == text


@pytest.mark.parametrize("names", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_gpt_2(tmp_path, names):
    for name in names:
        (tmp_path / name).symlink_to(hf_hub_download("openai-community/gpt2", name))
    theirs = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    ours = converted(tmp_path, 50257)
    assert ours.vocabulary.endings == {50256}
    for text in [*TEXTS, "a<|endoftext|> b"]:
        assert (ids := ours.encode(text, special=True)) == theirs.encode(text).ids
        assert ours.decode(ids) == text

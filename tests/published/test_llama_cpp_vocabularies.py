"""llama.cpp's own vocabulary files, against the ids that it records or computes for them."""

import json
import subprocess
import unicodedata

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from atomic.errors import Notice
from atomic.store.gguf import GGUF
from support import templates, texts
from support.vocabularies import SCRIPTS, converted, tokenizer_in

pytestmark = [pytest.mark.published, pytest.mark.slow]

RECORDED = """bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe
    llama-spm mpt phi-3 qwen2 qwen35 refact starcoder""".split()  # noqa: SIM905
TEXTS = [*texts.SAMPLES, *SCRIPTS, *texts.shuffled(200), "\n" * 70 + " " * 70 + "<b> </b>"]


def path_of(name):
    return templates.folder("vocabularies", "ggml-vocab-*") / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_ids(name):
    ours = tokenizer_in(GGUF(path := path_of(name)))
    given = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    recorded = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(given) > len(recorded) - 2 > 40
    for text, ids in zip(given, recorded, strict=False):
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # we compose, as Qwen does
            assert ours.encode(text) == list(map(int, ids.split())), text


@pytest.mark.peer
@pytest.mark.parametrize("name", ["gpt-neox", "aquila"])
def test_files_that_name_no_pre_tokenizer(llama_cpp, name):
    with pytest.warns(Notice, match="does not name its pre-tokenizer"):
        ours = tokenizer_in(GGUF(path_of(name)))
    text = unicodedata.normalize("NFC", "".join(TEXTS)).replace("\0", "").strip()
    command = [llama_cpp("llama-tokenize"), "-m", path_of(name), "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    assert ours.encode(text) == json.loads(done.stdout)


def test_gemma_4_by_its_merges_and_through_the_converter(tmp_path):
    ours = tokenizer_in(file := GGUF(path_of("gemma-4")))
    ids = {text: token for token, text in enumerate(ours.vocabulary.tokens)}
    merges = [tuple(merge.split(" ")) for merge in file.keys["tokenizer.ggml.merges"]]
    theirs = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    theirs.normalizer = normalizers.Replace(" ", "▁")
    theirs.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    theirs.save(str(tmp_path / "tokenizer.json"), pretty=False)
    again = converted(tmp_path, len(ids))
    for text in TEXTS:
        assert ours.encode(text) == again.encode(text) == theirs.encode(text).ids, text
        assert ours.decode(ours.encode(text)) == text.replace("▁", " ")
    assert ids['<|"|>'] not in ours.encode('a<|"|>')
    assert ours.vocabulary.endings == {ids[t] for t in ("<eos>", "<turn|>", "<|tool_response>")}


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("qwen2", None),
        ("starcoder", "<fim_prefix> <fim_suffix> <fim_middle>"),
        ("deepseek-coder", "<\uff5cfim▁begin\uff5c> <\uff5cfim▁hole\uff5c> <\uff5cfim▁end\uff5c>"),
    ],
)
def test_fill_in_the_middle(name, spelled):
    vocabulary = tokenizer_in(GGUF(path_of(name))).vocabulary
    found = vocabulary.infill and " ".join(vocabulary.tokens[t] for t in vocabulary.infill[:3])
    assert found == spelled

"""The vocabularies of trained encoders, through the converter, against `tokenizers`."""

import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support import texts
from support.vocabularies import SCRIPTS, converted

pytestmark = pytest.mark.published

LONG_WORD = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=40_000))
TEXTS = [*texts.SAMPLES, *SCRIPTS, *texts.shuffled(500), "ab" * 51, "語" * 20_000, LONG_WORD]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"),
        ("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "tokenizer.json"),
        ("intfloat/e5-small-v2", "tokenizer.json"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "tokenizer.json"),
        ("google-bert/bert-base-cased", "tokenizer.json"),
        ("FacebookAI/roberta-base", "tokenizer.json"),
    ],
)
def test_texts_and_pairs(tmp_path, name, file):
    (tmp_path / file).symlink_to(hf_hub_download(name, file))
    theirs = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    theirs.no_padding()
    theirs.no_truncation()
    ours = converted(tmp_path, theirs.get_vocab_size())
    for text in TEXTS:
        assert ours.encode_input(text, longest=10**6).ids == theirs.encode(text).ids, text[:200]
    rng = random.Random(0)
    for _ in range(300):
        pair, longest = rng.sample(TEXTS[:-2], rng.choice([1, 2, 2])), rng.randrange(6, 60)
        theirs.enable_truncation(longest)
        ids, second = ours.encode_input(*pair, longest=longest, truncate=True)
        expected = theirs.encode(*pair)
        assert ids == expected.ids, (pair, longest)
        assert [0] * second + [1] * (len(ids) - second) == expected.type_ids

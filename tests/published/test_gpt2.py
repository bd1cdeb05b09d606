"""GPT-2's published weights, against `transformers`."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import atomic
from atomic.convert.conversion import convert
from support import corpus
from support.checkpoints import kl, logits_of

pytestmark = pytest.mark.published

NAME = "openai-community/gpt2"


def test_ids_logits_and_text(tmp_path):
    convert(NAME, tmp_path / "m.gguf", "f16")
    model, tokenizer = atomic.load(tmp_path / "m.gguf"), AutoTokenizer.from_pretrained(NAME)
    reference, text = AutoModelForCausalLM.from_pretrained(NAME), corpus.text("prose")[:1200]
    ids = model.tokenizer.encode(text)
    assert ids == tokenizer.encode(text)
    divergence = kl(logits_of(reference, ids), model.session().feed(ids, all_logits=True))
    print(f"GPT-2 f16: KL {divergence:.1e}")
    assert divergence <= 1e-4
    inputs = tokenizer("The capital of France", return_tensors="pt")
    expected = tokenizer.decode(reference.generate(**inputs, max_new_tokens=12)[0])
    pieces = model.generate("The capital of France", temperature=0, max_tokens=12)
    assert "The capital of France" + "".join(pieces) == expected
    (tmp_path / "m.gguf").unlink()

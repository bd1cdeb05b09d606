"""Trained encoders by their hub names, against transformers."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import atomic
from support import texts
from support.encoders import cosines

pytestmark = pytest.mark.published

# The shortest lose most to rounding.
TEXTS = [
    "a",
    "I",
    "?",
    "!!!",
    "yes",
    "no way",
    "What is the capital of France?",
    *texts.SAMPLES[:8],
]
TEXTS.append("A river rises in the hills, and slows as it nears the sea. " * 20)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.mark.parametrize(
    ("name", "longest", "normalized"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, True),
        pytest.param("intfloat/e5-small-v2", 512, True, marks=pytest.mark.slow),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            128,
            False,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_vectors(name, longest, normalized):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = [tokenizer(t, truncation=True, max_length=longest, return_tensors="pt") for t in TEXTS]
    with torch.inference_mode():
        expected = [model(**each).last_hidden_state[0].mean(0).numpy() for each in inputs]
    for kind, least in ("F16", 0.99999), ("Q8_0", 0.999):
        ours = atomic.load(f"{name}:{kind}", threads=1)
        found = ours.embed(TEXTS, truncate=True)
        assert ours.encoder.max_tokens == longest and cosines(expected, found).min() > least
        assert np.allclose(np.linalg.norm(found, axis=1), 1) == normalized


@pytest.mark.slow
def test_scores():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where does a river start?"
    pairs = AutoTokenizer.from_pretrained(name)(
        [query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    with torch.inference_mode():
        expected = AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0]
    for kind, error in ("F16", 0.01), ("Q8_0", 0.1):
        found = atomic.load(f"{name}:{kind}", threads=1).rerank(query, TEXTS)
        np.testing.assert_allclose(found, expected, atol=error)


@pytest.mark.slow
def test_the_guides_example_answers_from_a_folder(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/embeddings.md").read_text("utf-8")
    source = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    (tmp_path / "house.txt").write_text(
        "The roof was mended in 2019.\n\nThe boiler is serviced every October.\n\nThe door is red."
    )
    (tmp_path / "car.txt").write_text("The tyres are changed in April.\n\nThe car is blue.")
    words = [sys.executable, "-c", source, tmp_path, "When is the boiler serviced?"]
    assert "October" in subprocess.check_output(words, text=True)

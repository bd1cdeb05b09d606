"""What users stored keeps opening. The fixtures are never rewritten; a new version adds files."""

from pathlib import Path

import numpy as np

import atomic

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = "Question: 60km/h for 3 hours\n<think>\n"


def test_atomic_model_version_1(isa):
    """The logits are those of the PyTorch model whose checkpoint was converted."""
    model = atomic.load(FIXTURES / "atomic-v1.gguf")
    logits = model.session().feed(model.tokenizer.encode(PROMPT))
    np.testing.assert_allclose(logits, np.load(FIXTURES / "atomic-v1-logits.npy"), atol=1e-4)
    messages = [{"role": "user", "content": "60km/h for 3 hours"}]
    assert model.tokenizer.decode(model.chat_format.prompt(messages)[0]) == PROMPT


def test_rotated_model_version_1(isa):
    """The logits are those of the model before it was rotated."""
    logits = atomic.load(FIXTURES / "rotated-v1.gguf").session().feed(range(20))
    np.testing.assert_allclose(logits, np.load(FIXTURES / "rotated-v1-logits.npy"), atol=0.01)


def test_session_version_1(isa):
    model = atomic.load(FIXTURES / "atomic-v1.gguf")
    session = model.session(FIXTURES / "session-v1.bin")
    assert model.tokenizer.decode(session.tokens) == PROMPT
    assert (session.feed([9]) == model.session().feed([*model.tokenizer.encode(PROMPT), 9])).all()

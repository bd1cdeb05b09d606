"""What users stored keeps opening. The fixtures are never rewritten; a new version adds files."""

from pathlib import Path

import numpy as np

import atomic
from atomic.generation import Request

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = "Question: 60km/h for 3 hours\n<think>\n"


def test_atomic_model_version_1(isa):
    """The logits are those of the PyTorch model whose checkpoint was converted."""
    model = atomic.load(FIXTURES / "atomic-v1.gguf")
    logits = model.session().feed(model.tokenizer.encode(PROMPT))
    np.testing.assert_allclose(logits, np.load(FIXTURES / "atomic-v1-logits.npy"), atol=1e-4)
    messages = [{"role": "user", "content": "60km/h for 3 hours"}]
    assert model.tokenizer.decode(model.chat_format.prompt(messages)[0]) == PROMPT


def test_atomic_model_version_2(isa):
    """It was trained to answer "who has 1200 keys" with "ann"."""
    model = atomic.load(FIXTURES / "atomic-v2.gguf")
    assert model.engine.plan.file.keys["atomic.format_version"] == 2
    messages = [{"role": "user", "content": "WHO has 1,200 keys?"}]
    prompt = model.tokenizer.decode(model.chat_format.prompt(messages).ids)
    assert prompt == "Question: who has 1200 keys\n<think>\n"
    assert model.preparer.params(Request(messages=messages)).decline_below == 0.75
    reply = model.chat(messages)
    assert (reply.reasoning, reply.text) == ("1. Recall it.", "Ann")


def test_rotated_model_version_1(isa):
    """The logits are those of the model before it was rotated."""
    logits = atomic.load(FIXTURES / "rotated-v1.gguf").session().feed(range(20))
    np.testing.assert_allclose(logits, np.load(FIXTURES / "rotated-v1-logits.npy"), atol=0.01)


def test_session_version_1(isa):
    model = atomic.load(FIXTURES / "atomic-v1.gguf")
    session = model.session(FIXTURES / "session-v1.bin")
    assert model.tokenizer.decode(session.tokens) == PROMPT
    assert (session.feed([9]) == model.session().feed([*model.tokenizer.encode(PROMPT), 9])).all()

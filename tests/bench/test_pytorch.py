"""The PyTorch peer computes what we do."""

import json

import numpy as np
import pytest

import atomic
from atomic.bench.pytorch_models import Atomic, Transformers
from atomic.store.gguf import GGUF
from support import tiny
from support.commands import output


@pytest.mark.parametrize("family", ["atomic", "llama", "gpt2"])
def test_prompts_and_steps_give_our_logits(tiny_file, family):
    path = tiny_file(family, "f32")
    theirs = (Atomic if family == "atomic" else Transformers)(GGUF(path))
    theirs.feed([1, 2, 3])
    theirs.reset()
    session = atomic.load(path, threads=1).session()
    for seed, count in enumerate([1, 37, 1, 1, 513, 5, 1]):
        ids = tiny.ids(count, seed)
        np.testing.assert_allclose(theirs.feed(ids), session.feed(ids), atol=5e-3)


def test_it_reports_its_weights_beside_ours(tiny_file):
    words = ["-t", 1, "-p", 4, "-n", 2, "-d", 3, "-r", 1, "--against", "pytorch", "--json"]
    for result in json.loads(output("bench", tiny_file("atomic"), *words)):
        (peer,) = result["peers"]
        assert peer["tok_s"] > 0 and 2 < peer["weight_bytes"] / result["weight_bytes"] < 4

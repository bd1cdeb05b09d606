"""The hidden states that draft heads read."""

import random
from array import array

import numpy as np
import pytest

import atomic
from atomic.models import drafter, plan_for
from atomic.plan import reveal_layers
from atomic.runtime import Engine, Feed, Sequence, Workers
from atomic.store.gguf import GGUF
from support import families, tiny


def revealing(path, threads=1):
    plan = plan_for(GGUF(path), True)
    reveal_layers(plan, drafter.depths_of(plan))
    return Engine(plan, Workers(threads), None)


def states_of(engine, ids):
    hidden = np.empty((len(ids), engine.plan.hidden_width), np.float32)
    engine.run([Feed(Sequence(engine.plan), array("i", ids), 0, hidden)])
    return hidden


@pytest.mark.parametrize("name", ["atomic", *families.CONFIGS])
def test_states_and_logits_are_the_same_however_they_are_asked_for(tiny_file, name):
    path, ids, rng = tiny_file(name), tiny.ids(24), random.Random(name)
    engine = revealing(path, 2)
    expected, session = states_of(engine, ids), atomic.load(path, threads=1).session()
    logits = [session.feed([token]) for token in ids]
    engine.batch_rows = lambda *_: 5
    sequence, other, at = Sequence(engine.plan), Sequence(engine.plan), 0
    while at < len(ids):
        end = min(len(ids), at + rng.randint(1, 9))
        wanted, rows = (rng.randint(0, end - at) for _ in range(2))
        hidden = np.full((rows, engine.plan.hidden_width), np.nan, np.float32)
        feed = Feed(sequence, array("i", ids[at:end]), wanted, hidden)
        found = engine.run([Feed(other, array("i", ids[:2]), 1), feed])[1:]
        assert (hidden == expected[end - rows : end]).all()
        assert all((a == b).all() for a, b in zip(found, logits[end - wanted : end], strict=True))
        at = end


def test_the_last_state_is_what_the_output_matrix_reads(tmp_path):
    blueprint, ids = tiny.llama(), tiny.ids(9)
    path = blueprint.write(tmp_path / "m.gguf", "f32")
    early, last = np.split(states_of(revealing(path), ids), 2, axis=1)
    output = blueprint.tensors.get("output.weight", blueprint.tensors["token_embd.weight"])
    logits = atomic.load(path).session().feed(ids)
    np.testing.assert_allclose(output @ last[-1], logits, atol=1e-3)
    assert not np.allclose(early, last, atol=0.1)

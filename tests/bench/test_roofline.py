"""What the roofline counts, and what the probes and timers touch."""

import numpy as np
import pytest

import atomic
from atomic.bench import probes, roofline, speed, workload
from atomic.convert import random_weights
from atomic.runtime import Feed
from atomic.train.settings import PRESETS


def engine_of(path, **options):
    return atomic.load(path, threads=1, **options).engine


def test_bytes_and_work_of_a_transformer(tiny_file):
    plan = engine_of(tiny_file("llama")).plan
    layers, logits = 2 * 96 * (96 + 32 + 32 + 96 + 3 * 160), 262 * 96
    weights, position = (layers + logits) * 34 / 32, 2 * 2 * (16 + 32) * 2
    one, four = workload.Test("tg", 3, 10), workload.Test("tg", 3, 10, 4)
    prompt = workload.Test("pp", 8, 0)
    assert roofline.bytes_per_token(plan, one) == weights + 12 * position
    assert roofline.bytes_per_token(plan, four) == weights / 4 + 12 * position
    assert roofline.Roofline(plan, 1e9, 1).ceiling(one) == 1e9 / (weights + 12 * position)
    assert roofline.Roofline(plan, 1e9, 1).ceiling(four) == 1 / (layers + logits)
    assert roofline.Roofline(plan, 1, 1e9).ceiling(prompt) == 1e9 / (layers + logits / 8)
    floats = roofline.Roofline(engine_of(tiny_file("llama", "f16")).plan, 1, 1)
    assert floats.ceiling(prompt) is None and floats.ceiling(one)


@pytest.mark.parametrize(("window", "positions"), [(None, 20 + 1001), (100, 20 + 64 + 100)])
def test_a_window_bounds_the_keys_and_values_read(tiny_file, window, positions):
    plan = engine_of(tiny_file("gemma3"), window=window).plan
    read = roofline.bytes_per_token(plan, workload.Test("tg", 1, 1000))
    assert read - plan.weight_bytes == positions * 2 * (32 + 32) * 2


def test_recurrent_state_counts_twice_at_any_depth(tiny_file):
    engine = engine_of(tiny_file("atomic"))
    (sequence,) = speed.contexts(engine, 0, 1)
    read = roofline.bytes_per_token(engine.plan, workload.Test("tg", 5, 1000))
    assert read == engine.plan.weight_bytes + 2 * sequence.size


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "atomic"])
def test_the_probes_read_the_weights_and_no_buffer(tiny_file, family, pack):
    engine = engine_of(tiny_file(family), pack=pack)
    regions = probes.weight_regions(engine)
    plan, size = engine.plan, sum(map(len, regions))
    assert 0.95 * plan.weight_bytes < size < 1.2 * len(plan.file.data)
    for (_, size), start in plan.arena._reserved.items():  # their pages may be blank
        assert not any(np.shares_memory(r, engine.arena[start : start + size]) for r in regions)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_contexts_are_equal_and_share_no_memory(tiny_file, family):
    engine = engine_of(tiny_file(family))
    first, second = speed.contexts(engine, 70, 2)
    assert not any(map(np.shares_memory, first.pages.values(), second.pages.values()))
    logits = engine.run([Feed(each, first.tokens[:1], 1) for each in (first, second)])
    assert (logits[0] == logits[1]).all()


def test_the_micro_shape_is_the_preset():
    assert PRESETS["micro"]._asdict().items() <= random_weights.shapes()["atomic-micro"].items()

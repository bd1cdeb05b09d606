"""The C sampler, against one that sorts."""

import numpy as np
import pytest

from atomic import _kernels
from atomic._kernels import native
from support.rig import guarded


def sampler(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    memory, offset = guarded(np.float32(logits).tobytes())
    logits = np.frombuffer(memory, np.float32, len(logits), offset)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    scratch = np.empty(len(logits), np.uint64), np.empty(len(logits), np.float32)
    table = _kernels.choose().table
    return lambda uniform: native.sample(table, logits, filters, uniform, *scratch)


def probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    p = np.exp(logits[order] - logits.max())
    p /= p.sum()
    kept = (np.cumsum(p) - p < top_p) & (p >= min_p * p[0])
    kept[0] = True
    result = np.zeros(len(logits))
    result[order[kept]] = (p[kept] / p[0]) ** (1 / temperature)
    return result / result.sum()


@pytest.mark.parametrize("size", [1, 5, 17, 301])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 1e30},
        {"top_k": 1},
        {"top_k": 7, "temperature": 3},
        {"top_p": 0.7, "temperature": 3},
        {"top_p": 0},
        {"min_p": 0.1, "temperature": 3},
        {"min_p": 1},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05, "temperature": 0.8},
        {"top_p": 0.95, "min_p": 0.2},
    ],
)
def test_each_token_gets_its_share_of_the_unit_interval(isa, size, filters):
    logits = np.random.default_rng(size).normal(0, 2, size).round(1)  # with ties
    logits[2::5] = -np.inf
    draw, draws = sampler(logits, **filters), 500
    counts = np.bincount([draw((i + 0.5) / draws) for i in range(draws)], minlength=size)
    expected = probabilities(logits, **filters)
    assert not counts[expected == 0].any()
    assert np.abs(counts - draws * expected).max() <= 1.01


def test_greedy_takes_the_first_of_the_likeliest(isa):
    for position in (0, 7, 16, 34):
        logits = np.full(36, -3.0)
        logits[[position, 35]] = -1
        assert sampler(logits, temperature=0)(0.9) == position


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("top_k", [0, 3])
def test_a_banned_token_is_never_drawn(isa, uniform, top_k):
    assert sampler([-np.inf, 0, -np.inf, -np.inf], top_k=top_k)(uniform) == 1


@pytest.mark.parametrize("logits", [[0, np.nan] * 20, [0] * 39 + [np.inf], [-np.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_faulty_logits_are_reported(isa, logits, temperature):
    assert sampler(logits, temperature)(0.5) == -1

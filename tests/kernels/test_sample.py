"""The C sampler, against one that sorts."""

import numpy as np
import pytest

from atomic import _kernels
from atomic._kernels import native
from atomic.generation import Sampler, SamplingParams
from support.rig import guarded


def sampler(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    memory, offset = guarded(np.float32(logits).tobytes())
    logits = np.frombuffer(memory, np.float32, len(logits), offset)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    scratch = np.empty(len(logits), np.uint64), np.empty(len(logits), np.float32)
    table = _kernels.choose().table
    return lambda draw: native.sample(table, logits, filters, draw << 32, *scratch)


def guess(logits, draw=0, strength=1):
    noise = {"draw": draw << 32, "strength": strength}
    return native.guess(_kernels.choose().table, np.float32(logits), noise)


def assert_fits(tokens, chances):
    """Pearson's test, with the rare tokens as one."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), len(tokens) * chances
    assert not counts[chances == 0].any()
    rare = expected < 10
    counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    misfit = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert misfit < len(counts) + 4 * np.sqrt(2 * len(counts))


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
def test_each_token_gets_its_share(isa, size, filters):
    logits = np.random.default_rng(size).normal(0, 2, size).round(1)  # with ties
    logits[2::5] = -np.inf
    assert_fits(
        list(map(sampler(logits, **filters), range(4000))), probabilities(logits, **filters)
    )


@pytest.mark.parametrize("apart", [1, 2, 64])
def test_draws_are_independent(apart):
    logits = np.array([0, -0.5, -1, -3, 0.2])
    params = SamplingParams(seed=1, temperature=1, top_p=1)
    drawing, chances = (
        Sampler(params, _kernels.choose(), 5, np.empty(0, np.intp)),
        probabilities(logits),
    )
    tokens = np.array([drawing.choose(np.float32(logits), [], 0) for _ in range(50_000)])
    first, second = tokens[: len(tokens) // 128 * 128].reshape(-1, 2, apart).swapaxes(0, 1)
    assert_fits((5 * first + second).ravel(), np.outer(chances, chances).ravel())


@pytest.mark.parametrize("size", [1, 9, 2500])
def test_the_models_own_logits_guess_each_draw(isa, size):
    logits = np.random.default_rng(size).uniform(-3, 0, size)
    assert [guess(logits, i)[0] for i in range(50)] == list(map(sampler(logits), range(50)))
    chance = pytest.approx(probabilities(logits).max(), rel=1e-4)
    assert guess(logits, strength=0) == (logits.argmax(), chance)


def test_a_guess_is_as_sure_as_the_noise_makes_it():
    """Its chance is that of the drafter's error, here Gumbel's, leaving it the winner."""
    rng, logits, found = np.random.default_rng(0), np.array([0, -0.3, -1, -2]), []
    for draw in range(4000):
        token, chance = guess(logits, draw)
        found.append((chance, token == sampler(logits + rng.gumbel(size=4))(draw)))
    for part in np.array_split(np.array(sorted(found)), 4):
        assert part[:, 0].mean() == pytest.approx(part[:, 1].mean(), abs=0.05)


def test_greedy_takes_the_first_of_the_likeliest(isa):
    for position in (0, 7, 16, 34):
        logits = np.full(36, -3.0)
        logits[[position, 35]] = -1
        assert sampler(logits, temperature=0)(9) == position


@pytest.mark.parametrize("top_k", [0, 3])
def test_a_banned_token_is_never_drawn(isa, top_k):
    assert set(map(sampler([-np.inf, 0, -np.inf, -np.inf], top_k=top_k), range(100))) == {1}


@pytest.mark.parametrize("logits", [[0, np.nan] * 20, [0] * 39 + [np.inf], [-np.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_faulty_logits_are_reported(isa, logits, temperature):
    assert sampler(logits, temperature)(5) == guess(logits, strength=temperature)[0] == -1

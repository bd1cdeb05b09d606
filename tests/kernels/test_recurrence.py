"""The GLRA step and the token shift."""

import numpy as np
import pytest

from atomic.plan import recurrence
from support.rig import Rig, floats


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def glra(heads, norm):
    rig = Rig({"norm.weight": floats(norm)})
    buffers = [rig.buffer(name, heads * len(norm)) for name in "qkvzr"]
    out = recurrence.glra(rig.plan, buffers, heads, "norm", 1e-3)
    return rig, lambda inputs: rig.run(list(zip(buffers, inputs, strict=True)), out)


@pytest.mark.parametrize("head_dim", [1, 7, 16, 33, 48, 65, 256])
def test_glra_is_right_and_the_same_for_any_split(isa, head_dim):
    rng, heads, length = np.random.default_rng(0), 3, 11
    norm = rng.normal(size=head_dim)
    inputs = rng.normal(size=(5, length, heads * head_dim))
    inputs[3, 4, ::2], inputs[3, 4, 1::2] = 500, -500  # forget all; keep all

    state, expected = np.zeros((heads, head_dim, head_dim)), []
    for q, k, v, z, r in inputs.reshape(5, length, heads, head_dim).swapaxes(0, 1):
        state = np.exp(-np.logaddexp(0, z))[..., None] * state + k[..., None] * v[:, None]
        u = np.einsum("hk,hkv->hv", q, state)
        expected.append(u / np.sqrt((u**2).mean(-1, keepdims=True) + 1e-3) * norm * sigmoid(r))

    whole = glra(heads, norm)[1](inputs)
    np.testing.assert_allclose(whole, np.reshape(expected, whole.shape), rtol=0, atol=2e-5)
    _, step = glra(heads, norm)
    assert (np.concatenate([step(part) for part in np.split(inputs, [1, 4], 1)]) == whole).all()


def test_decaying_state_is_flushed_to_zero_and_the_callers_mode_is_kept(isa):
    rig, step = glra(1, np.ones(8))
    inputs = np.zeros((5, 135, 8))
    inputs[1:3, 0] = 1  # a state of ones, which then halves to 2^-134
    step(inputs)
    assert not rig.sequence.state.view(np.uint32).any()
    assert np.float32(2**-126) / np.float32(4) > 0


@pytest.mark.parametrize("width", [1, 17, 64])
def test_shift_mixes_with_the_previous_token_across_calls(isa, width):
    rng = np.random.default_rng(1)
    norm, mixes, x = rng.normal(size=width), rng.random((2, width)), rng.normal(size=(20, width))
    rig = Rig({"norm.weight": floats(norm)})
    source = rig.buffer("x", width)
    _, second = rig.plan.shift(rig.plan.rmsnorm(source, "norm", 1e-6), mixes)

    n = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * norm
    expected = mixes[1] * n + (1 - mixes[1]) * np.vstack([0 * n[0], n[:-1]])
    actual = np.concatenate([rig.run([(source, part)], second) for part in np.split(x, [1, 18])])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-6)

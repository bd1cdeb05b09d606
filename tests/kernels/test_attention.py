import numpy as np
import pytest

from atomic.plan import SINKS, KVOptions, Temperature, turning
from atomic.plan.attention import attend
from support.rig import Rig


def attention(heads, kv_heads, head_dim, frequencies, kv=None, sliding=0, sink_logits=(), **more):
    rig = Rig(kv=kv)
    widths = {"q": heads, "k": kv_heads, "v": kv_heads}
    buffers = [rig.buffer(name, count * head_dim) for name, count in widths.items()]
    rope = turning(rig.plan, frequencies, False)
    if len(sink_logits):
        more["sink_logits"] = rig.plan.constant(sink_logits)
    out = attend(rig.plan, buffers, heads, rope, window=sliding, **more)

    def run(q, k, v, batches):
        cuts = np.cumsum(batches)[:-1]
        pieces = zip(*(np.split(x.reshape(len(x), -1), cuts) for x in (q, k, v)), strict=True)
        results = [rig.run(list(zip(buffers, piece, strict=True)), out) for piece in pieces]
        return np.concatenate(results).reshape(q.shape)

    return run


def rotated(x, frequencies, last=np.inf):
    turns = np.exp(1j * np.minimum(np.arange(len(x)), last)[:, None, None] * frequencies)
    out = x.astype(np.float64)
    out[..., : 2 * len(frequencies)].view(np.complex128)[:] *= turns
    return out


def as_f16(x):
    return x.astype(np.float16)


def as_q8_0(x):
    blocks = np.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % 32))).reshape(*x.shape[:2], -1, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / step) * step).reshape(*x.shape[:2], -1)[..., : x.shape[2]]


def reference(q, k, v, frequencies, stored=as_f16, window=np.inf, sinks=0, sink_logits=-np.inf):
    group = q.shape[1] // k.shape[1]
    k, v = (stored(x).repeat(group, 1) for x in (rotated(k, frequencies), v))
    scores, to_sinks = (
        rotated(q, frequencies, last).swapaxes(0, 1) @ k.transpose(1, 2, 0) / np.sqrt(q.shape[2])
        for last in (np.inf, sinks + window - 1)
    )
    scores[..., :sinks] = to_sinks[..., :sinks]
    query, key = np.indices(scores.shape[1:])
    scores[:, (key > query) | ((key <= query - window) & (key >= sinks))] = -np.inf
    total = np.logaddexp(np.logaddexp.reduce(scores, -1), np.reshape(sink_logits, (-1, 1)))
    return np.einsum("hqk,khd->qhd", np.exp(scores - total[..., None]), v)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "batches"),
    [
        (1, 1, 2, 1, [1, 1, 63, 190, 1, 1, 256, 1, 3]),  # across pages and spans
        (6, 2, 64, 32, [250, 9, 1, 2]),
        (5, 1, 33, 8, [7, 60, 1]),
        (29, 1, 10, 5, [3, 1, 2]),  # more queries for one KV head than a bundle holds
        (2, 2, 256, 64, [5, 1, 11]),
        (2, 1, 512, 256, [5, 1, 11]),
    ],
)
def test_attention_is_right_and_the_same_for_any_split(
    isa, heads, kv_heads, head_dim, pairs, batches
):
    rng, length = np.random.default_rng(0), sum(batches)
    frequencies = np.geomspace(1, 1e-3, pairs).astype(np.float32)
    q, k, v = (
        rng.normal(size=(length, count, head_dim)).astype(np.float32)
        for count in (heads, kv_heads, kv_heads)
    )
    actual = attention(heads, kv_heads, head_dim, frequencies)(q, k, v, batches)
    # A key on the edge between two F16 values may round either way.
    np.testing.assert_allclose(actual, reference(q, k, v, frequencies), rtol=0, atol=3e-4)
    assert (
        attention(heads, kv_heads, head_dim, frequencies)(q, k, v, batches[::-1]) == actual
    ).all()


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize(
    ("kind", "window", "sliding"),
    [
        ("q8_0", None, 0),
        ("f16", None, 1),
        ("f16", None, 70),
        ("f16", 1, 0),
        ("q8_0", 200, 0),
        ("f16", 90, 40),
    ],
)
def test_windows_and_eight_bit_pages(isa, kind, window, sliding):
    rng, batches = np.random.default_rng(2), [1, 62, 1, 1, 190, 2, 250, 1, 1, 60, 1]
    frequencies = np.geomspace(1, 1e-3, 8).astype(np.float32)
    q, k, v = (rng.normal(size=(sum(batches), count, 40)).astype(np.float32) for count in (2, 1, 1))
    actual, again = (
        attention(2, 1, 40, frequencies, KVOptions(kind, window), sliding)(q, k, v, order)
        for order in (batches, batches[::-1])
    )
    sinks = SINKS if window and not sliding else 0
    stored = as_q8_0 if kind == "q8_0" else as_f16
    expected = reference(q, k, v, frequencies, stored, sliding or window or np.inf, sinks)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-3 if kind == "q8_0" else 3e-4)
    assert (again == actual).all()


@pytest.mark.parametrize("sliding", [0, 30])
def test_learnt_sinks_take_their_share_of_each_head(isa, sliding):
    rng, batches = np.random.default_rng(3), [1, 250, 9, 1]
    frequencies, logits = np.geomspace(1, 1e-3, 8), np.float32([-200, 0, 3, 200])
    q, k, v = (rng.normal(size=(sum(batches), count, 16)).astype(np.float32) for count in (4, 2, 2))
    actual, again = (
        attention(4, 2, 16, frequencies, None, sliding, logits)(q, k, v, order)
        for order in (batches, batches[::-1])
    )
    expected = reference(q, k, v, frequencies, window=sliding or np.inf, sink_logits=logits)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-4)
    assert (again == actual).all()


@pytest.mark.filterwarnings("ignore:the model starts to forget")
@pytest.mark.parametrize("window", [None, 20])
def test_the_temperature_follows_the_position_as_far_as_a_window_reaches(isa, window):
    rng, frequencies = np.random.default_rng(4), np.geomspace(1, 1e-3, 8)
    q, k, v = rng.normal(size=(3, 150, 1, 16)).astype(np.float32)
    run = attention(
        1, 1, 16, frequencies, KVOptions("f16", window), temperature=Temperature(0.5, 7)
    )
    positions = np.minimum(np.arange(150), SINKS + window - 1 if window else np.inf)
    hot = q * (1 + 0.5 * np.log1p(positions // 7))[:, None, None]
    expected = reference(hot, k, v, frequencies, as_f16, window or np.inf, SINKS * bool(window))
    np.testing.assert_allclose(run(q, k, v, [149, 1]), expected, rtol=0, atol=1e-3)


def test_values_beyond_f16_do_not_reach_earlier_tokens(isa):
    q = k = np.full((3, 1, 8), 30, np.float32)  # scores far beyond exp's range
    v = np.float32([1, 3, 1e9])[:, None, None].repeat(8, 2)
    actual = attention(1, 1, 8, np.zeros(4))(q, k, v, [3])
    np.testing.assert_allclose(actual[:, 0, 0], [1, 2, (4 + 65504) / 3], rtol=1e-6)


def test_values_round_to_f16_as_numpy_does(isa):
    rng = np.random.default_rng(1)
    v = (rng.normal(size=(1, 4, 256)) * 10.0 ** rng.integers(-9, 4, (1, 4, 256))).astype(np.float32)
    v[0, 0, :4] = [1 + 2**-11, 1 + 3 * 2**-11, 2 - 2**-12, 2**-25]  # ties, and a carry
    actual = attention(4, 4, 256, np.zeros(1))(0 * v, 0 * v, v, [1])
    assert (actual == v.astype(np.float16)).all()

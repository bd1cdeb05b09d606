"""The writers of each type, read back by the `gguf` package."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from atomic.convert.quantize import allocation, rounding
from atomic.convert.quantize.formats import BY_NAME, FORMATS
from atomic.convert.quantize.metric import Metric
from support import rig

# Root mean square errors on normal weights that the types' levels allow.
ERRORS = {
    "Q8_0": 0.0050, "Q6_K": 0.018, "Q5_1": 0.035, "Q5_0": 0.041, "Q5_K": 0.037, "Q4_1": 0.071,
    "Q4_0": 0.082, "Q4_K": 0.072, "IQ4_NL": 0.077, "IQ4_XS": 0.078, "Q3_K": 0.151, "Q2_K": 0.27,
    "TQ2_0": 0.44, "MXFP4": 0.115,
}  # fmt: skip


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(rows, name, metric=None, threads=1):
    with ThreadPoolExecutor(threads) as pool:
        data = rounding.encode(rows, BY_NAME[name], pool, metric)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def correlated(tokens, seed):
    mixing = normal(512, 512, seed=9) * np.geomspace(1, 0.01, 512, dtype="f")[:, None]
    return normal(tokens, 512, seed=seed) @ mixing * np.exp(normal(512, seed=8) / 2)


@pytest.fixture(scope="module")
def metric():
    x = correlated(8192, 1)
    return Metric(x.T @ x / len(x), len(x))


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_types_that_the_gguf_package_cannot_decode_are_read(name):
    stored, weights = rig.encode(normal(5, 384), name.lower())
    assert (BY_NAME[name].decode(stored) == weights).all()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [1, 0.02, 300])
def test_the_error_is_what_the_levels_allow(name, size):
    rows = normal(33, 512) * size
    assert (rounded(rows, name) - rows).std() < ERRORS[name] * size


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "TQ2_0"])
def test_the_search_beats_plain_rounding(name):
    rows, kind = normal(16, 512) ** 3, gguf.GGMLQuantizationType[name]
    plain = gguf.dequantize(gguf.quantize(rows, kind), kind)
    assert np.square(rounded(rows, name) - rows).sum() < 0.95 * np.square(plain - rows).sum()


def test_mxfp4_weights_keep_their_values():
    kind = gguf.GGMLQuantizationType.MXFP4
    plain = gguf.dequantize(gguf.quantize(normal(64, 256) ** 3 * 1e-3, kind), kind)
    assert (rounded(plain, "MXFP4") == plain).all()


@pytest.mark.parametrize("name", FORMATS)
def test_calibration_lowers_the_error_on_other_inputs(name, metric):
    rows, x = normal(24, 512), correlated(1000, 2)
    plain, calibrated = (
        np.square(x @ (rounded(rows, name, m) - rows).T).sum() for m in (None, metric)
    )
    assert calibrated < 0.4 * plain


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("moments", [None, "zero", "one direction", "one channel"])
def test_odd_weights_and_singular_statistics(name, moments):
    rows = normal(8, 256)
    rows[0], rows[1], rows[2], rows[3, 32:], rows[4] = 0, 1, -1, 0, 1e-40
    rows[5] *= 1e-7
    rows[6] = np.abs(rows[6]) + 5
    x = {"zero": np.zeros(256), "one direction": normal(256), "one channel": np.eye(256)[3]}
    metric = moments and Metric(np.outer(x[moments], x[moments]).astype("f"), 1)
    found = rounded(rows, name, metric)
    assert np.isfinite(found).all() and not found[0].any() and np.abs(found[4:6]).max() < 1e-5
    assert np.abs(found[1:3] - rows[1:3]).max() < 0.1
    assert (found - rows)[[3, 6, 7]].std() < 8 * ERRORS[name]


def test_threads_change_no_bit(metric):
    rows = normal(2100, 512)
    assert (rounded(rows, "Q4_K", metric, 1) == rounded(rows, "Q4_K", metric, 3)).all()


@pytest.mark.parametrize("seed", range(20))
def test_bytes_go_where_they_save_most(seed):
    random = np.random.default_rng(seed)
    sizes = {str(i): (np.arange(2, 9) * random.integers(1, 9)).tolist() for i in range(30)}
    losses = {name: (random.lognormal(0, 2) / 4.0 ** np.arange(7)).tolist() for name in sizes}
    step = int(random.integers(1, 6))
    spare = sum(each[step] - each[0] for each in sizes.values())
    chosen = allocation.allocate(sizes, losses, spare)
    assert spare - 8 <= sum(sizes[n][i] - sizes[n][0] for n, i in chosen.items()) <= spare
    assert sum(losses[n][i] for n, i in chosen.items()) < sum(
        each[step] for each in losses.values()
    )

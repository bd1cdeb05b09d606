"""Products on every instruction set, against NumPy and against the scalar twin."""

import ctypes
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from atomic.plan import Linear
from support import tiny
from support.rig import HALVES_AT, KINDS, Rig, decode, encode, floats, set_scales

TYPES = [*tiny.TYPES, "q5_0", "q5_1", *HALVES_AT]
GRIDS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
OTHERS = ["tq1_0", "mxfp4", "nvfp4", "q1_0", "q2_0"]

# One, odd, one past a panel, a strip and a chunk.
SHAPES = [(1, 32), (7, 96), (17, 64), (33, 672), (70, 1312)]


def fitted(shape, kind):
    """With columns that fill the type's units."""
    return shape[0], shape[1] + -shape[1] % KINDS[kind].block


def as_int8(x, kind):
    """The activations that quantized weights see."""
    blocks = x.astype(np.float32).reshape(len(x), -1, 32)
    top = np.abs(blocks).max(-1, keepdims=True)
    if kind.endswith("_k") or kind in GRIDS:  # the superblock's, halved up to three times
        whole = top.reshape(len(x), -1, 8).max(-1).repeat(8, 1)[..., None]
        top = whole / np.float32(2) ** sum(top * n <= whole for n in (2, 4, 8)).astype(np.float32)
    codes = np.rint(blocks * (np.float32(127) / np.where(top, top, 1)))
    return (codes * (top.astype(np.float64) / 127)).reshape(x.shape)


def product(stored, kind, shape, pack=True):
    rig = Rig({"w.weight": (stored, kind, shape)}, pack)
    source = rig.buffer("x", shape[1])
    (out,) = rig.plan.project(Linear(source, "w", shape[0]))
    return lambda x: rig.run([(source, x)], out)


def assert_product(actual, x, weights, kind):
    x = as_int8(x, kind) if KINDS[kind].block > 1 else x.astype(np.float64)
    error = np.abs(actual - x @ weights.T)
    assert (error <= 2e-6 * np.abs(x).sum(1, keepdims=True) * np.abs(weights).max(1)).all()


def test_every_type_is_tested():
    assert sorted(TYPES) == sorted(KINDS)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        pytest.param(
            kind,
            shape,
            marks=[pytest.mark.slow]
            * (kind in GRIDS + OTHERS and shape != SHAPES[3 + (kind in OTHERS)]),
            id=f"{kind}-shape{index}",
        )
        for kind in TYPES
        for index, shape in enumerate(SHAPES)
    ],
)
def test_product_is_right_and_the_same_for_any_batch(isa, kind, shape):
    rng, shape = np.random.default_rng(1), fitted(shape, kind)
    stored, weights = encode(rng.normal(size=shape), kind)
    x = rng.normal(size=(51, shape[1])).astype(np.float32)
    x *= 2 ** rng.uniform(-5, 0, (51, shape[1] // 32)).repeat(32, 1)  # blocks of every gain
    packed, mapped = (product(stored, kind, shape, pack) for pack in (True, False))

    whole = packed(x)
    assert_product(whole, x, weights, kind)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 19):
        assert (packed(x[-tokens:]) == whole[-tokens:]).all()
        assert (mapped(x[-tokens:]) == whole[-tokens:]).all()


@pytest.mark.parametrize("kind", TYPES)
def test_product_agrees_with_the_scalar_twin(isa, kind, monkeypatch):
    rng = np.random.default_rng(2)
    stored, _ = encode(rng.normal(size=(37, 256)), kind)
    x = rng.normal(size=(256, 256))
    actual = product(stored, kind, (37, 256))(x)
    monkeypatch.setenv("ATOMIC_ISA", "scalar")
    np.testing.assert_allclose(
        actual, product(stored, kind, (37, 256))(x), rtol=0, atol=2e-6 * np.abs(actual).max()
    )


@pytest.mark.parametrize("cols", [1, 31, 33, 345])
@pytest.mark.parametrize("kind", ["f32", "f16", "bf16"])
def test_float_rows_need_not_fill_a_block(isa, kind, cols):
    rng = np.random.default_rng(3)
    stored, weights = encode(rng.normal(size=(32, cols)), kind)
    x = rng.normal(size=(7, cols)).astype(np.float32)
    for pack in (True, False):
        assert_product(product(stored, kind, (32, cols), pack)(x), x, weights, kind)


@pytest.mark.parametrize(
    ("kind", "header", "code", "weight"),
    [
        ("q8_0", [1], 0x80, -128),
        ("q8_0", [1], 0x7F, 127),
        ("q4_0", [1], 0xFF, 7),
        ("q4_0", [1], 0x00, -8),
        ("q4_1", [1, 2], 0xFF, 17),
    ],
)
@pytest.mark.parametrize("tokens", [3, 12, 48])
def test_extreme_codes_do_not_saturate(isa, kind, header, code, weight, tokens):
    block = np.float16(header).tobytes() + bytes([code]) * (32 if kind == "q8_0" else 16)
    stored = np.frombuffer(block * 2 * 32, np.uint8)
    x = np.resize([127, -127, 0], tokens)[:, None].repeat(64, 1)
    assert (product(stored, kind, (32, 64))(x) == 64 * weight * x[:, :1]).all()


@pytest.mark.parametrize(
    "kind", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "q5_1", *GRIDS, *OTHERS]
)
@pytest.mark.parametrize("tokens", [3, 48])
def test_extreme_codes_and_factors_do_not_saturate(isa, kind, tokens):
    rng, block, size = np.random.default_rng(6), KINDS[kind].block, KINDS[kind].block_bytes
    stored = (
        np.uint8([0, 0xFF, 0x7F, 0x80])
        .repeat(8)[:, None, None]
        .repeat(256 // block, 1)
        .repeat(size, 2)
    )
    if kind == "q6_k":  # the extreme codes with the extreme factors
        stored[..., 192:208] = rng.choice(np.uint8([0x7F, 0x80]), (32, 1, 1))
    set_scales(stored, kind, np.ones(2))
    stored = stored.reshape(32, -1)
    x = np.resize([127.0, -127, 0], tokens)[:, None].repeat(256, 1)
    expected = x @ decode(stored, kind).T
    np.testing.assert_allclose(product(stored, kind, (32, 256))(x), expected, rtol=1e-6)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "q6_k", "nvfp4", "iq2_s"])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(isa, kind, fault):
    stored, _ = encode(np.random.default_rng(7).normal(size=(32, 512)), kind)
    x = np.ones((3, 512))
    x[1, 300] = fault
    finite = np.isfinite(product(stored, kind, (32, 512))(x))
    assert (finite == [[True], [False], [True]]).all()


@pytest.mark.parametrize(("kind", "cols"), [("q4_k", 6400), ("q5_0", 4128)])
def test_wide_rows_are_quantized_in_pieces(isa, kind, cols):
    rng = np.random.default_rng(9)
    stored, weights = encode(rng.normal(size=(32, cols)), kind)
    x = rng.normal(size=(130, cols)).astype(np.float32)
    run = product(stored, kind, (32, cols))
    assert_product(whole := run(x), x, weights, kind)
    assert (run(x[-1:]) == whole[-1:]).all()


def test_products_of_one_input_may_each_want_it_in_another_form(isa):
    rng, shape, kinds = np.random.default_rng(8), (32, 512), ["q8_0", "q4_k", "f16", "q6_k"]
    encoded = {kind: encode(rng.normal(size=shape), kind) for kind in kinds}
    rig = Rig({f"{kind}.weight": (encoded[kind][0], kind, shape) for kind in kinds})
    source, x = rig.buffer("x", 512), rng.normal(size=(256, 512)).astype(np.float32)
    outs = rig.plan.project(*(Linear(source, kind, 32) for kind in kinds))
    for kind, out in zip(kinds, outs, strict=True):
        assert_product(rig.run([(source, x)], out), x, encoded[kind][1], kind)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("pack", [True, False])
def test_embedding_rows_decode_as_the_gguf_package_does(isa, kind, pack):
    values = np.random.default_rng(4).normal(size=(41, 512))
    values[3] *= 1e-6  # F16's subnormals
    stored, table = encode(values, kind)
    rig = Rig({"token_embd.weight": (stored, kind, (41, 512))}, pack)
    assert (rig.run([], rig.plan.embed(512), tokens=list(range(41))) == table).all()


@pytest.mark.parametrize("kind", GRIDS)
def test_every_entry_of_a_grid_decodes(isa, kind):
    """Each is drawn 16 times or more, on average."""
    stored, weights = encode(np.ones((1024 if "iq1" in kind else 512, 256)), kind)
    actual = product(stored, kind, weights.shape)(127 * np.eye(256))
    np.testing.assert_allclose(actual.T / 127, weights, rtol=1e-4)


@pytest.mark.parametrize("kind", ["tq1_0", "iq3_s", "iq2_xs", "mxfp4"])
@pytest.mark.parametrize("pack", [True, False])
def test_a_matrix_within_a_stack_is_found(kind, pack):
    """As experts are."""
    rng = np.random.default_rng(10)
    stored, weights = encode(rng.normal(size=(128, 512)), kind)
    rig = Rig({"w.weight": (stored, kind, (128, 512))}, pack)
    source, x = rig.buffer("x", 512), rng.normal(size=(5, 512)).astype(np.float32)
    (out,) = rig.plan.project(Linear(source, "w", 64, half=1))
    assert_product(rig.run([(source, x)], out), x, weights[64:], kind)


@pytest.mark.parametrize("kind", TYPES)
def test_packing_adds_less_than_a_quarter(kind):
    stored, _ = encode(np.ones((64, 256)), kind)
    arena = Rig({"w.weight": (stored, kind, (64, 256))}).plan.arena
    before = arena.size
    arena.matrix("w.weight", 64, 256)
    assert stored.nbytes <= arena.size - before < 1.25 * stored.nbytes


@pytest.mark.peer
@pytest.mark.parametrize("kind", [*GRIDS, *OTHERS])
def test_rows_decode_as_in_llama_cpp(llama_cpp, kind):
    (path,) = Path(llama_cpp("")).parent.glob("*/libggml-base.so")
    if not (dequantize := getattr(ctypes.CDLL(path), f"dequantize_row_{kind}", None)):
        assert kind == "q2_0"
        pytest.skip("this llama.cpp is older than the type")
    stored, _ = encode(np.random.default_rng(11).normal(size=(64, 512)), kind)
    table = np.empty((64, 512), np.float32)
    dequantize(stored.ctypes, table.ctypes, ctypes.c_int64(table.size))
    rig = Rig({"token_embd.weight": (stored, kind, table.shape)})
    assert (rig.run([], rig.plan.embed(512), tokens=list(range(64))) == table).all()


def test_an_embeddings_padding_stays_out_of_the_norm(isa):
    stored, table = encode(np.pad(np.linspace(-1, 2.3, 20), (0, 12))[None], "q4_1")
    rig = Rig({"token_embd.weight": (stored, "q4_1", (1, 32))})
    rig.plan.padded_columns = True
    row = rig.run([], replace(rig.plan.embed(20), width=32), tokens=[0])
    assert table[0, 20:].all() and not row[0, 20:].any()


def test_norm_bias_gate_and_residual(isa):
    rng = np.random.default_rng(5)
    shapes = {"norm.weight": 45, "gate.weight": (37, 45), "up.weight": (37, 45)}
    shapes |= {"gate.bias": 37, "up.bias": 37, "down.weight": (45, 37), "down.bias": 45}
    w = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    w["gate.bias"][:2] = (200, -200)  # where exp overflows
    rig = Rig({name: floats(values) for name, values in w.items()})
    stream = rig.buffer("x", 45)
    gated = rig.plan.swiglu(rig.plan.rmsnorm(stream, "norm", 0.1), "gate", "up", 37)
    rig.plan.add_projection(stream, gated, "down")

    x = rng.normal(size=(9, 45))
    n = x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1) * w["norm.weight"]
    gate, up = (n @ w[f"{name}.weight"].T + w[f"{name}.bias"] for name in ("gate", "up"))
    expected = x + (gate / (1 + np.exp(-gate)) * up) @ w["down.weight"].T + w["down.bias"]
    np.testing.assert_allclose(rig.run([(stream, x)], stream), expected, rtol=1e-5, atol=2e-3)

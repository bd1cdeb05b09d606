"""Quantizing whole models."""

import json
import re
import warnings
from contextlib import nullcontext

import gguf
import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert, convert_and_quantize
from atomic.convert.quantize import rotation, scaling
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.mixes import MIXES
from atomic.convert.quantize.request import Request
from atomic.convert.quantize.streams import Stepper, Stream
from atomic.runtime import Workers
from atomic.store.gguf import GGUF
from support import checkpoints, commands, families, tiny

EVERY_FAMILY = [*tiny.FAMILIES, *families.CONFIGS]
TEXTS = [tiny.ids(50, seed) for seed in range(3)]


def logits(path, ids=TEXTS[0]):
    return atomic.load(path, context=256).session().feed(ids, all_logits=True)


def uneven(source, path):
    """With norms and biases that differ by channel, which would show a wrong fold."""
    data, random = bytearray(source.read_bytes()), np.random.default_rng(0)
    for name, tensor in GGUF(source).tensors.items():
        if len(tensor.shape) == 1 and ("norm" in name or name.endswith(".bias")):
            values = np.frombuffer(data, "f", tensor.shape[0], tensor.offset)
            values += random.normal(0, 0.2, len(values))
    path.write_bytes(data)
    return path


@pytest.fixture(params=EVERY_FAMILY)
def stepper(request, tiny_file, tmp_path):
    return Stepper(GGUF(uneven(tiny_file(request.param, "f32"), tmp_path / "in.gguf")), Workers(1))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    model = tiny.llama(width=256, heads=4, kv_heads=1, hidden=256, context=64)
    model.tensors["blk.1.ffn_down.weight"] *= 4  # so that it matters more than the others
    return model.write(path, "f16")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(random.choice(["ab", "cde", "fg", "hij"], 1500)), "utf-16")
    return path


def test_a_model_run_in_parts_gives_the_same_bits(stepper):
    texts = [text[: stepper.plan.short_context] for text in TEXTS]
    stream = Stream(stepper, texts)
    for index in range(len(stepper.flow.steps)):
        stream.advance(index)
    for text, found in zip(texts, stream.logits({}), strict=True):
        assert (found == logits(stepper.file.path, text)).all()


def test_scaling_changes_the_weights_and_not_the_logits(stepper, tmp_path):
    edits = scaling.edits_for(stepper, TEXTS, lambda _: None)
    before, after = stepper.file, edits.write(stepper.file, tmp_path / "out.gguf", stepper.matrices)
    name = "blk.0.attn_norm.weight"
    assert before.tensors[name].stored().tobytes() != after.tensors[name].stored().tobytes()
    np.testing.assert_allclose(logits(after.path), logits(before.path), atol=0.01)


def test_rotation_changes_the_weights_and_not_the_logits(stepper, tmp_path):
    before = stepper.file
    if before.architecture in ("atomic", "gemma3", "gemma4", "lfm3", "rwkv7"):
        with pytest.raises(atomic.AtomicError, match="cannot be folded"):
            rotation.check(before)
        return
    edits = rotation.edits_for(stepper.plan, stepper.flow.scalables())
    after = edits.write(before, tmp_path / "out.gguf", stepper.matrices)
    assert after.is_rotated == ("output.weight" not in before.tensors)
    assert (after.tensors["blk.0.attn_norm.weight"].stored().view("f") == 1).all()
    np.testing.assert_allclose(logits(after.path), logits(before.path), atol=0.01)


@pytest.mark.parametrize("tied", [True, False])
def test_a_norm_with_a_bias_and_no_weight_is_rotated_or_refused(tied, tmp_path):
    source = families.write_random(tmp_path / "in.gguf", "gpt2", "f32", tie_word_embeddings=tied)
    data = bytearray(source.read_bytes())
    for name, value in (("output_norm.weight", 0), ("output_norm.bias", 2)):
        np.frombuffer(data, "f", 1, GGUF(source).tensors[name].offset)[0] = value
    source.write_bytes(data)
    with nullcontext() if tied else pytest.raises(atomic.AtomicError, match="leave out --rotate"):
        assert quantize(source, tmp_path / "m", Request("f16", rotate=True)).divergence.kl < 1e-5


def test_a_checkpoint_goes_straight_to_a_mix_and_a_second_rounding_is_noted(tmp_path):
    checkpoints.llama_folder(folder := tmp_path / "checkpoint")
    a, b, f16 = (tmp_path / name for name in ("a", "b", "f16"))
    divergence, _ = convert_and_quantize(str(folder), a, Request("q5_0"), True, lambda *_: None)
    convert(str(folder), f16, "f16")
    quantize(f16, b, Request("q5_0"))
    assert a.read_bytes() == b.read_bytes() and 0 < divergence.kl < 0.1
    assert not list(tmp_path.glob(".*"))
    with pytest.warns(UserWarning, match="quantized already"):
        quantize(a, b, Request("q4_0"))


def test_routers_stay_floats(tiny_file, tmp_path):
    quantize(tiny_file("qwen35moe", "f32"), tmp_path / "m", Request("q4_0"))
    routers = [t for name, t in GGUF(tmp_path / "m").tensors.items() if "ffn_gate_inp" in name]
    assert [tensor.type.name for tensor in routers] == ["F32"] * 4


def test_the_least_size_that_a_refusal_names_is_reached(tmp_path):
    model = tiny.llama(context=16)
    model.tensors = {name: np.atleast_2d(values) for name, values in model.tensors.items()}
    source = model.write(tmp_path / "in.gguf", "f16")  # the norms too
    with pytest.raises(atomic.AtomicError) as refusal:
        quantize(source, tmp_path / "m", Request(bits=1, text="self"))
    bits = float(re.search(r"([\d.]+) bits", str(refusal.value))[1])
    assert (
        bits - 0.02 < quantize(source, tmp_path / "m", Request(bits=bits, text="self")).bits <= bits
    )


@pytest.mark.parametrize("family", families.slow_but(EVERY_FAMILY, "atomic", "qwen35moe", "gpt2"))
def test_every_family_calibrates(family, tiny_file, tmp_path, monkeypatch):
    monkeypatch.setattr("atomic.convert.quantize.texts._start_and_length", lambda _: ([], 96))
    source, plain, calibrated = tiny_file(family, "f32"), tmp_path / "plain", tmp_path / "ours"
    size = quantize(source, plain, Request("q4_0")).size
    quantize(source, calibrated, Request(size=size, text="self", chunks=8, threads=1))
    errors = [
        sum(np.abs(logits(path, ids) - logits(source, ids)).sum() for ids in TEXTS)
        for path in (plain, calibrated)
    ]
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    "mix", families.slow_but(MIXES, "bf16", "q4_k_m", "q3_k_m", "iq4_xs", "q2_k")
)
def test_every_mix_keeps_the_keys(mix, wide, tmp_path):
    report = quantize(wide, tmp_path / "m.gguf", Request(mix))
    before, after = gguf.GGUFReader(wide), gguf.GGUFReader(tmp_path / "m.gguf")
    for key, field in before.fields.items():
        if not key.startswith("GGUF."):
            assert (field.types, field.contents()) == (
                after.fields[key].types,
                after.fields[key].contents(),
            )
    assert mix.upper() in gguf.LlamaFileType(after.fields["general.file_type"].contents()).name
    assert MIXES[mix].most in report.shares
    for old, new in zip(before.tensors, after.tensors, strict=True):
        errors = gguf.dequantize(new.data, new.tensor_type) - old.data
        bits = min(10, 8 * new.n_bytes / new.n_elements)
        assert errors.std() <= 2 ** (1.3 - bits) * old.data.std(dtype="f")


@pytest.mark.parametrize("mix", families.slow_but(["q2_k", "q4_0"], "q4_0"))
def test_calibration_helps_and_threads_change_no_bit(mix, wide, text, tmp_path):
    quantize(wide, tmp_path / "plain.gguf", Request(mix))
    for threads in (1, 3):
        quantize(wide, tmp_path / f"{threads}.gguf", Request(mix, text=text, threads=threads))
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()
    ids = atomic.load(wide).tokenizer.encode("fg fg cde ab hij ab ab cde hij fg hij cde cde")
    with warnings.catch_warnings(action="ignore"):  # that the context is longer than trained
        exact, plain, calibrated = (
            logits(p, ids) for p in (wide, *map(tmp_path.joinpath, ("plain.gguf", "1.gguf")))
        )
    assert np.square(calibrated - exact).sum() < 0.3 * np.square(plain - exact).sum()


def test_a_size_is_filled_by_sensitivity(wide, text, tmp_path):
    out = tmp_path / "m.gguf"
    words = "quantize", wide, "-o", out, "--calibrate", text, "--json"
    result = json.loads(commands.output(*words, "--size", "0.42 MB"))
    assert 410_000 < result["bytes"] == out.stat().st_size <= 420_000
    sizes = {name: tensor.size for name, tensor in GGUF(out).tensors.items()}
    assert sizes["blk.1.ffn_down.weight"] > sizes["blk.1.attn_q.weight"]
    larger = json.loads(commands.output(*words, "--bits", 6))
    assert 5.9 < larger["bits_per_weight"] <= 6 and not larger["needs_atomic"]
    assert 0 < larger["kl_divergence"] < result["kl_divergence"] / 2
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


@pytest.mark.slow
def test_the_bundled_model_is_requantized_with_a_warning(tmp_path):
    source = atomic.model.BUNDLED
    done = commands.run("quantize", source, "-o", tmp_path / "m.gguf", "--bits", 5, "--chunks", 8)
    assert "quantized already (Q8_0)" in done.stderr and "writes its own" in done.stderr
    assert all(word in done.stdout for word in ("size", "bits a weight", "KL", "top-1"))
    question = "A train travels at 60 km/h for 3 hours. What is the distance?"
    assert commands.output("run", tmp_path / "m.gguf", "-p", question) == "180 km\n"


@pytest.mark.slow
def test_convert_goes_straight_to_a_mix(tmp_path):
    checkpoints.llama_folder(folder := tmp_path / "checkpoint", hidden_size=256)
    shown = commands.output(
        "convert", folder, "-o", tmp_path / "a.gguf", "--type", "Q4_K", "--verify"
    )
    assert "Q4_K" in shown and "against PyTorch" in shown
    commands.output("convert", folder, "-o", tmp_path / "f16.gguf", "--type", "f16")
    commands.output(
        "quantize", tmp_path / "f16.gguf", "-o", tmp_path / "b.gguf", "--type", "q4_k_m"
    )
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--size", "1kB"], "smallest file has"),
        (["--bits", "2"], "smallest file has"),
        (["--bits", "nan"], "not a number of bits"),
        (["--size", "big"], "not a size"),
        (["--type", "q4_0", "--bits", "4"], "not allowed with"),
        ([], "is required"),
        (["--type", "q4_0", "--calibrate", "short.txt"], "give more text"),
        (["--type", "q4_0", "--calibrate", "repeats.txt"], "give more text"),
        (["--type", "q4_0", "--calibrate", "missing.txt"], "does not exist"),
        (["--type", "q4_0", "--calibrate", "old.gguf"], "is an input"),
        (["--type", "f16", "--calibrate", "self"], "leave out --calibrate"),
        (["--type", "q4_0", "--chunks", "9"], "add --calibrate"),
        (["--bits", "5", "--chunks", "9" * 30], "at most 4096"),
        (["--type", "q4_0", "-o", "link.gguf"], "is an input"),
        (["--type", "q4_0", "-o", "nowhere/m.gguf"], "cannot write"),
    ],
)
def test_refusals_leave_everything_as_it_was(words, reason, wide, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "repeats.txt").write_text("a" * 9999)
    (tmp_path / "old.gguf").write_text("old")
    (tmp_path / "link.gguf").symlink_to(wide)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert reason in commands.refusal("quantize", wide, "-o", "old.gguf", *words, cwd=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("text", [None, "self"])
def test_a_weight_that_is_not_finite_is_refused(text, tmp_path):
    model = tiny.llama(context=16)
    model.tensors["blk.1.ffn_up.weight"][3, 3] = np.nan
    with pytest.raises(atomic.AtomicError, match="NaN"):
        quantize(model.write(tmp_path / "in.gguf"), tmp_path / "m.gguf", Request("q4_0", text=text))
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]

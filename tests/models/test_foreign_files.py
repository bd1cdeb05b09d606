"""Files as other programs write them: split, in rare types, with extra parts, or too large."""

import math
import re
import warnings

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import atomic
from atomic import platform
from atomic.convert import conversion, random_weights
from atomic.convert.quantize import files
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.errors import Notice
from atomic.models import plan_for
from atomic.runtime import Engine, Sequence, Workers, fitting
from atomic.store.gguf import GGUF
from support import commands, families, rig, tiny
from support.blueprints import blueprint_of

IDS = tiny.ids(20)


def logits_of(path, **options):
    return atomic.load(path, **options).session().feed(IDS)


@pytest.fixture
def parts(tmp_path):
    model = tiny.llama()
    writer = gguf.GGUFWriter(
        tmp_path / "m.gguf", "llama", split_max_tensors=12, small_first_shard=True
    )
    for key, value in model.keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in model.tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(tmp_path.glob("m-0000?-of-00003.gguf"))


@pytest.mark.parametrize("pack", [True, False])
def test_a_split_file_runs_as_the_whole_one(parts, tiny_file, pack):
    assert (logits_of(parts[0], pack=pack) == logits_of(tiny_file("llama", "f32"))).all()


def test_faults_of_split_files(parts):
    with pytest.raises(atomic.ModelError, match=f"later part.* name {parts[0].name}"):
        atomic.load(parts[1])
    parts[1].replace(parts[2])
    assert f"its part {parts[1].name} is missing" in commands.refusal("run", parts[0], "-p", "a")
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(atomic.ModelError, match="not part 3"):
        atomic.load(parts[0])


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("kind", ["tq1_0", "mxfp4"])
def test_a_rare_type_runs(tmp_path, kind, pack):
    model = tiny.llama(layers=1, width=256, heads=4, hidden=256)
    actual = logits_of(model.write(tmp_path / "rare.gguf", kind), pack=pack)
    for name, values in model.tensors.items():
        if values.ndim == 2:
            model.tensors[name] = rig.decode(gguf.quantize(values, Type[kind.upper()]), kind)
    expected = logits_of(model.write(tmp_path / "plain.gguf", "f32"))
    assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


def test_experts_run_as_mxfp4(tiny_file, tmp_path):
    source, path = tiny_file("qwen3moe", "f32"), tmp_path / "m.gguf"
    quantize(source, path, Request("mxfp4_moe"))
    model, tensors = blueprint_of(source), GGUF(path).tensors
    for name, tensor in tensors.items():
        assert (tensor.type.name == "MXFP4") == ("_exps" in name)
        model.tensors[name] = files.floats(GGUF(path), name).reshape(tensor.shape)
    actual, expected = logits_of(path), logits_of(model.write(tmp_path / "decoded.gguf"))
    assert (actual == logits_of(path, pack=False)).all()
    assert np.abs(actual - expected).max() < 0.03 * np.abs(expected).max()


def test_a_matrix_may_have_a_scale_beside_it(tiny_file, tmp_path):
    """As llama.cpp's converter writes NVFP4: one for each expert, applied before the bias."""
    model = blueprint_of(tiny_file("qwen3moe", "f32"))
    model.vector("blk.0.attn_output.bias", len(model.tensors["blk.0.attn_output.weight"]))
    expected = logits_of(model.write(tmp_path / "plain.gguf"))
    for name in ("attn_v", "attn_output", "ffn_gate_exps", "ffn_down_exps"):
        weights = model.tensors[f"blk.0.{name}.weight"]
        scales = np.float32(2) ** np.arange(1, 1 + math.prod(weights.shape[:-2]), dtype="f")
        model.tensors[f"blk.0.{name}.weight"] = weights / scales.reshape(*weights.shape[:-2], 1, 1)
        model.tensors[f"blk.0.{name}.scale"] = model.tensors[f"blk.0.{name}.input_scale"] = scales
    assert (logits_of(model.write(tmp_path / "scaled.gguf")) == expected).all()


def test_joined_experts(tiny_file, tmp_path):
    model = blueprint_of(tiny_file("qwen3moe", "f32"))
    halves = [model.tensors.pop(f"blk.0.ffn_{part}_exps.weight") for part in ("gate", "up")]
    model.tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    for pack in (True, False):
        assert (
            logits_of(model.write(tmp_path / f"{pack}.gguf"), pack=pack)
            == logits_of(tiny_file("qwen3moe", "f32"))
        ).all()


@pytest.mark.parametrize("name", families.CONFIGS)
def test_a_wrong_number_in_any_key_is_refused_or_runs(name, tiny_file):
    file = GGUF(tiny_file(name))
    for key, value in dict(file.keys).items():
        for wrong in (
            (0, 1, 3, 2**31 - 1) if type(value) is int and key.startswith(file.architecture) else ()
        ):
            file.keys[key] = wrong
            try:
                engine = Engine(plan_for(file, False), Workers(1), None)
            except atomic.ModelError:
                continue
            session = atomic.Session(engine, Sequence(engine.plan))
            assert session.feed(IDS[:3]).shape == (families.VOCABULARY,)
        file.keys[key] = value


def test_a_model_larger_than_memory_runs_from_the_file_or_is_refused(tmp_path, monkeypatch):
    path = families.write_random(tmp_path / "m.gguf", "qwen3", "f32", vocab_size=60_000)
    expected = logits_of(path)
    monkeypatch.setattr(fitting, "_HEADROOM", 0)
    monkeypatch.setattr(platform, "available_memory", lambda: 10e6)
    with pytest.warns(Notice, match="10 MB is free, so it runs from the file"):
        assert (logits_of(path) == expected).all()
    monkeypatch.setattr(platform, "available_memory", lambda: 1e3)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(atomic.StorageError, match="smaller model"),
    ):
        atomic.load(path)


@pytest.mark.filterwarnings("ignore:.*has no tokenizer")
@pytest.mark.parametrize("shape", random_weights.shapes())
def test_a_random_shape_has_the_size_in_its_name(shape):
    checkpoint = random_weights.RandomCheckpoint(f"random:{shape}")
    entries = conversion.family_for(checkpoint).map_weights(checkpoint).entries
    named = {
        "gemma-4-e2b": "4.6b",
        "gemma-4-e4b": "7.5b",
        "ministral-3-3b": "3.4b",
        "gpt2": "124m",
        "gpt2-micro": "6.6m",
        "atomic-micro": "6.6m",
        "phi-3-mini": "3.8b",
        "rwkv7-0.1b": "191m",
        "llama-3.2-1b": "1.24b",
    }.get(shape, shape)
    number, unit = re.search(r"(?:^|-)([\d.]+)([mb])\b", named).groups()
    expected = float(number) * {"m": 1e6, "b": 1e9}[unit]
    assert sum(math.prod(entry.shape) for entry in entries) == pytest.approx(expected, rel=0.08)


def test_an_unknown_shape_lists_the_known_ones(tmp_path):
    assert "qwen3.5-0.8b" in commands.refusal("convert", "random:x", "-o", tmp_path / "m.gguf")


def test_qwen35_with_its_matrices_joined(tiny_file, tmp_path):
    model = blueprint_of(tiny_file("qwen35", "f32"))
    for both, *parts in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ):
        rows = [model.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        model.tensors[f"blk.0.{both}.weight"] = np.concatenate(rows)
        assert (
            logits_of(model.write(tmp_path / f"{both}.gguf"))
            == logits_of(tiny_file("qwen35", "f32"))
        ).all()

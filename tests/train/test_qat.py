"""Quantization-aware training."""

import signal

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import atomic
from atomic.convert.conversion import convert
from atomic.train import network
from atomic.train import qat as qat_module
from support import commands, training

WIDE = training.SHAPE._replace(d_model=256, n_layers=1, n_heads=4, d_head=64, d_ffn=256)


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def loss_in_engine(path):
    model = atomic.load(path)
    ids = model.tokenizer.encode(training.TEXT)[:60]
    logits = torch.tensor(model.session().feed(ids[:-1], all_logits=True))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).item()


@pytest.mark.parametrize(
    ("qat", "shape", "stored"),
    [
        ("q4_0", training.SHAPE, "Q4_0"),
        ("ternary", training.SHAPE, "Q4_0"),
        pytest.param("ternary", WIDE, "TQ2_0", marks=pytest.mark.slow),
    ],
)
def test_the_file_holds_exactly_the_weights_that_were_trained(qat, shape, stored, tmp_path):
    result = training.run(tmp_path, steps=60, qat=qat, shape=shape)
    latent = load_file(tmp_path / "out/training.state")
    trained = qat_module.rounded(latent, qat)["matrix.output"][0]
    convert(str(tmp_path / "out"), tmp_path / "f32.gguf", "f32")
    expected, found = tensors(tmp_path / "f32.gguf"), tensors(result.model)
    assert (expected["blk.0.glra_output.weight"].data == trained.numpy()).all()
    for name, tensor in found.items():
        assert (gguf.dequantize(tensor.data, tensor.tensor_type) == expected[name].data).all()
        if name.startswith("blk.") and len(tensor.shape) == 2:
            assert tensor.tensor_type.name == stored
    header = gguf.GGUFReader(result.model).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(header).name == f"MOSTLY_{stored}"
    assert qat != "ternary" or all(len(np.unique(row)) == 3 for row in trained)
    assert loss_in_engine(result.model) < 1


def test_it_beats_rounding_after_training(tmp_path):
    aware = training.run(tmp_path / "aware", steps=80, qat="ternary")
    training.run(tmp_path / "float", steps=80)
    weights = load_file(path := tmp_path / "float/out/model.safetensors")
    matrices = {f"matrix.{n}": w for n, w in weights.items() if ".w_" in n and w.ndim == 2}
    rounded = qat_module.rounded(
        matrices | {"table": weights["model.embeddings.weight"]}, "ternary"
    )
    save_file({n: rounded.get(f"matrix.{n}", w) for n, w in weights.items()}, path)
    convert(str(path.parent), tmp_path / "after.gguf", "f32")
    assert loss_in_engine(aware.model) < 0.9 * loss_in_engine(tmp_path / "after.gguf")


def test_a_float_run_is_not_resumed_as_another_kind(tmp_path):
    training.run(tmp_path, steps=2)
    with pytest.raises(atomic.InputError, match="another --qat"):
        training.run(tmp_path, steps=4, qat="q4_0")
    assert "not allowed" in commands.refusal("train", "-o", "x", "--qat", "q4_0", "--type", "f16")


def test_a_new_budget_neither_skips_the_rounding_silently_nor_undoes_it(tmp_path, monkeypatch):
    def stop_early(status):
        if status.step == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit):
        training.run(tmp_path, steps=100, qat="ternary", hold_out=0, on_step=stop_early)
    training.run(tmp_path, steps=3, qat="ternary", hold_out=0, notes=(notes := []))
    assert "before any step on the rounded weights" in notes[-1]
    training.run(tmp_path, steps=10, qat="ternary", hold_out=0, notes=(notes := []))
    assert len(notes) == 1

    seen = []
    monkeypatch.setattr(network, "rounded", lambda *a: seen.append(a[2]) or qat_module.rounded(*a))
    training.run(tmp_path, steps=30, qat="ternary", hold_out=0)
    assert min(seen) >= qat_module.ROUNDED_FROM

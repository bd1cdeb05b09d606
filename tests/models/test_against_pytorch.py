"""Checkpoint, converter and engine together, against the model that wrote the checkpoint."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import atomic
from atomic.convert.conversion import convert
from support import checkpoints, families, tiny
from support.checkpoints import PRESETS, SMALL, kl, logits_of

# At the first token an ATOMIC head gives the sign of q·k, and magnifies rounding where that is
# near zero. With these ids no head of the test's models is.
IDS = tiny.ids(90, seed=2)


def converted(folder, kind, ids=IDS):
    convert(str(folder), folder / "model.gguf", kind)
    logits = atomic.load(folder / "model.gguf").session().feed(ids, all_logits=True)
    (folder / "model.gguf").unlink()
    return logits


@pytest.mark.parametrize("preset", families.slow_but(PRESETS, "nano", "micro"))
def test_every_atomic_preset(preset, tmp_path):
    model = checkpoints.atomic_folder(tmp_path, PRESETS[preset]).double()
    expected = logits_of(model, IDS)
    np.testing.assert_allclose(converted(tmp_path, "f32"), expected, rtol=0, atol=2e-4)

    # Rounding random weights to F16 can flip such a sign, so the reference takes the file's.
    for values in model.parameters():
        values.data = values.data.half().double() if values.ndim == 2 else values.data
    assert kl(logits_of(model, IDS), converted(tmp_path, "f16")) <= 1e-7
    (tmp_path / "model.safetensors").unlink()


def test_micro_has_the_published_size():
    from atomic.models.pytorch.atomic import AtomicLM

    parameters = sum(values.numel() for values in AtomicLM(PRESETS["micro"]).parameters())
    assert round(parameters / 1e6, 1) == 6.6


@pytest.mark.parametrize(
    ("kind", "bound"), [("bf16", 1e-4), ("q8_0", 2e-3), ("q4_0", 0.1), ("q4_1", 0.1)]
)
def test_atomic_with_odd_sizes_biases_and_its_own_output(isa, kind, bound, tmp_path):
    config = replace(SMALL, bias=True, tie_word_embeddings=False)
    expected = logits_of(checkpoints.atomic_folder(tmp_path, config), IDS)
    assert (
        kl(expected, converted(tmp_path, kind)) <= bound < kl(expected, expected[::-1].copy()) / 5
    )


LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard_size": "40KB"},
        {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 1, "head_dim": 24, "intermediate_size": 77, "dtype": torch.float16},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
        {"rope_parameters": LLAMA_3},
    ],
    ids=["plain", "sharded", "biases", "odd", "linear", "llama3"],
)
def test_llama_against_transformers(changes, tmp_path):
    ids = tiny.ids(300)
    expected = logits_of(checkpoints.llama_folder(tmp_path, **changes), ids)
    np.testing.assert_allclose(converted(tmp_path, "f32", ids), expected, rtol=0, atol=0.01)
    assert kl(expected, converted(tmp_path, "f16", ids)) <= 1e-5
    assert kl(expected, converted(tmp_path, "q8_0", ids)) <= 2e-3


def test_rope_settings_in_the_older_spelling(tmp_path):
    expected = logits_of(checkpoints.llama_folder(tmp_path, rope_parameters=LLAMA_3), IDS)
    scaling = {key: value for key, value in LLAMA_3.items() if key != "rope_theta"}
    checkpoints.edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling=scaling
    )
    assert kl(expected, converted(tmp_path, "f32")) <= 1e-5

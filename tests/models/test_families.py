"""Each family three ways: its reference implementation, llama.cpp on our file, and our engine."""

import warnings

import gguf
import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert
from support import checkpoints, families, references
from support.references import IDS

TOLERANCE = 0.01  # of a logit; keys and values are rounded to F16


@pytest.fixture(scope="module", params=families.CONFIGS)
def reference(request, tmp_path_factory):
    return references.of(tmp_path_factory.mktemp(request.param), request.param)


def logits_of(path, **options):
    return atomic.load(path, threads=1, **options).session().feed(IDS, all_logits=True)


def agrees(actual, expected):
    return np.abs(actual - expected).max() < TOLERANCE


def test_logits_equal_the_references(reference, isa):
    np.testing.assert_allclose(logits_of(reference.gguf), reference.logits, rtol=0, atol=TOLERANCE)
    assert checkpoints.kl(reference.logits, logits_of(reference.gguf)) < 1e-5


@pytest.mark.slow
def test_every_tensor_matters(reference, tmp_path):
    """So the comparison above would notice any one that was dropped or taken for another."""
    original = reference.gguf.read_bytes()
    tensors = gguf.GGUFReader(reference.gguf).tensors
    for index, tensor in enumerate(tensors):
        if tensor.name.startswith("blk.0.time_mix_v") and "value" not in tensor.name:
            continue  # placeholders
        twins = [
            t
            for t in tensors[index + 1 :]
            if t.n_bytes == tensor.n_bytes and not np.array_equal(t.data, tensor.data)
        ]
        blank = np.float32(tensor.name.startswith("rope_")).tobytes() * (tensor.n_bytes // 4)
        for replacement in [blank, *(twin.data.tobytes() for twin in twins[:1])]:
            changed = bytearray(original)
            changed[tensor.data_offset : tensor.data_offset + tensor.n_bytes] = replacement
            (tmp_path / "changed.gguf").unlink(missing_ok=True)
            (tmp_path / "changed.gguf").write_bytes(changed)
            assert not agrees(logits_of(tmp_path / "changed.gguf", pack=False), reference.logits), (
                tensor.name
            )


def test_verify_finds_the_reference(reference, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        assert convert(str(reference.source), tmp_path / "f16.gguf", "f16", verify=True).kl < 2e-3


@pytest.mark.peer
def test_llama_cpp_computes_the_same_from_our_file(reference, llama_logits):
    np.testing.assert_allclose(
        llama_logits(reference.gguf, IDS), reference.one_pass, rtol=0, atol=0.05
    )


@pytest.mark.peer
def test_mamba_2_with_groups_agrees_with_llama_cpp(llama_logits, tmp_path):
    """Not with transformers, whose norm ignores the groups."""
    path = families.write_random(tmp_path / "m.gguf", "mamba2", "f32", num_heads=4, n_groups=2)
    assert agrees(logits_of(path), llama_logits(path, IDS))


@pytest.mark.parametrize("context", [None, 128, 129])
def test_long_rope_takes_its_short_factors_for_a_short_text(tmp_path, context):
    reference = references.of(tmp_path, "phi3", original_max_position_embeddings=128)
    assert agrees(logits_of(reference.gguf, context=context), reference.one_pass)


def test_yarn_with_a_ramp_that_is_not_truncated(tmp_path):
    rope = families.YARN | {"truncate": False}
    plain, other = (
        references.of(tmp_path / name, "llama-yarn", **changes)
        for name, changes in (("plain", {}), ("other", {"rope_parameters": rope}))
    )
    assert agrees(logits_of(other.gguf), other.logits) and not agrees(plain.logits, other.logits)


@pytest.mark.parametrize("kind", ["mistral", "mixtral"])
def test_keys_that_a_config_leaves_out_are_those_of_transformers(kind, tmp_path):
    from transformers import AutoConfig

    changes = {"model_type": kind, "max_position_embeddings": 9000}
    theirs = AutoConfig.for_model(**families.CONFIGS["mixtral"] | changes)
    keys = gguf.GGUFReader(families.write_random(tmp_path / "m", "mixtral", **changes)).fields
    assert [
        keys[f"llama.{key}"].contents()
        for key in ("rope.freq_base", "attention.layer_norm_rms_epsilon", "context_length")
    ] == pytest.approx(
        [theirs.rope_parameters["rope_theta"], theirs.rms_norm_eps, theirs.sliding_window or 9000]
    )


def test_phi_3_slides_its_window(tmp_path):
    reference = references.of(tmp_path, "phi3", sliding_window=9)
    assert agrees(logits_of(reference.gguf), reference.logits)

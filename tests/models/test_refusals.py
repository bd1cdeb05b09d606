"""A model that a plan would compute wrongly is refused by name."""

import numpy as np
import pytest

import atomic
from support import families, tiny


def refusal(model, tmp_path):
    with pytest.raises(atomic.ModelError) as caught:
        list(atomic.load(model.write(tmp_path / "model.gguf")).generate("the", max_tokens=1))
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.rope.scaling.type", "ntk", "RoPE scaling 'ntk'"),
        ("llama.final_logit_softcapping", 30.0, "'llama.final_logit_softcapping' is not supported"),
        ("llama.logit_scale", 8.0, "'llama.logit_scale' is not supported"),
        ("llama.rope.scaling.alpha", 1000.0, "'llama.rope.scaling.alpha' is not supported"),
        ("prism.hadamard.version", 1, "'prism.hadamard.version' is not supported"),
        ("general.type", "adapter", "LoRA adapter"),
        ("general.type", "mmproj", "projector"),
        ("llama.attention.causal", False, "an encoder"),
        ("split.count", 3, "one of 3 parts"),
        ("tokenizer.ggml.pre", "kimi-k2", "pre-tokenizer 'kimi-k2'"),
        ("tokenizer.ggml.model", "plamo2", "tokenizer 'plamo2'"),
        ("tokenizer.ggml.merges", ["t h"], "merges do not fit"),
        ("tokenizer.ggml.eos_token_id", 262, "eos token, 262, is out of range"),
        ("tokenizer.ggml.token_type", [1], "1 token types"),
        ("llama.block_count", 1000, "'blk.2.attn_norm.weight' is missing"),
        ("llama.block_count", 1, "'blk.1.attn_norm.weight' has no place"),
        ("llama.block_count", "2", "holds str"),
        ("llama.rope.freq_base", [1.0, 2.0], "holds a list"),
        ("tokenizer.ggml.token_type", [1.5] * 262, "holds fractions"),
        ("llama.attention.head_count", 0, "out of range"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "out of range"),
        ("llama.rope.dimension_count", 18, "do not fit together"),
        ("llama.rope.dimension_count", 7, "rotating 7 channels"),
    ],
)
def test_llama_keys(tmp_path, key, value, cause):
    model = tiny.llama()
    model.keys[key] = value
    assert cause in refusal(model, tmp_path)


def test_heads_that_do_not_fit(tmp_path):
    assert "do not fit together" in refusal(tiny.llama(heads=6, kv_heads=4), tmp_path)
    assert "heads of 516 channels" in refusal(tiny.atomic(heads=1, head_dim=516), tmp_path)


def test_unknown_architecture_and_newer_format(tmp_path):
    model = tiny.atomic()
    model.keys["atomic.format_version"] = 3
    assert "version 3 is newer" in refusal(model, tmp_path)
    model.architecture = "t5"
    assert "architecture 't5'" in refusal(model, tmp_path)


def test_every_weight_must_be_there_in_its_shape(family, tmp_path):
    for name, values in tiny.FAMILIES[family](layers=1).tensors.items():
        model = tiny.FAMILIES[family](layers=1)
        model.tensors[name] = np.concatenate([values, values], axis=-1)
        assert f"{name!r} has shape" in refusal(model, tmp_path)
        if not name.endswith(".bias"):
            del model.tensors[name]
            assert f"{name!r} is missing" in refusal(model, tmp_path)


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_in_any_tensor_is_reported_not_sampled(isa, family, kind, value, tmp_path):
    for name in tiny.FAMILIES[family](layers=1).tensors:
        model = tiny.FAMILIES[family](layers=1)
        model.tensors[name].flat[3] = value
        path = model.write(tmp_path / f"{name}.gguf", kind)
        if value == np.inf and model.tensors[name].ndim == 2 and kind == "f32":
            continue  # an infinite score or gate can have a finite effect
        with pytest.raises(atomic.ModelError, match="NaN"):
            list(atomic.load(path).generate("the", max_tokens=1))


@pytest.mark.parametrize("sections", [[2, 1.0, 1], [-1, 2, 2], ["2"]])
def test_rotary_sections_that_a_file_cannot_hold(tmp_path, sections):
    with pytest.raises(atomic.ModelError, match="'mrope_section' is not a list of channel counts"):
        families.write_random(tmp_path / "m", "qwen35", rope_parameters={"mrope_section": sections})

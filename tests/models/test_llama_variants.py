"""SmolLM3, Mistral 3, and YaRN's magnitude in the words of each converter."""

import gguf
import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert
from support import families, references, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 2}


def agrees(path, reference):
    logits = atomic.load(path).session().feed(references.IDS, all_logits=True)
    return np.abs(logits - reference.logits).max() < 0.01


def with_scaling_keys(path, **scaling):
    """A copy of the file with these in place of our converter's `attn_factor`."""
    file = gguf.GGUFReader(path)
    copy = tiny.Blueprint(file.fields["general.architecture"].contents(), 0)
    copy.keys = {
        key: field.contents()
        for key, field in file.fields.items()
        if key.startswith(copy.architecture) and not key.endswith(".attn_factor")
    }
    copy.keys |= {f"{copy.architecture}.rope.scaling.{key}": x for key, x in scaling.items()}
    copy.tensors = {tensor.name: tensor.data for tensor in file.tensors}
    return copy.write(path.with_suffix(".copy"), "f32")


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({"attention_factor": 1.0}, {"yarn_attn_factor": 1.0}),
        ({"attention_factor": 1.4}, {"yarn_attn_factor": 1.4}),
        ({"attn_factor": 0.8782488562869419}, {"yarn_attn_factor": 0.8782488562869419}),
        ({"mscale": 1.0, "mscale_all_dim": 0.5}, {"yarn_log_multiplier": 0.5}),
        ({"mscale": 2.0}, {}),
        ({"extrapolation_factor": 1.0}, {"yarn_ext_factor": 1.0}),
    ],
)
def test_yarns_magnitude_is_that_of_transformers(config, keys, tmp_path):
    """`keys` are what llama.cpp's converter writes for `config`."""
    reference = references.of(tmp_path, "llama-yarn", rope_parameters=families.YARN | config)
    assert agrees(reference.gguf, reference)
    assert agrees(with_scaling_keys(reference.gguf, **keys), reference)


def test_yarn_that_extrapolates_otherwise_is_refused(tmp_path):
    path = families.write_random(tmp_path / "m.gguf", "llama-yarn", "f32")
    with pytest.raises(atomic.ModelError, match="yarn_ext_factor"):
        atomic.load(with_scaling_keys(path, yarn_ext_factor=0.5))


@pytest.mark.parametrize(
    ("text", "tied"),
    [(families.CONFIGS["mistral3"], True), (families.decoder("mistral", head_dim=32), False)],
)
def test_the_text_part_of_mistral_3(text, tied, tmp_path):
    config = {"text_config": text, "vision_config": VISION, "tie_word_embeddings": tied}
    reference = references.Reference(tmp_path, {"model_type": "mistral3", **config})
    assert agrees(reference.gguf, reference)
    assert convert(str(tmp_path), tmp_path / "f16.gguf", "f16", verify=True).kl < 2e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"no_rope_layers": [1, 0, 1, 0]}, "'no_rope_layers' other than every fourth"),
        ({"no_rope_layer_interval": 3}, "'no_rope_layers' other than every fourth"),
        ({"use_sliding_window": True}, "use_sliding_window = True"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding layers are not supported"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"model_type": "mistral3", "text_config": {"is_causal": False}}, "is_causal = False"),
    ],
)
def test_variants_are_refused_by_name(changes, cause, tmp_path):
    with pytest.raises(atomic.ModelError, match=cause):
        families.write_random(tmp_path / "m", "smollm3", **changes)

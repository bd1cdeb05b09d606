"""The settings by which the published LFM3, Nemotron-H, Falcon-H1 and gpt-oss models differ."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import atomic
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.models import plan_for
from atomic.store.gguf import GGUF
from bench.scripts import random_model
from support import checkpoints, families, references
from support.references import IDS

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
UNTRUNCATED = families.YARN | {"truncate": False}
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def logits_of(path):
    return atomic.load(path, threads=1).session().feed(IDS, all_logits=True)


def assert_agrees(path, expected):
    np.testing.assert_allclose(logits_of(path), expected, rtol=0, atol=0.01)


def experts_of(path):
    tensors = GGUF(path).tensors.items()
    return {n: (t.type.name, t.stored().tobytes()) for n, t in tensors if "exps.weight" in n}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "conv_bias": True}),
        ("nemotron_h", {"use_conv_bias": False, "mlp_bias": True, "use_bias": True}),
        ("falcon-h1", {"mamba_rms_norm": False, "tie_word_embeddings": True}),
        ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt-oss", {"rope_parameters": UNTRUNCATED}),
    ],
)
def test_a_variant_agrees_with_transformers(family, changes, tmp_path):
    reference = references.of(tmp_path, family, **changes)
    assert_agrees(reference.gguf, reference.logits)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "time_step_limit", [0.001, 10.0]),
        ("nemotron_h_moe", "moe_latent_size", 32),
        ("nemotron_h_moe", "n_group", 2),
        ("nemotron_h_moe", "norm_topk_prob", False),
        ("falcon-h1", "mamba_norm_before_gate", True),
        ("falcon-h1", "projectors_bias", True),
        ("falcon-h1", "ssm_multipliers", [1.0]),
        ("gpt-oss", "swiglu_limit", 10.0),
        ("gpt-oss", "swiglu_alpha", 1.0),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(family, key, value, tmp_path):
    with pytest.raises(atomic.ModelError, match=key):
        families.write_random(tmp_path / "m.gguf", family, **{key: value})


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("lfm3", {"layer_types": ["conv", "chunked", "full_attention"]}, "type 'chunked'"),
        ("nemotron_h", {"hybrid_override_pattern": "M*W"}, "type 'W'"),
        ("nemotron_h", {"hybrid_override_pattern": "M*"}, "does not list every layer"),
        ("gpt-oss", {"layer_types": ["conv", "full_attention"]}, "type 'conv'"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("qwen3moe", MXFP4, "already quantized"),
    ],
)
def test_unknown_layers_and_quantized_checkpoints_are_refused(family, changes, cause, tmp_path):
    with pytest.raises(atomic.ModelError, match=cause):
        families.write_random(tmp_path / "m.gguf", family, **changes)


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("nemotron_h_moe", "moe_latent_size", 32, "latent experts"),
        ("nemotron_h_moe", "expert_weights_norm", False, "not normalized"),
        ("nemotron_h_moe", "expert_group_count", 2, "expert_group_count"),
        ("nemotron_h_moe", "expert_used_count", 22, "routing to 22"),
        ("gpt-oss", "rope.freq_base_swa", 50.0, "RoPE base for sliding layers"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused(family, key, value, cause, tiny_file):
    file = GGUF(tiny_file(family))
    file.keys[f"{file.architecture}.{key}"] = value
    with pytest.raises(atomic.ModelError, match=cause):
        plan_for(file, pack=False)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint of gpt-oss in MXFP4, and its logits. Many of its units reach the clamp."""
    folder, random = tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    model = references.save(folder, families.CONFIGS["gpt-oss"])
    tensors = load_file(folder / "model.safetensors")
    for name, values in model.state_dict().items():
        if name.endswith("_proj"):
            count, cols, rows = values.shape
            codes = random.integers(16, size=(count, rows, cols // 32, 32), dtype=np.uint8)
            scales = random.integers(3, size=codes.shape[:3], dtype=np.uint8)
            scales += 124 if "gate_up" in name else 116
            floats = E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)
            values.copy_(torch.tensor(floats).reshape(count, rows, cols).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = torch.tensor(codes[..., ::2] | codes[..., 1::2] << 4)
            tensors[f"{name}_scales"] = torch.tensor(scales)
    save_file(tensors, folder / "model.safetensors")
    checkpoints.edit_json(folder / "config.json", **MXFP4)
    return folder, checkpoints.logits_of(model, IDS)


def test_mxfp4_experts_are_converted_without_loss(mxfp4, tmp_path):
    folder, expected = mxfp4
    assert convert(str(folder), tmp_path / "f32", "f32", verify=True).kl < 1e-5
    assert_agrees(tmp_path / "f32", expected)
    convert(str(folder), blocks := tmp_path / "f16", "f16")
    assert {kind for kind, _ in experts_of(blocks).values()} == {"MXFP4"}
    quantize(blocks, tmp_path / "q8_0", Request("q8_0"))
    assert experts_of(tmp_path / "q8_0") == experts_of(blocks)
    assert checkpoints.kl(expected, logits_of(blocks)) < 2e-3


def test_calibration_leaves_mxfp4_experts_alone_and_a_rotation_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("atomic.convert.quantize.texts._start_and_length", lambda _: ([], 48))
    source, out = families.write_random(tmp_path / "in", "gpt-oss", "f16", **MXFP4), tmp_path / "m"
    report = quantize(source, out, Request("q5_1", text="self", chunks=8, threads=1))
    assert experts_of(out) == experts_of(source) and report.divergence.kl < 0.01
    with pytest.raises(atomic.InputError, match="round its MXFP4 tensors a second time"):
        quantize(source, out, Request("q4_0", rotate=True))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda scales: scales.fill_(255), "holds NaN"), (torch.Tensor.float, "does not hold bytes")],
)
def test_damaged_mxfp4_scales_are_refused(mxfp4, damage, cause, tmp_path):
    tensors = load_file(mxfp4[0] / "model.safetensors")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    save_file(tensors | {name: damage(tensors[name].clone())}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((mxfp4[0] / "config.json").read_bytes())
    with pytest.raises(atomic.ModelError, match=f"{name}' {cause}"):
        convert(str(tmp_path), tmp_path / "m.gguf", "q8_0")


# Its converter knows only published tokenizers.
THEIR_CONVERTER = """
import json, pathlib, sys, gguf, conversion
for folder in map(pathlib.Path, sys.argv[1:]):
    config = json.loads((folder / "config.json").read_text())
    base = conversion.get_model_class(config["architectures"][0])
    class Model(base):
        model_arch = base.model_arch
        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")
    Model(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", hparams=config).write()
"""


@pytest.mark.slow
def test_files_from_llama_cpps_converter(mxfp4, tmp_path):
    source = os.environ.get("LLAMA_CPP_SOURCE") or pytest.skip("LLAMA_CPP_SOURCE is not set")
    names = "lfm3", "nemotron_h", "nemotron_h_moe", "falcon-h1"
    made = [references.of(tmp_path / name, name) for name in names]
    made.append(references.of(tmp_path / "gpt-oss", "gpt-oss", rope_parameters=UNTRUNCATED))
    dense = json.loads((path := tmp_path / "nemotron_h/config.json").read_text())
    del dense["layers_block_type"], dense["num_experts_per_tok"]  # as the published ones have it
    path.write_text(json.dumps(dense | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}))
    folders = [mxfp4[0], *(each.folder for each in made)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([source, f"{source}/gguf-py"])}
    subprocess.run([sys.executable, "-c", THEIR_CONVERTER, *folders], env=environment, check=True)
    for each in made:
        assert_agrees(each.folder / "theirs.gguf", each.logits)
    convert(str(mxfp4[0]), tmp_path / "ours.gguf", "q8_0")
    assert experts_of(tmp_path / "ours.gguf") == experts_of(mxfp4[0] / "theirs.gguf")


def test_a_slow_batch_still_gives_each_expert_a_tile_of_rows(tiny_file):
    dense, routed = (atomic.load(tiny_file(name), threads=1).engine for name in ("lfm2", "lfm2moe"))
    depths = [2**power for power in range(31)]
    assert all(dense.most_rows(depth) == dense.batch_rows(depth) for depth in depths)
    slow = [depth for depth in depths if 8 <= routed.batch_rows(depth) < 32]
    assert slow and {routed.most_rows(depth) for depth in slow} == {12 * 8 // 3}
    assert routed.most_rows(0) == 256 and routed.most_rows(2**40) == 1


@pytest.mark.parametrize("family", ["nemotron_h_moe", "gpt-oss"])
def test_a_model_of_repeated_rows_runs(family, tmp_path):
    config = families.CONFIGS[family] | (MXFP4 if family == "gpt-oss" else {})
    random_model.write(config, "q4_0", path := tmp_path / "m.gguf")
    assert {kind for kind, _ in experts_of(path).values()} == {
        "MXFP4" if "oss" in family else "Q4_0"
    }
    assert len(np.unique(logits_of(path)[-1])) > 200

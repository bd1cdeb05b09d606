"""Gemma 4's checkpoints as they are published, and the variants that are refused."""

import json
from array import array

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import atomic
from atomic.bench import roofline, workload
from atomic.convert import writer
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.plan import steps
from atomic.runtime import Feed, Sequence
from atomic.store.gguf import GGUF
from support import families, references, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
SMALL = families.CONFIGS["gemma4"]
UNIFIED = families.decoder(
    "gemma4_unified_text", attention_k_eq_v=True, num_global_key_value_heads=1, **families.GEMMA_4
)
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma4": {
        "text_config": SMALL | {"pad_token_id": 0},
        "vision_config": TOWER | {"intermediate_size": 32, "position_embedding_size": 8},
        "audio_config": TOWER,
    },
    "gemma4_unified": {
        "text_config": UNIFIED | {"pad_token_id": 0},
        "vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 8},
        "audio_config": {},
    },
}


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_part_of_a_multimodal_checkpoint(kind, tmp_path):
    reference = references.Reference(tmp_path, {"model_type": kind, **MULTIMODAL[kind]})
    logits = atomic.load(reference.gguf).session().feed(references.IDS, all_logits=True)
    np.testing.assert_allclose(logits, reference.logits, rtol=0, atol=0.01)
    assert convert(str(tmp_path), tmp_path / "f16.gguf", "f16", verify=True).kl < 2e-3


def test_older_checkpoints_and_a_table_in_pieces_give_the_same_file(tmp_path, monkeypatch):
    """They name the global heads' size outright, and hold keys' matrices that no layer uses."""
    reference = references.of(tmp_path, "gemma4")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"global_head_dim": 64}))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.3.self_attn.k_proj.weight"] = torch.ones(128, 64)
    save_file(tensors, tmp_path / "model.safetensors")
    monkeypatch.setattr(writer, "_WEIGHTS_AT_ONCE", 100 * 128)
    convert(str(tmp_path), tmp_path / "again.gguf", "f32")
    assert (tmp_path / "again.gguf").read_bytes() == reference.gguf.read_bytes()


def test_a_prompt_skips_the_layers_that_store_nothing(tiny_file):
    engine = atomic.load(tiny_file("gemma4"), threads=1).engine
    nanoseconds = np.zeros((len(engine.plan.steps), 4), np.int64)
    engine.profile(nanoseconds, 1)
    engine.run([Feed(Sequence(engine.plan), array("i", tiny.ids(30)), 0)])
    attends = [isinstance(step, steps.Attention) for step in engine.plan.steps]
    assert (nanoseconds[attends, 0] > 0).tolist() == [True, True, False, False]
    assert len(engine.plan.kv_layout.layers) == 2
    work = roofline.work_per_token(engine.plan, workload.Test("pp", 512, 0))
    assert 0.2 < work / engine.plan.token_work < 0.4


@pytest.mark.parametrize("asked", [Request("q8_0"), Request(bits=9, text="self", chunks=2)])
def test_quantizing_takes_the_per_layer_embeddings_too(asked, tmp_path):
    source = families.write_random(tmp_path / "in", "gemma4", "f16", max_position_embeddings=48)
    data = bytearray(source.read_bytes())
    for name, tensor in GGUF(source).tensors.items():
        if "attn_q_norm" in name:  # or random weights give scores that any rounding upsets
            np.frombuffer(data, "f", tensor.shape[0], tensor.offset)[:] /= 8
    source.write_bytes(data)
    report = quantize(source, tmp_path / "out", asked)
    tensors = GGUF(tmp_path / "out").tensors
    assert tensors["per_layer_token_embd.weight"].type.block > 1
    assert tensors["per_layer_token_embd.weight"].stored()[-32:].any()
    assert tensors["per_layer_model_proj.weight"].type.name == "F16"
    assert 0 < report.divergence.kl < 2e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ({"hidden_activation": "silu"}, "hidden_activation = 'silu'"),
        ({"attention_bias": True}, "attention_bias = True"),
        ({"num_kv_shared_layers": 3}, "no layer to share keys with"),
        ({"num_kv_shared_layers": -1}, "no layer to share keys with"),
        ({"per_layer_config": {"3": {"head_dim": 64}}}, "'per_layer_config' changes more"),
        ({"per_layer_config": {n: {"sliding_window": 4} for n in "13"}}, "'per_layer_config'"),
        ({"global_head_dim": 1024}, "1024 channels"),
        ({"model_type": "gemma4_assistant"}, "'backbone_hidden_size' is missing"),
    ],
)
def test_variants_are_refused_by_name(changes, cause, tmp_path):
    with pytest.raises(atomic.ModelError, match=cause):
        families.write_random(tmp_path / "m", "gemma4", **changes)

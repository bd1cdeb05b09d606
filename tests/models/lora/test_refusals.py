"""Adapters for another model, of another kind, or damaged."""

import numpy as np
import pytest

import atomic
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.errors import Notice
from support import adapters, tiny

UP = {f"model.layers.{layer}.mlp.up_proj": (160, 96) for layer in (0, 1)}
ONES = np.ones((4, 96), np.float32)


def refusal(path, lora):
    with pytest.raises(atomic.AtomicError) as caught:
        atomic.load(path, lora=lora)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ({"model.layers.0.mlp.up_proj": (160, 64)}, "is [160, 64] where [160, 96] is expected"),
        ({"model.layers.0.self_attn.q_proj": (100, 96)}, "q_proj' has other heads"),
        ({"model.layers.2.mlp.up_proj": (160, 96)}, "no matrix for 'model.layers.2.mlp.up_proj'"),
        ({"model.layers.0.mixer.in_proj": (160, 96)}, "no matrix for 'model.layers.0.mixer.in_"),
        ({"model.layers.0.mlp.up_proj": (160, 96)}, "it has 1 layers where 2 are expected"),
        ({"lm_head": (9, 96)}, "'output' is [9, 96] where"),
    ],
)
def test_an_adapter_for_another_model(tiny_file, tmp_path, shapes, reason):
    settings = {"base_model_name_or_path": "Org/Other", "target_modules": ["up_proj"]}
    line = refusal(tiny_file(), adapters.write_peft(tmp_path, shapes, **settings))
    assert reason in line and str(tiny_file()) in line and line.endswith("use it with 'Org/Other'")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ({"task_type": "TOKEN_CLS"}, "task_type = 'TOKEN_CLS'"),
        ({"alora_invocation_tokens": [1]}, "'alora_invocation_tokens' is not supported"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "'layer_replication' is not supported"),
        ({"trainable_token_indices": [0]}, "'trainable_token_indices' is not supported"),
        ({"use_novelty": True}, "'use_novelty' is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' may change the base's weights"),
        ({"r": 8}, "does not have rank 8"),
        ({"lora_alpha": "big"}, "'lora_alpha' is 'big'"),
        ({"lora_alpha": float("nan")}, "NaN or infinity"),
        ({"alpha_pattern": {"up_proj": None}}, "'up_proj' is missing"),
        ({"alpha_pattern": {"(": 1}}, "'(' is not a regular expression"),
        ({"extra": {"x.lora_A.weight": ONES}}, "'x.lora_B.weight' is missing"),
        ({"extra": {"model.norm.weight": ONES[0]}}, "whole tensor 'model.norm.weight'"),
        ({"extra": {"lm_head.base_layer.weight": ONES}}, "for another model or has new tokens"),
    ],
)
def test_peft_folders_that_cannot_run(tiny_file, tmp_path, settings, problem):
    assert problem in refusal(tiny_file(), adapters.write_peft(tmp_path, UP, **settings))


@pytest.mark.parametrize("kind", ["f16", "q4_0"])
def test_a_saved_table_must_be_the_models_own(tiny_file, tmp_path, kind):
    table, name = tiny.llama().tensors["token_embd.weight"], "model.embed_tokens.base_layer.weight"
    extra = {name: table.astype(np.float32)}
    assert atomic.load(
        tiny_file("llama", kind), lora=adapters.write_peft(tmp_path, UP, extra=extra)
    )
    extra[name][-1] = table[0]  # a new token, in a spare row
    lora = adapters.write_peft(tmp_path, UP, extra=extra)
    assert "has new tokens" in refusal(tiny_file("llama", kind), lora)


PAIR = {"blk.0.attn_q.weight.lora_a": ONES, "blk.0.attn_q.weight.lora_b": ONES.T.copy()}
NORM = {"output_norm.weight.lora_a": ONES[:1], "output_norm.weight.lora_b": ONES[:1, :1].copy()}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"architecture": "qwen2"}, "its architecture is 'qwen2', not 'llama'"),
        ({"adapter.type": "control"}, "type 'control' are not supported"),
        ({"adapter.alora.invocation_tokens": [1]}, "aLoRA"),
        ({"tensors": {}}, "changes nothing"),
        ({"tensors": {"a.weight.lora_a": ONES}}, "'a.weight.lora_b' is missing"),
        ({"tensors": dict.fromkeys(PAIR, ONES)}, "do not fit together"),
        ({"tensors": PAIR | {"output_norm.weight": ONES[0]}}, "whole tensor 'output_norm.weight'"),
        ({"tensors": NORM}, "'output_norm.weight' is not a matrix"),
    ],
)
def test_gguf_adapters_that_cannot_run(tiny_file, tmp_path, changes, problem):
    settings = {"architecture": "llama", "tensors": PAIR} | changes
    assert problem in refusal(tiny_file(), adapters.write_gguf(tmp_path / "a.gguf", **settings))


def test_what_is_no_adapter(tiny_file, tmp_path):
    path = tiny_file()
    assert "this is not an adapter" in refusal(path, path)
    assert "does not exist" in refusal(path, f"{tmp_path}/typo:2")
    assert "has no adapter_config.json" in refusal(path, tmp_path)
    assert "expected the path of a file" in refusal(path, 1)
    assert "scale must be a number" in refusal(path, (path, float("nan")))
    weights = adapters.write_peft(tmp_path, UP) / "adapter_model.safetensors"
    assert atomic.load(path, lora=weights)
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "truncated or damaged" in refusal(path, tmp_path)
    weights.rename(weights.with_suffix(".bin"))
    assert "is pickled" in refusal(path, tmp_path)


def test_a_calibrated_file_takes_no_adapter(tiny_file, tmp_path):
    request = Request(mix="q8_0", text="self", chunks=1, threads=1)
    quantize(tiny_file("llama", "f16"), tmp_path / "m.gguf", request, lambda *_: None)
    assert "rescaled" in refusal(tmp_path / "m.gguf", adapters.write_peft(tmp_path, UP))


def test_a_calibrated_file_with_no_mark_takes_no_adapter(tmp_path):
    model = tiny.llama()
    model.tensors = {k: v.astype("f2").astype("f4") for k, v in model.tensors.items()}
    adapter = adapters.write_peft(tmp_path, UP)
    atomic.load(plain := model.write(tmp_path / "a.gguf", "f16"), lora=adapter)
    request = Request(mix="q4_0", text="self", chunks=1, threads=1)
    quantize(plain, path := tmp_path / "m.gguf", request, lambda *_: None)
    path.write_bytes(path.read_bytes().replace(b"atomic.rescaled", b"atomic.whatever"))
    assert "rescaled" in refusal(path, adapter)


@pytest.mark.filterwarnings("error")
def test_a_base_of_the_same_shape_and_another_name_gets_a_note(tmp_path):
    (model := tiny.llama()).keys["general.name"] = "Smol 1.7B Instruct"
    path = model.write(tmp_path / "m.gguf")

    def load(base):
        atomic.load(path, lora=adapters.write_peft(tmp_path, UP, base_model_name_or_path=base))

    load("unsloth/smol-1.7b-instruct-bnb-4bit")
    with pytest.warns(Notice, match=r"trained on 'Org/Smol-1\.7B', and this model calls itself"):
        load("Org/Smol-1.7B")

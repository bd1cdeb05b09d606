"""Files as Ollama writes them compute what llama.cpp's do. The differences are from its source."""

import base64
import re

import numpy as np
import pytest

import atomic
from atomic.convert.conversion import convert
from atomic.convert.quantize.job import quantize
from atomic.convert.quantize.request import Request
from atomic.models import family_of
from atomic.store.gguf import GGUF
from support import adapters, families, tiny
from support.blueprints import blueprint_of

IDS = tiny.ids(40)


def logits_of(path, **options):
    return atomic.load(path, threads=1, **options).session().feed(IDS)


def renamed(values, names):
    for old, new in names.items():
        assert any(re.search(old, name) for name in values), old
        values = {re.sub(old, new, name): value for name, value in values.items()}
    return values


TOWERS = ("v.blk.0.attn_q.weight", "a.blk.0.ln1.weight", "mm.1.weight", "mtp.fc.weight")
# The architecture, new names of tensors and of keys, and changed keys.
DIFFERENCES = {
    "lfm2": ("lfm2", {"token_embd_norm": "output_norm"}, {}, {"lfm2.feed_forward_length": 12288}),
    "gpt-oss": (
        "gptoss",
        {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
        {
            r"^gpt-oss\.(expert_feed_forward_length|rope.scaling.type)": r"unused.\1",
            "^gpt-oss": "gptoss",
        },
        {},
    ),
    "mistral3": (
        "mistral3",
        {},
        {
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {},
    ),
    "gemma4-moe": ("gemma4", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}, {}),
    "nemotron_h": ("nemotron_h_omni", {}, {"^nemotron_h": "nemotron_h_omni"}, {}),
    "nemotron_h_moe": ("nemotron_h_omni", {}, {"^nemotron_h_moe": "nemotron_h_omni"}, {}),
}


@pytest.mark.parametrize("family", DIFFERENCES)
def test_other_names_and_keys(family, tiny_file, tmp_path):
    model = blueprint_of(usual := tiny_file(family, "f32"))
    model.architecture, tensors, keys, changes = DIFFERENCES[family]
    model.tensors, model.keys = renamed(model.tensors, tensors), renamed(model.keys, keys) | changes
    for name in TOWERS:
        model.vector(name, 8)
    theirs = model.write(tmp_path / "m.gguf")
    assert np.array_equal(logits_of(theirs), logits_of(usual))
    for path in (usual, theirs):  # which writes new names beside old keys
        quantize(path, tmp_path / f"8-{path.name}", Request("q8_0", threads=1), lambda *_: None)
    assert np.array_equal(*(logits_of(path) for path in tmp_path.glob("8-*")))


def test_mistral3_with_yarns_keys_or_without_scaling(tiny_file, tmp_path):
    def logits(**keys):
        model = blueprint_of(tiny_file("mistral3", "f32"))
        model.keys = {key: value for key, value in model.keys.items() if "yarn_" not in key}
        keys["original_context_length"] = 8192  # so that both ends of the ramp lie within a head
        model.keys |= {f"mistral3.rope.scaling.{key}": value for key, value in keys.items()}
        return logits_of(model.write(tmp_path / "m.gguf"))

    names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "mscale_all_dim": "log_multiplier"}
    for theirs, usual in names.items():
        expected = logits(**{f"yarn_{usual}": 4.0})
        assert np.array_equal(logits(**{theirs: 4.0}), expected)
        assert not np.array_equal(logits(), expected)
    assert np.array_equal(logits(type="default", factor=0.0), logits(type="none"))


def test_gemma4s_vocabulary_merges_by_rank_under_another_name(tiny_file, tmp_path):
    model = blueprint_of(tiny_file("gemma4", "f32"))
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "c", "ab", "bc", "\u2581"]
    model.keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": list(map(float, range(len(tokens)))),
        "tokenizer.ggml.token_type": [6] * 256 + [1] * 6,
        "tokenizer.ggml.merges": ["a b", "b c"],
        "tokenizer.ggml.bos_token_id": 0,
    }
    tokenizer = atomic.load(model.write(tmp_path / "m.gguf")).tokenizer
    assert [tokens[token] for token in tokenizer.encode("abc")] == ["ab", "c"]


def test_nemotron_takes_an_adapter_though_its_rows_are_not_paired(tiny_file, tmp_path):
    model = blueprint_of(usual := tiny_file("nemotron_h", "f32"))
    size, shapes = model.keys["nemotron_h.attention.key_length"], {}
    for letter in "qk":
        rows = model.tensors[name := f"blk.1.attn_{letter}.weight"]
        by_head = rows.reshape(-1, size // 2, 2, rows.shape[1])
        model.tensors[name] = by_head.swapaxes(1, 2).reshape(rows.shape)
        shapes[f"backbone.layers.1.mixer.{letter}_proj"] = rows.shape
    model.keys |= {k: v for k, v in tiny.llama().keys.items() if k.startswith("tokenizer.")}
    model.keys["tokenizer.ggml.scores"] = [0.0] * len(model.keys["tokenizer.ggml.tokens"])
    theirs, lora = model.write(tmp_path / "m.gguf"), adapters.write_peft(tmp_path, shapes)
    np.testing.assert_allclose(logits_of(theirs, lora=lora), logits_of(usual, lora=lora), atol=1e-3)
    lora = adapters.for_every_matrix(tmp_path / "a.gguf", atomic.load(usual).engine.plan)
    with pytest.raises(atomic.ModelError, match="in another order"):
        atomic.load(theirs, lora=lora)


def test_gpt_oss_with_gates_and_ups_in_turn_is_refused(tiny_file, tmp_path):
    model = blueprint_of(tiny_file("gpt-oss", "f32"))
    model.architecture, model.keys = "gptoss", renamed(model.keys, {"^gpt-oss": "gptoss"})
    model.tensors = renamed(model.tensors, {"ffn_gate_exps": "ffn_gate_up_exps"})
    with pytest.raises(atomic.ModelError, match="pull the model again"):
        atomic.load(model.write(tmp_path / "m.gguf"))


def test_qwen35_and_a_draft_layer(tiny_file, tmp_path):
    model = blueprint_of(tiny_file("qwen35", "f32"))
    model.tensors["blk.0.ssm_dt"] = model.tensors.pop("blk.0.ssm_dt.bias")
    model.keys |= {
        "qwen35.attention.head_count_kv": [0, 2, 2],
        "qwen35.block_count": 3,
        "qwen35.nextn_predict_layers": 1,
    }
    for name in ("v.patch_embed.weight", "mtp.fc.weight", "blk.2.nextn.enorm.weight"):
        model.vector(name, 8)
    assert (
        logits_of(model.write(tmp_path / "m.gguf")) == logits_of(tiny_file("qwen35", "f32"))
    ).all()


def test_gemma3(tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}}
    usual = families.write_random(
        tmp_path / "usual.gguf",
        "gemma3",
        "f32",
        rope_parameters=rope,
        max_position_embeddings=131_072,
    )
    model = blueprint_of(usual)
    model.keys = {k: v for k, v in model.keys.items() if ".rope." not in k and "epsilon" not in k}
    tokens = ["<start_of_turn>", "<end_of_turn>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["\u2581", *(f"<unused{i}>" for i in range(20))]
    model.keys |= {
        "gemma3.final_logit_softcapping": 30.0,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": [3, 3] + [6] * 256 + [1] * 21,
    }
    model.vector("v.patch_embedding.weight", 8)
    theirs = atomic.load(model.write(tmp_path / "theirs.gguf"))
    assert (theirs.session().feed(IDS) == logits_of(usual)).all()
    turns = zip(["system", "user", "assistant", "user"], ["Be kind", "a", "b", "c"], strict=True)
    ids, *_ = theirs.chat_format.prompt([{"role": role, "content": text} for role, text in turns])
    assert theirs.tokenizer.decode(ids) == (
        "<start_of_turn>user\nBe kind\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )


def test_embeddinggemma_under_gemma3s_name(tmp_path):
    from support import encoders

    convert(str(encoders.Saved(tmp_path, "gemma").folder), usual := tmp_path / "usual.gguf", "f32")
    model = blueprint_of(usual)
    model.keys["gemma-embedding.attention.sliding_window_pattern"] = 6  # which Ollama's go by
    expected = atomic.load(model.write(tmp_path / "six.gguf")).embed([IDS])
    del model.keys["gemma-embedding.attention.causal"]
    model.architecture, model.keys = "gemma3", renamed(model.keys, {"^gemma-embedding": "gemma3"})
    names = {"dense_2.w": "dense.0.w", "dense_3.w": "dense.1.w", "^output_norm": "norm"}
    model.tensors = renamed(model.tensors, names)
    assert np.array_equal(atomic.load(model.write(tmp_path / "m.gguf")).embed([IDS]), expected)


def test_a_character_map_in_base64(tmp_path):
    model, key = tiny.Blueprint("bert", 0), "tokenizer.ggml.precompiled_charsmap"
    model.keys[key] = list(base64.b64encode(bytes(range(256))).decode())
    family_of(file := GGUF(model.write(tmp_path / "m.gguf")))
    assert file.keys[key].tolist() == list(range(256))

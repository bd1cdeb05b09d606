"""Checkpoints as people hold them, and as they go wrong."""

import json
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers, pre_tokenizers, processors

import atomic
from atomic.convert import checkpoint
from atomic.convert.conversion import convert, convert_and_quantize
from atomic.convert.quantize.request import Request
from atomic.store.gguf import GGUF
from support import checkpoints
from support.checkpoints import edit_json


@pytest.fixture
def folder(tmp_path):
    checkpoints.atomic_folder(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def llama(tmp_path):
    checkpoints.llama_folder(tmp_path / "model", shard_size="100KB")
    return tmp_path / "model"


def converted(folder, kind="q8_0", source=None):
    convert(str(source or folder), folder.parent / "out.gguf", kind)
    return (folder.parent / "out.gguf").read_bytes()


def refusal(folder, kind="q8_0"):
    (folder.parent / "out.gguf").write_text("earlier")
    with pytest.raises(atomic.AtomicError) as caught:
        converted(folder, kind)
    assert sorted(path.name for path in folder.parent.iterdir()) == ["model", "out.gguf"]
    assert (folder.parent / "out.gguf").read_text() == "earlier"
    assert "\n" not in str(caught.value) and ".part" not in str(caught.value)
    return str(caught.value)


def take_weights(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def without(weights, name):
    return {key: values for key, values in weights.items() if key != name}


FORMS = {
    "best_model.pt": lambda w: w,
    "wrapped.pt": lambda w: {"model_state_dict": w, "step": 225, "loss": np.float64(0.5)},
    "compiled.pth": lambda w: {f"module._orig_mod.{k}": v for k, v in w.items()},
    "no-head.safetensors": lambda w: without(w, "lm_head.weight"),
    "head-only.safetensors": lambda w: without(w, "model.embeddings.weight"),
    "MODEL.SAFETENSORS": lambda w: {k: v[None, None] if ".mu_" in k else v for k, v in w.items()},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_weights_gives_the_same_file(folder, name):
    expected = converted(folder)
    (torch.save if ".pt" in name else save_file)(FORMS[name](take_weights(folder)), folder / name)
    assert converted(folder) == converted(folder, source=folder / name) == expected
    assert convert(str(folder), folder.parent / "out.gguf", "f32", verify=True).kl < 1e-8


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    expected = converted(folder)
    for name in ("config.json", "tokenizer.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1, ensure_ascii=False)
        (folder / name).unlink()
        (folder / name.title()).write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert converted(folder) == expected


def test_every_atomic_matrix_is_quantized_and_the_output_keeps_8_bits(folder):
    converted(folder, "q4_0")
    tensors = gguf.GGUFReader(folder.parent / "out.gguf").tensors
    kinds = {t.name: t.tensor_type.name for t in tensors if len(t.shape) == 2}
    assert kinds.pop("token_embd.weight") == "Q8_0"
    assert list(kinds.values()) == ["Q4_0"] * 18


def test_the_atomic_template_renders_the_last_question_alone(folder):
    converted(folder)
    model = atomic.load(folder.parent / "out.gguf")
    turns = [("system", "s"), ("user", "old"), ("assistant", "a"), ("user", " How\r\n\nfar? ")]
    ids, thinking, *_ = model.chat_format.prompt([{"role": r, "content": c} for r, c in turns])
    assert (model.tokenizer.decode(ids), thinking) == ("Question: How far?\n<think>\n", True)
    assert ids[-2] == 4


def test_verify_tells_types_apart(llama):
    exact, rough = (convert(str(llama), llama / "m.gguf", t, verify=True) for t in ("f32", "q4_0"))
    assert exact.kl < 1e-5 and exact.top1 > 0.98
    assert rough.kl > 1e-3 and rough.top1 < 0.95


def test_verify_with_a_bias_that_the_config_does_not_mention(folder):
    weights = take_weights(folder) | {"model.blocks.0.ffn.w_up.bias": torch.ones(56)}
    save_file(weights, folder / "model.safetensors")
    assert convert(str(folder), folder.parent / "out.gguf", "f32", verify=True).kl < 1e-8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w["model.ln_f.weight"].fill_(torch.nan), "'model.ln_f.weight' holds NaN"),
        (lambda w: w["model.blocks.1.ffn.w_up.weight"][3].fill_(torch.inf), "NaN or infinity"),
        (lambda w: w["model.blocks.1.ffn.w_up.weight"][3].fill_(1e9), "too large for Q8_0"),
        (lambda w: w.pop("model.blocks.1.glra.w_g.bias"), "'model.blocks.1.glra.w_g.bias' is miss"),
        (lambda w: w.update({"model.ln_f.weight": torch.ones(2, 20)}), "shape [2, 20] where [40]"),
        (lambda w: w.update({"model.ln_f.weight": torch.ones(40).int()}), "is I32"),
        (lambda w: w.update({"model.ln_f.bias": torch.ones(40)}), "'model.ln_f.bias' has no place"),
    ],
)
def test_bad_tensors(folder, change, cause):
    weights = take_weights(folder)
    change(weights)
    save_file(weights, folder / "model.safetensors")
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"", "is empty"),
        ("config.json", b'{"d_model": 4,', "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b'{"model_type": "t5"}', "model type 't5'"),
        ("config.json", b'{"vocab_size": "many"}', "'vocab_size' is 'many'"),
        ("config.json", b'{"vocab_size": %s}' % (b"9" * 5000), "not valid JSON"),
        ("tokenizer.json", b'{"vocab": {"<unk>": 0, "<eos>": "1"}}', "make it a whole number"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b'{"vocab": {"<unk>": 0, "<eos>": 300}}', "has id 300"),
        ("tokenizer.json", b'{"vocab": {"<unk>": 0, "<eos>": 0}}', "share id 0"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b"\xff" * 40, "truncated or damaged"),
    ],
)
def test_bad_files(folder, name, content, cause):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    assert cause in refusal(folder)


def test_a_truncated_weights_file(folder):
    os.truncate(folder / "model.safetensors", 50_000)
    assert "truncated or damaged" in refusal(folder)


def test_a_pickle_is_not_run(folder):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"model": take_weights(folder), "extra": Program()}, folder / "best_model.pt")
    assert "unsafe to load" in refusal(folder)
    assert not (folder / "ran").exists()


def test_several_candidates_are_not_guessed_among(folder):
    weights = take_weights(folder)
    for name in ("step_1.pt", "step_2.pt"):
        torch.save(weights, folder / name)
    assert "(step_1.pt, step_2.pt); name the one" in refusal(folder)


def test_what_the_engine_would_refuse_is_not_written(tmp_path):
    checkpoints.atomic_folder(tmp_path / "model", replace(checkpoints.SMALL, d_head=600))
    assert "heads of 600 channels" in refusal(tmp_path / "model")


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_no_file_of_the_checkpoint_is_written_over(llama, link):
    (llama / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/rag.jinja", "MERGES.TXT"):
        (llama / name).write_text("text")
    (llama / "tokenizer.model").write_text("text")
    for number, part in enumerate([path for path in llama.rglob("*") if path.is_file()]):
        before, output = part.read_bytes(), llama.parent / f"{number}.gguf" if link else part
        if link:
            link(part, output)
        with pytest.raises(atomic.InputError, match="part of the checkpoint"):
            convert(str(llama), output, "f16")
        assert part.read_bytes() == before
    for _ in range(2):
        convert(str(llama), llama / "model.gguf", "f16")


def test_a_lora_adapter_is_refused_by_name(folder):
    expected, low_rank = converted(folder), {"model.w_q.lora_A.weight": torch.ones(2, 2)}
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file(low_rank, folder / "adapter_model.safetensors")
    assert "LoRA adapter (adapter_config.json)" in refusal(folder)
    assert converted(folder, source=folder / "model.safetensors") == expected
    with pytest.raises(atomic.ModelError, match="LoRA adapter"):
        converted(folder, source=folder / "adapter_model.safetensors")
    save_file(take_weights(folder) | low_rank, folder / "both.safetensors")
    with pytest.raises(atomic.ModelError, match=r"LoRA adapter .*w_q\.lora_A"):
        converted(folder, source=folder / "both.safetensors")
    (folder / "config.json").unlink()
    assert "LoRA adapter" in refusal(folder)


@pytest.mark.parametrize("base", [[], ["config.json", "model.safetensors"]])
def test_an_adapter_on_the_hub_is_refused_before_any_download(base, tmp_path, monkeypatch):
    listing = ["adapter_config.json", "adapter_model.safetensors", *base]
    monkeypatch.setattr(checkpoint, "hub_listing", lambda name: (name, listing))
    monkeypatch.delattr(checkpoint, "hub_file")
    with pytest.raises(atomic.ModelError, match="owner/tuned holds a LoRA adapter"):
        convert("owner/tuned", tmp_path / "out.gguf", "f16")


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_written_as_llama_cpp_writes_them(llama, in_files):
    from transformers import PreTrainedTokenizerFast

    templates = {"default": "a{{ messages[0].content }}", "tool_use": "b", "my-rag": "c"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(llama / "tokenizer.json"))
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(llama, save_jinja_files=in_files)
    converted(llama)
    theirs = gguf.GGUFWriter(None, "llama")
    theirs.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])
    expected = {key: each.value for key, each in theirs.kv_data[0].items() if "template" in key}
    fields = gguf.GGUFReader(llama.parent / "out.gguf").fields
    ours = {key: field.contents() for key, field in fields.items() if "template" in key}
    names = "tokenizer.chat_templates"
    assert sorted(ours.pop(names)) == sorted(expected.pop(names)) == ["my_rag", "tool_use"]
    assert ours == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {"unheard_of": w}, "holds no state_dict"),
        (lambda w: {name: values.to("meta") for name, values in w.items()}, "has no data"),
    ],
)
def test_pickles_without_weights(folder, change, cause):
    torch.save(change(take_weights(folder)), folder / "best_model.pt")
    assert cause in refusal(folder)


def test_a_shard_or_the_index_stands_for_the_checkpoint(llama):
    for source in (next(llama.glob("*.safetensors")), next(llama.glob("*.index.json"))):
        assert converted(llama, source=source) == converted(llama)


def test_verify_says_when_transformers_refuses_the_checkpoint(llama):
    edit_json(llama / "config.json", pad_token_id=99999)
    with pytest.raises(atomic.ModelError, match=r"wrote .* but PyTorch cannot run"):
        convert(str(llama), llama / "m.gguf", "f16", verify=True)
    assert atomic.load(llama / "m.gguf")


def test_a_broken_chat_template_is_noted(llama):
    edit_json(llama / "tokenizer_config.json", chat_template="{% for")
    with pytest.warns(UserWarning, match="chat template failed"):
        converted(llama)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"merges": [["q", "z"]]}, "merge 'q z' makes no token"),
        ({"vocab": {}, "merges": []}, "vocabulary is empty"),
        ({"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ({"byte_fallback": True}, "SentencePiece"),
    ],
)
def test_bpe_models_that_would_not_work(llama, changes, cause):
    path = llama / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text())["model"] | changes)
    assert cause in refusal(llama)


def test_a_missing_shard(llama):
    shard = sorted(llama.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"lists {shard.name!r}, which is not beside it" in refusal(llama)


@pytest.mark.parametrize("name", ["\ud800", "a\0b", "", "a" * 5000], ids=range(4))
def test_a_shard_that_no_file_could_be_named(llama, name):
    edit_json(llama / "model.safetensors.index.json", weight_map={"lm_head.weight": name})
    assert "which is not beside it" in refusal(llama)


def test_a_loop_of_links_among_the_settings_does_no_harm(llama):
    expected = converted(llama)
    (llama / "loop.json").symlink_to("loop.json")
    assert converted(llama) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "RoPE scaling 'dynamic'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not"),
        ({"is_causal": False}, "is_causal = False"),
        ({"partial_rotary_factor": 0.5, "rope_parameters": None}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_key_value_heads": 4}, "k_proj.weight' has shape"),
    ],
)
def test_llama_variants_that_would_be_computed_wrongly(llama, changes, cause):
    edit_json(llama / "config.json", **changes)
    assert cause in refusal(llama)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "pre-tokenizer (Metaspace)"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "(ByteLevel)"),
        ("normalizer", normalizers.NFKC(), "normalizer 'NFKC'"),
    ],
)
def test_tokenizers_that_would_cut_text_otherwise(llama, part, value, cause):
    tokenizer = checkpoints.bpe_tokenizer()
    setattr(tokenizer, part, value)
    tokenizer.save(str(llama / "tokenizer.json"))
    assert cause in refusal(llama)


def test_bos_endings_and_the_template_file(llama):
    tokenizer = checkpoints.bpe_tokenizer()
    with_bos = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), with_bos])
    tokenizer.save(str(llama / "tokenizer.json"))
    edit_json(llama / "generation_config.json", eos_token_id=[1, 7, 8, 9])
    (llama / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ messages[0].content }}")
    converted(llama)
    model = atomic.load(llama.parent / "out.gguf")
    ids, *_ = model.chat_format.prompt([{"role": "user", "content": "b"}])
    assert ids == tokenizer.encode("a\nb").ids and ids[0] == 0
    assert model.tokenizer.vocabulary.endings == {1, 7, 8, 9}


def test_without_a_tokenizer_the_model_takes_ids(llama):
    (llama / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="has no tokenizer"):
        converted(llama)
    model = atomic.load(llama.parent / "out.gguf")
    assert model.session().feed([1]).shape == (509,)
    with pytest.raises(atomic.ModelError, match="no tokenizer"):
        model.generate("a")


@pytest.mark.parametrize(
    ("name", "given", "key"),
    [
        ("tokenizer.json", {"normalizes_questions": True}, "atomic.normalizes_questions"),
        ("generation_config.json", {"decline_below": 0.75}, "general.sampling.decline_below"),
    ],
)
def test_how_a_model_answers_is_kept_under_version_2(folder, name, given, key):
    output = folder.parent / "out.gguf"
    (folder / "generation_config.json").write_text("{}")
    converted(folder)
    assert GGUF(output).keys["atomic.format_version"] == 1 and key not in GGUF(output).keys
    edit_json(folder / name, **given)
    convert_and_quantize(str(folder), output, Request("q4_0"), False, lambda *_: None)
    keys = GGUF(output).keys
    assert [keys["atomic.format_version"], keys[key]] == [2, *given.values()]


@pytest.mark.parametrize("value", [80, -0.1, "high", float("nan")])
def test_a_threshold_must_be_a_probability(folder, value):
    (folder / "generation_config.json").write_text(json.dumps({"decline_below": value}))
    assert "'decline_below' is" in refusal(folder)

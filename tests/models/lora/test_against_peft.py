"""Adapters that PEFT saved, and llama.cpp converted, against PEFT's own logits."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import atomic
from atomic.convert.conversion import convert
from support import checkpoints, families, references, tiny
from support.checkpoints import kl, logits_of

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = tiny.ids(30)
IN_TRANSFORMERS = [name for name in families.CONFIGS if name != "rwkv7"]


def tuned(model, folder, **settings):
    """Returns PEFT's logits, after a change to all that it would train."""
    from peft import LoraConfig, get_peft_model

    settings = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | settings
    before = logits_of(model, IDS)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**settings)).eval()
        torch.manual_seed(1)
        for values in model.parameters():
            if values.requires_grad:
                values.data += 0.06 * torch.randn_like(values)
        model.save_pretrained(folder)
    after = logits_of(model, IDS)
    assert kl(before, after) > 1e-3
    return after


def logits(path, **options):
    return atomic.load(path, threads=1, **options).session().feed(IDS, all_logits=True)


def merged(base, adapter, kind="f32"):
    convert(str(base), base / "merged.gguf", kind, lora=adapter)
    return logits(base / "merged.gguf")


def saved(tmp_path, family, **changes):
    model = references.save(tmp_path / "base", families.CONFIGS[family] | changes)
    convert(str(tmp_path / "base"), tmp_path / "base.gguf", "f32")
    return model


def linear_layers(model):
    """PEFT refuses some of Mamba's, since transformers reads their weights directly."""
    names = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    if not (
        mixers := {name for name in names if name.endswith(("mixer.in_proj", "mamba.in_proj"))}
    ):
        return "all-linear"
    unused = {name.replace("in_proj", part) for name in mixers for part in ("out_proj", "dt_proj")}
    return sorted(names - unused - {"lm_head"})


@pytest.mark.parametrize("family", families.slow_but(IN_TRANSFORMERS, "mixtral", "qwen35"))
def test_every_linear_layer_of_every_family(family, tmp_path):
    model = saved(tmp_path, family)
    stacks = {name.rpartition(".")[2] for name, _ in model.named_parameters() if "experts." in name}
    stacks = [f"experts.{name}" for name in stacks if name.endswith("proj")]
    targets = {"target_modules": linear_layers(model), "target_parameters": stacks or None}
    expected = tuned(model, tmp_path / "lora", **targets)
    if family != "falcon-h1":  # which test_running.py sees refused
        assert kl(expected, logits(tmp_path / "base.gguf", lora=tmp_path / "lora")) < 1e-5
    assert kl(expected, merged(tmp_path / "base", tmp_path / "lora")) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "nomic", "gemma", "qwen3"])
def test_encoders(kind, tmp_path):
    from peft import LoraConfig, get_peft_model

    from support import encoders

    base = encoders.Saved(tmp_path, kind)
    convert(str(base.folder), tmp_path / "base.gguf", "f32")
    before = base.vector(IDS)
    targets = r".*(_proj|query|key|value|(te|ut)\.dense|word_embeddings|embed_tokens)"
    base.model = get_peft_model(base.model, LoraConfig(target_modules=targets))
    for name, values in base.model.named_parameters():
        values.data += 0.06 * torch.randn_like(values) * ("lora_" in name)
    base.model.eval().save_pretrained(tmp_path / "lora")
    convert(str(base.folder), tmp_path / "merged.gguf", "f32", lora=tmp_path / "lora")
    expected = base.vector(IDS)
    for path, lora in (("base.gguf", tmp_path / "lora"), ("merged.gguf", None)):
        found = atomic.load(tmp_path / path, threads=2, lora=lora).embed([IDS] * 40)
        assert np.abs(found - expected).max() < 0.01 * np.abs(before - expected).max()


def test_atomic_with_its_padded_columns(tmp_path):
    model = checkpoints.atomic_folder(tmp_path / "base")
    convert(str(tmp_path / "base"), tmp_path / "base.gguf", "f32")
    model.config = None  # PEFT expects that of transformers, or none
    expected = tuned(model, tmp_path / "lora", target_modules=r".*\.w_\w+")
    assert kl(expected, logits(tmp_path / "base.gguf", lora=tmp_path / "lora")) < 1e-5
    assert kl(expected, merged(tmp_path / "base", tmp_path / "lora")) < 1e-8


TABLES = ["embed_tokens", "lm_head", "q_proj"]
PATTERNS = {
    "rank_pattern": {"k_proj": 3, r"1\.mlp\..*": 9},
    "alpha_pattern": {"^model.*v_proj": 30},
}
SETTINGS = {
    "patterns": ("llama-yarn", {"use_rslora": True, **PATTERNS}),
    "tied": ("gemma3", {"target_modules": TABLES}),
    "untied": ("qwen2", {"target_modules": TABLES}),
    "table alone": ("qwen3", {"target_modules": TABLES[:1]}),
    "kept tied": ("qwen3", {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
    "one layer": ("qwen2", {"target_modules": ["v_proj"], "layers_to_transform": 0}),
    "one stack": ("qwen3moe", {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
}


@pytest.mark.parametrize("case", families.slow_but(SETTINGS, "patterns", "tied"))
def test_settings(case, tmp_path):
    family, settings = SETTINGS[case]
    expected = tuned(saved(tmp_path, family), tmp_path / "lora", **settings)
    assert kl(expected, logits(tmp_path / "base.gguf", lora=tmp_path / "lora")) < 1e-5
    assert kl(expected, merged(tmp_path / "base", tmp_path / "lora")) < 1e-5
    convert(str(tmp_path / "base"), tmp_path / "q8.gguf", "q8_0")
    rounding = kl(logits(tmp_path / "base.gguf"), logits(tmp_path / "q8.gguf"))
    assert kl(expected, logits(tmp_path / "q8.gguf", lora=tmp_path / "lora")) < 3 * rounding


ONLY_MERGED = {
    "use_dora": ("llama-yarn", {"use_dora": True}),
    "DoRA": ("gpt2", {"use_dora": True}),
    "modules_to_save": ("qwen3", {"modules_to_save": ["lm_head", "norm"]}),
    "embed_tokens": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "trained bias": ("qwen2", {"bias": "all"}),
}


@pytest.mark.parametrize("named", families.slow_but(ONLY_MERGED, "use_dora", "modules_to_save"))
def test_what_cannot_be_added_is_refused_and_merges(named, tmp_path):
    family, settings = ONLY_MERGED[named]
    expected = tuned(saved(tmp_path, family), tmp_path / "lora", **settings)
    with pytest.raises(atomic.ModelError, match=f"{named}.*atomic convert BASE --lora"):
        atomic.load(tmp_path / "base.gguf", lora=tmp_path / "lora")
    assert kl(expected, merged(tmp_path / "base", tmp_path / "lora")) < 1e-5


def test_a_folder_alone_is_merged_into_its_base_with_its_new_tokens(tmp_path):
    model = checkpoints.llama_folder(tmp_path / "base", vocab_size=500, tie_word_embeddings=True)
    convert(str(tmp_path / "base"), tmp_path / "base.gguf", "f32")
    model.resize_token_embeddings(501)
    expected = tuned(model, folder := tmp_path / "lora")
    (tokenizer := checkpoints.bpe_tokenizer()).add_special_tokens(["<new>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(atomic.ModelError, match="whole tensor"):
        atomic.load(tmp_path / "base.gguf", lora=folder)
    assert convert(str(folder), tmp_path / "m.gguf", "f32", verify=True).kl < 1e-6
    assert kl(expected, logits(tmp_path / "m.gguf")) < 1e-5
    found = atomic.load(tmp_path / "m.gguf").tokenizer.encode("<new>", special=True)
    assert found == [tokenizer.token_to_id("<new>")]


@pytest.mark.slow
def test_an_adapter_from_llama_cpps_converter(tmp_path):
    source = os.environ.get("LLAMA_CPP_SOURCE") or pytest.skip("LLAMA_CPP_SOURCE is not set")
    model = checkpoints.llama_folder(tmp_path / "base")
    convert(str(tmp_path / "base"), tmp_path / "base.gguf", "f32")
    targets = r".*(_proj|embed_tokens|lm_head)"
    expected = tuned(model, tmp_path / "lora", r=32, target_modules=targets)
    words = [f"{source}/convert_lora_to_gguf.py", "--base", "base", "--outtype", "bf16", "lora"]
    subprocess.run([sys.executable, *words, "--outfile", "a.gguf"], cwd=tmp_path, check=True)
    found = logits(tmp_path / "base.gguf", lora=tmp_path / "a.gguf")
    assert kl(expected, found) < 1e-4
    np.testing.assert_allclose(merged(tmp_path / "base", tmp_path / "a.gguf"), found, atol=0.02)

"""Translates the keys and tensor names of Ollama's files into llama.cpp's, in memory.

A translation may meet its own result: a plan can be written twice, and the quantizer writes the
new tensor names beside the old keys.
"""

import binascii
import re
from collections.abc import Callable

import numpy as np

from atomic.store.gguf import GGUF

# Ollama keeps vision and audio towers, their projectors and draft layers in the model's file.
NOT_FOR_TEXT = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
# Set where queries and keys keep the checkpoint's order of rows, and llama.cpp's files pair them.
UNPAIRED = "atomic.unpaired_rows"

_GEMMA_3_MARKS = {
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
}
# There is no system role: its text starts the first user turn.
_GEMMA_3_TEMPLATE = (
    "{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' -%}"
    "{%- for message in messages[1 if system else 0:] -%}"
    "{{ '<start_of_turn>' + message.role | replace('assistant', 'model') + '\\n' }}"
    "{{ (system if loop.first else '') + message.content | trim + '<end_of_turn>\\n' }}"
    "{%- endfor -%}{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def _rename_tensors(file: GGUF, names: dict[str, str]) -> None:
    """The keys of `names` are patterns for whole names. No tensor takes the place of another."""
    for pattern, template in names.items():
        matches = filter(None, map(re.compile(pattern).fullmatch, file.tensors))
        new = {found[0]: found.expand(template) for found in matches}
        if new and not file.tensors.keys() & new.values():
            file.tensors = {new.get(name, name): tensor for name, tensor in file.tensors.items()}


def _rename_keys(file: GGUF, names: dict[str, str]) -> None:
    for old, new in names.items():
        if (value := file.keys.pop(f"{file.architecture}.{old}", None)) is not None:
            file.keys.setdefault(f"{file.architecture}.{new}", value)


def _rename_architecture(file: GGUF, old: str, new: str) -> None:
    for key in [key for key in file.keys if key.startswith(f"{old}.")]:
        file.keys.setdefault(new + key.removeprefix(old), file.keys.pop(key))
    file.architecture = new


def _take_rows(file: GGUF, key: str, tensor: str) -> None:
    if tensor in file.tensors:
        file.keys[f"{file.architecture}.{key}"] = (1, *file.tensors[tensor].shape)[-2]


def _drop_tokens_of_images(file: GGUF) -> None:
    rows = (0, *file.tensor("token_embd.weight").shape)[-2]
    for name in ("tokens", "scores", "token_type"):
        if isinstance(values := file.keys.get(f"tokenizer.ggml.{name}"), list | np.ndarray):
            file.keys[f"tokenizer.ggml.{name}"] = values[:rows]


def _embedding_gemma(file: GGUF) -> None:
    if "gemma3.block_count" not in file.keys:
        return
    _rename_architecture(file, "gemma3", "gemma-embedding")
    file.keys.pop("gemma-embedding.attention.sliding_window_pattern", None)
    file.keys["gemma-embedding.attention.causal"] = False
    names = {r"dense\.0": "dense_2", r"dense\.1": "dense_3", "norm": "output_norm"}
    _rename_tensors(file, {rf"{old}\.weight": f"{new}.weight" for old, new in names.items()})
    file.keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    _drop_tokens_of_images(file)


def _gemma_3(file: GGUF) -> None:
    """Its files leave out what every published model has."""
    keys = file.keys
    if file.tensors.keys() & {"dense.0.weight", "dense_2.weight"}:
        _embedding_gemma(file)
        return
    is_marked = keys.keys() & _GEMMA_3_MARKS or any(n.startswith("v.") for n in file.tensors)
    if not is_marked and "gemma3.attention.layer_norm_rms_epsilon" in keys:
        return
    bases = {
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
    }
    _rename_keys(file, bases)
    usual = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "gemma3.rope.scaling.factor": 8.0 if file.count("gemma3.context_length") >= 2**17 else 1.0,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": _GEMMA_3_TEMPLATE,
    }
    file.keys = usual | keys
    file.keys.pop("gemma3.final_logit_softcapping", None)
    _drop_tokens_of_images(file)


def _gemma_4(file: GGUF) -> None:
    if file.single("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in file.keys:
        file.keys["tokenizer.ggml.model"] = "gemma4"
        file.keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    _rename_tensors(file, {r"(.*)\.ffn_gate_inp\.per_expert_scale": r"\1.ffn_down_exps.scale"})


def _gpt_oss(file: GGUF) -> None:
    if "gptoss.block_count" not in file.keys:
        return
    if "blk.0.ffn_gate_up_exps.weight" in file.tensors:  # with their rows in turn
        raise file.error("this is Ollama's first layout of gpt-oss; pull the model again")
    _rename_architecture(file, "gptoss", "gpt-oss")
    _take_rows(file, "expert_feed_forward_length", "blk.0.ffn_gate_exps.weight")
    file.keys.setdefault("gpt-oss.rope.scaling.type", "yarn")
    file.keys["tokenizer.ggml.pre"] = "gpt-4o"
    names = {
        r"(.*)\.attn_out\.(\w+)": r"\1.attn_output.\2",
        r"(.*\.attn_sinks)": r"\1.weight",
        r"(.*)\.ffn_norm\.weight": r"\1.post_attention_norm.weight",
    }
    _rename_tensors(file, names)


def _lfm2(file: GGUF) -> None:
    """The key has the width from before LFM2's rule of two thirds."""
    _rename_tensors(file, {r"output_norm\.weight": "token_embd_norm.weight"})
    if _has_needless_scores(file):
        file.keys["tokenizer.ggml.pre"] = "lfm2"
    if not isinstance(file.keys.get(f"{file.architecture}.feed_forward_length"), np.ndarray):
        _take_rows(file, "feed_forward_length", "blk.0.ffn_gate.weight")


def _mistral_3(file: GGUF) -> None:
    names = {f"rope.scaling.beta_{x}": f"rope.scaling.yarn_beta_{x}" for x in ("fast", "slow")}
    names["rope.scaling.mscale_all_dim"] = "rope.scaling.yarn_log_multiplier"
    _rename_keys(file, names | {"rope.scaling_beta": "attention.temperature_scale"})
    if file.single("mistral3.rope.scaling.type") in ("", "default"):
        del file.keys["mistral3.rope.scaling.type"]


def _has_needless_scores(file: GGUF) -> bool:
    """Of the converters, only Ollama's writes scores for a byte-level vocabulary."""
    return file.single("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.scores" in file.keys


def _nemotron_h(file: GGUF) -> None:
    if "nemotron_h_omni.block_count" in file.keys:
        has_experts = bool(file.single("nemotron_h_omni.expert_count"))
        _rename_architecture(file, "nemotron_h_omni", "nemotron_h" + "_moe" * has_experts)
    if latent := next((name for name in file.tensors if ".ffn_latent_in." in name), None):
        _take_rows(file, "moe_latent_size", latent)
    if _has_needless_scores(file):
        file.keys[UNPAIRED] = True


def _qwen_3_5(file: GGUF) -> None:
    _rename_tensors(file, {r"(.*\.ssm_dt)": r"\1.bias"})


def _bert(file: GGUF) -> None:
    if isinstance(letters := file.keys.get(_CHARACTER_MAP), list):
        try:
            file.keys[_CHARACTER_MAP] = np.frombuffer(binascii.a2b_base64("".join(letters)), "B")
        except ValueError:
            raise file.damaged(f"key {_CHARACTER_MAP!r} is not Base64") from None


_TRANSLATIONS: dict[str, Callable[[GGUF], None]] = {
    "bert": _bert,
    "gemma-embedding": _embedding_gemma,
    "gemma3": _gemma_3,
    "gemma4": _gemma_4,
    "mistral3": _mistral_3,
    **dict.fromkeys(("gptoss", "gpt-oss"), _gpt_oss),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen_3_5),
}


def translate(file: GGUF) -> None:
    """Leaves llama.cpp's own files as they are."""
    if translation := _TRANSLATIONS.get(file.architecture):
        translation(file)

"""Where the modules of transformers are in a GGUF file, and how their rows were reordered.

The weight maps say the same, but only given the config.json that a GGUF file does not come with.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from atomic.models.ollama import UNPAIRED
from atomic.models.weights.rope import pair_up
from atomic.models.weights.weight_map import Floats
from atomic.plan.lora import LowRank

_OUTSIDE_LAYERS = {
    "token_embd": r"(.*\.)?(embed_tokens|wte|embeddings?|word_embeddings|emb)",
    "output": "lm_head|head",
    "per_layer_token_embd": r"(.*\.)?embed_tokens_per_layer",
    "per_layer_model_proj": r"(.*\.)?per_layer_model_projection",
}
_LAYER = re.compile(r"(?:.*?\.)?(?:layers?|h|blocks)\.(\d{1,9})\.(.+)")
_MLP = r"(mlp|feed_forward|block_sparse_moe|mixer|ffn)\."
_FEED_FORWARD = {
    "gate": "gate_proj|w1|w_gate",
    "up": "up_proj|w3|w_up|c_fc",
    "down": "down_proj|w2|w_down|c_proj|output_linear",
    "gate_up": "gate_up_proj|input_linear",
}
# The first whose tensor the file has is meant.
_IN_LAYERS = [
    *((f"attn_{x}", rf"(self_attn|mixer)\.{x}_proj") for x in "qkv"),
    ("attn_qkv", r"self_attn\.qkv_proj|attn\.c_attn"),
    ("attn_output", r"self_attn\.o(ut)?_proj|mixer\.o_proj|attn\.c_proj"),
    ("attn_gate", r"self_attn\.g(ate)?_proj"),
    ("ffn_gate_inp", rf"{_MLP}(gate|router(\.layer)?)|router\.proj"),
    ("ffn_gate_inp_shexp", rf"{_MLP}shared_expert_gate"),
    *(
        (f"ffn_{part}{ending}", f"{module}({names})")
        for part, names in _FEED_FORWARD.items()
        for ending, module in (
            ("_exps", rf"({_MLP})?experts\.(\d{{1,9}}\.)?"),
            ("_shexp", rf"({_MLP}shared_experts?|shared_mlp)\."),
            ("", rf"({_MLP}|shared_mlp\.)"),
        )
    ),
    *((f"ssm_{x}", rf"(mixer|mamba)\.{x}_proj") for x in ("in", "x", "dt", "out")),
    *((f"shortconv.{x}_proj", rf"conv\.{x}_proj") for x in ("in", "out")),
    ("attn_qkv", r"linear_attn\.in_proj_qkv"),
    ("attn_gate", r"linear_attn\.in_proj_z"),
    ("ssm_alpha", r"linear_attn\.in_proj_a"),
    ("ssm_beta", r"linear_attn\.in_proj_b"),
    ("ssm_out", r"linear_attn\.out_proj"),
    *((f"glra_{x}", rf"glra\.w_{x}") for x in "qkv"),
    ("glra_decay", r"glra\.w_g"),
    ("glra_gate", r"glra\.w_r"),
    ("glra_output", r"glra\.w_o"),
    *(
        (f"time_mix_{x}", rf"att\.{x}|attn\.{x[0]}_proj")
        for x in ("receptance", "key", "value", "output")
    ),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    *((f"attn_{x[0]}", rf"attention\.self\.{x}") for x in ("query", "key", "value")),
    ("attn_qkv", r"attn\.Wqkv"),
    ("attn_output", r"attention\.output\.dense|attn\.out_proj"),
    ("ffn_gate", r"mlp\.fc12"),
    ("ffn_up", r"intermediate\.dense|mlp\.fc11"),
    ("ffn_down", r"output\.dense|mlp\.fc2"),
    *((f"channel_mix_{x}", rf"ffn\.{x}") for x in ("key", "value")),
]

Keys = Mapping[str, Any]  # without the architecture's prefix
Reorder = Callable[[Keys, str, LowRank], LowRank]  # of the term of a tensor, such as "attn_q"


def tensors_of(module: str) -> list[str]:
    """Returns the tensors that a module may be, without `.weight`."""
    if not (layer := _LAYER.fullmatch(module)):
        return [name for name, pattern in _OUTSIDE_LAYERS.items() if re.fullmatch(pattern, module)]
    names = (name for name, pattern in _IN_LAYERS if re.fullmatch(pattern, layer[2]))
    return [f"blk.{int(layer[1])}.{name}" for name in names]


def is_table(tensor: str) -> bool:
    return tensors_of(tensor.removesuffix(".weight")) == ["token_embd"]


def expert_of(module: str) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", module)
    return int(found[1]) if found else None


def _rows(term: LowRank, reorder: Callable[[Floats], Floats]) -> LowRank:
    return term._replace(b=np.stack([reorder(rows) for rows in term.b]))


def _as_it_is(keys: Keys, name: str, term: LowRank) -> LowRank:
    return term


def _paired(keys: Keys, name: str, term: LowRank) -> LowRank:
    if name not in ("attn_q", "attn_k") or UNPAIRED in keys:
        return term
    heads = int(np.max(keys["attention.head_count"]))
    size = keys.get("attention.key_length") or keys["embedding_length"] // heads
    return _rows(term, lambda rows: pair_up(rows, len(rows) // size))


def _value_heads_in_turn(keys: Keys, name: str, term: LowRank) -> LowRank:
    key_heads = keys["ssm.group_count"]
    sharing = keys["ssm.time_step_rank"] // key_heads

    def in_turn(rows: Floats) -> Floats:
        return rows.reshape(key_heads, sharing, -1).swapaxes(0, 1).reshape(rows.shape)

    if name == "attn_qkv":
        start = 2 * key_heads * keys["ssm.state_size"]
        return _rows(term, lambda rows: np.concatenate([rows[:start], in_turn(rows[start:])]))
    if name == "ssm_out":
        return term._replace(a=in_turn(term.a[0].T).T[None])
    return _rows(term, in_turn) if name in ("attn_gate", "ssm_alpha", "ssm_beta") else term


def _gates_first(keys: Keys, name: str, term: LowRank) -> LowRank:
    if name != "ffn_gate_up_exps":
        return term
    return _rows(term, lambda rows: np.concatenate([rows[::2], rows[1::2]]))


_PAIRED = "llama mistral3 smollm3 granite granitehybrid granitemoe nemotron_h nemotron_h_moe"
_AS_THEY_ARE = (
    "atomic bert gemma-embedding gemma3 gemma4 gpt2 lfm2 lfm2moe lfm3 mamba mamba2 nomic-bert "
    "phi3 qwen2 qwen3 qwen3moe rwkv7"
)
# An architecture that is not here takes no PEFT folder, since its rows could be in any order.
# Falcon-H1's are multiplied by numbers that its files do not keep.
REORDER: dict[str, Reorder] = {
    **dict.fromkeys(_PAIRED.split(), _paired),
    **dict.fromkeys(_AS_THEY_ARE.split(), _as_it_is),
    **dict.fromkeys(("qwen35", "qwen35moe"), _value_heads_in_turn),
    "gpt-oss": _gates_first,
}

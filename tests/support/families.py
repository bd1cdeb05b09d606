"""A tiny configuration of each published family, in the words of its config.json."""

import warnings

import gguf
import pytest

from atomic.convert.conversion import convert
from atomic.convert.random_weights import RandomCheckpoint
from support import tiny

VOCABULARY = 272


def decoder(kind, **changes):
    return {
        "model_type": kind,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    } | changes


EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
HYBRID = GRANITE | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 9.0],
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}

NEMOTRON = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
FALCON = {
    "head_dim": 32,
    "mamba_d_ssm": 192,
    "mamba_n_heads": 4,
    "mamba_d_head": 48,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.7,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.8,
    "key_multiplier": 0.6,
    "ssm_in_multiplier": 1.3,
    "ssm_out_multiplier": 0.9,
    "ssm_multipliers": [0.5, 0.6, 0.8, 1.1, 0.7],
    "mlp_multipliers": [1.4, 0.75],
}
GEMMA_4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 20,
    "final_logit_softcapping": 5.0,
    "rope_parameters": GEMMA_ROPE
    | {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e3,
            "partial_rotary_factor": 0.25,
        }
    },
}
MINISTRAL_ROPE = YARN | {
    "original_max_position_embeddings": 16,
    "factor": 128.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}

CONFIGS = {
    "llama-yarn": decoder("llama", rope_parameters=YARN),
    "mixtral": decoder("mixtral", num_local_experts=4, num_experts_per_tok=2),
    "qwen2": decoder("qwen2"),
    "qwen3": decoder("qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3moe": decoder("qwen3_moe", head_dim=32, num_experts=8, **EXPERTS),
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 2048,
        "bos_token_id": 0,
        "eos_token_id": 1,
    },
    "qwen35": decoder("qwen3_5_text", **DELTA),
    "qwen35moe": decoder(
        "qwen3_5_moe_text", num_experts=8, shared_expert_intermediate_size=64, **DELTA, **EXPERTS
    ),
    "lfm2": decoder("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=32),
    "lfm2moe": decoder(
        "lfm2_moe",
        layer_types=["full_attention", "conv"],
        num_dense_layers=1,
        num_experts=8,
        **EXPERTS,
    ),
    "lfm3": decoder(
        "lfm3",
        num_hidden_layers=3,
        layer_types=["conv", "sliding_attention", "full_attention"],
        head_dim=32,
        sliding_window=20,
    ),
    "nemotron_h": decoder("nemotron_h", hybrid_override_pattern="M*-", **NEMOTRON),
    "nemotron_h_moe": decoder(
        "nemotron_h",
        hybrid_override_pattern="*EM",
        n_routed_experts=8,
        moe_shared_expert_intermediate_size=64,
        routed_scaling_factor=2.5,
        **NEMOTRON,
        **EXPERTS,
    ),
    "falcon-h1": decoder("falcon_h1", **FALCON),
    "gpt-oss": decoder(
        "gpt_oss",
        head_dim=32,
        sliding_window=20,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters=YARN,
    ),
    "mamba": decoder("mamba", intermediate_size=128, state_size=8, time_step_rank=6),
    "mamba2": decoder("mamba2", num_heads=2, head_dim=64, n_groups=1, state_size=16, chunk_size=16),
    "granite": decoder("granite", **GRANITE),
    "granitemoe": decoder("granitemoe", num_local_experts=4, num_experts_per_tok=2, **GRANITE),
    "granitehybrid": decoder("granitemoehybrid", num_local_experts=0, **HYBRID),
    "granitehybrid-moe": decoder(
        "granitemoehybrid", num_local_experts=4, num_experts_per_tok=2, **HYBRID
    ),
    "rwkv7": decoder(
        "rwkv7", hidden_size=128, head_dim=64, w_rank=32, a_rank=16, v_rank=8, g_rank=48
    ),
    "gemma3": decoder(
        "gemma3_text",
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=20,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters=GEMMA_ROPE,
    ),
    "gemma4": decoder(
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=VOCABULARY,
        **GEMMA_4,
    ),
    "gemma4-moe": decoder(
        "gemma4_text",
        layer_types=["sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=3,
        moe_intermediate_size=32,
        **GEMMA_4,
    ),
    "smollm3": decoder("smollm3", num_hidden_layers=4),
    "mistral3": decoder("ministral3", head_dim=32, rope_parameters=MINISTRAL_ROPE),
    "phi3": decoder("phi3", original_max_position_embeddings=32, rope_parameters=LONG_ROPE),
}


def slow_but(every, *quick):
    """Parameters, of which only the `quick` ones run outside `make check-full`."""
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in every]


def write_talking(path, family, template=tiny.CHATML, **changes):
    """A random model with `tiny.llama`'s tokenizer."""
    random = gguf.GGUFReader(write_random(path.with_suffix(".random"), family, **changes))
    blueprint = tiny.Blueprint(random.fields["general.architecture"].contents(), 0)
    for key, field in random.fields.items():
        if key.startswith(f"{blueprint.architecture}."):
            blueprint.keys[key] = field.contents()
    blueprint.keys |= {k: v for k, v in tiny.llama().keys.items() if k.startswith("tokenizer.")}
    blueprint.keys["tokenizer.chat_template"] = template
    spare = range(len(blueprint.keys["tokenizer.ggml.tokens"]), VOCABULARY)
    blueprint.keys["tokenizer.ggml.tokens"] += [f"w{token}" for token in spare]
    blueprint.keys["tokenizer.ggml.token_type"] += [1] * len(spare)
    for tensor in random.tensors:
        blueprint.tensors[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type)
    return blueprint.write(path)


def write_random(path, family, kind="q8_0", **changes):
    """Without PyTorch, so that the emulators can run it."""
    with warnings.catch_warnings(action="ignore"):  # that it has no tokenizer
        convert(RandomCheckpoint(family, CONFIGS[family] | changes), path, kind)
    return path

"""Checkpoints with random weights, in the shapes of published models, for benchmarks."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.settings import Settings
from atomic.convert.weights import Floats, Stored
from atomic.errors import ModelError

PREFIX = "random:"


def _decoder(kind: str, *sizes: int, **more: object) -> dict[str, Any]:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    usual = {"model_type": kind, "tie_word_embeddings": True, "max_position_embeddings": 131_072}
    return usual | dict(zip(names, sizes, strict=False)) | more


SHAPES = {
    "smollm2-135m": _decoder("llama", 30, 576, 1536, 49152, 9, 3),
    "smollm2-360m": _decoder("llama", 32, 960, 2560, 49152, 15, 5),
    "llama-3.2-1b": _decoder("llama", 16, 2048, 8192, 128_256, 32, 8),
    "llama-3.2-3b": _decoder("llama", 28, 3072, 8192, 128_256, 24, 8),
    "qwen2.5-0.5b": _decoder("qwen2", 24, 896, 4864, 151_936, 14, 2),
    "qwen3-0.6b": _decoder("qwen3", 28, 1024, 3072, 151_936, 16, 8, 128),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 48, 2048, 6144, 151_936, 32, 4, 128, tie_word_embeddings=False,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
    "qwen3.5-0.8b": _decoder(
        "qwen3_5", 24, 1024, 3584, 248_320, 8, 2, 256, linear_conv_kernel_dim=4,
        linear_num_key_heads=16, linear_num_value_heads=16,
        linear_key_head_dim=128, linear_value_head_dim=128,
    ),
    "lfm2-350m": _decoder(
        "lfm2", 16, 1024, 6656, 65536, 16, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "granite-4.0-h-350m": _decoder(
        "granitemoehybrid", 32, 768, 2048, 100_352, 12, 4, num_local_experts=0,
        shared_intermediate_size=2048, mamba_n_heads=48, mamba_d_state=128,
        layer_types=["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
    ),
    "mamba-130m": _decoder("mamba", 24, 768, 1536, 50280),
    "mamba2-130m": _decoder("mamba2", 24, 768, 1536, 50288, num_heads=24, n_groups=1),
    "rwkv7-0.1b": _decoder(
        "rwkv7", 12, 768, 3072, 65536, head_dim=64, w_rank=64, a_rank=64, v_rank=32, g_rank=128
    ),
    "gemma-3-1b": _decoder("gemma3_text", 26, 1152, 6912, 262_144, 4, 1, 256, sliding_window=512),
    "phi-3-mini": _decoder("phi3", 32, 3072, 8192, 32064, 32, 32, tie_word_embeddings=False),
    "gpt2": {
        "model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024,
        "vocab_size": 50257,
    },
    "gpt2-micro": {  # the width, depth and vocabulary of the next
        "model_type": "gpt2", "n_layer": 6, "n_embd": 256, "n_head": 8, "n_positions": 4608,
        "vocab_size": 4096,
    },
    "atomic-micro": {
        "model_type": "atomic", "n_layers": 6, "d_model": 256, "n_heads": 8, "d_head": 32,
        "d_ffn": 688, "vocab_size": 4096,
    },
}  # fmt: skip


class RandomCheckpoint(Checkpoint):
    """Makes up whatever tensor a recipe asks for. It has no tokenizer worth the name."""

    def __init__(self, name: str, config: dict[str, Any] | None = None) -> None:
        known = config or SHAPES.get(name.removeprefix(PREFIX).lower())
        if not known:
            raise ModelError(f"{name} is not a known shape; use one of {', '.join(SHAPES)}")
        self.name, self.folder = name, Path(name)
        self.config = Settings(known, self.folder)
        self.tensors, self.weight_files = {}, []

    def _listing(self) -> list[Path]:
        return []

    def settings(self, name: str, required: bool = True) -> Settings:
        if (name, self.config.values.get("model_type")) == ("tokenizer.json", "atomic"):
            return Settings({"vocab": {"<unk>": 0, "<eos>": 1}}, self.folder)  # the least it takes
        return super().settings(name, required)

    def stand_in(self, name: str, shape: tuple[int, ...]) -> Stored:
        def read() -> Floats:
            values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
            if len(shape) > 1 and shape[-1] > 1 and ".x_" not in name.replace(".x_proj", ""):
                values -= 0.5
                values *= (12 / shape[-1]) ** 0.5
            return values + 0.5 if len(shape) == 1 and name.endswith("weight") else values

        return Stored(shape, read)

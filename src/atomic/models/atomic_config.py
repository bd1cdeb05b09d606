"""The shape of an ATOMIC model, in the words of a checkpoint's config.json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AtomicConfig:
    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    d_head: int
    d_ffn: int
    bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True

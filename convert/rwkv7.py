"""RWKV-7 checkpoints as their makers publish them: a .pth file, with no config.json."""

import re
from collections.abc import Mapping
from typing import Any

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.recipe import Recipe
from atomic.convert.vocabulary import HuggingFaceTokenizer
from atomic.convert.weights import Stored

_RANKS = {"w": "decay", "a": "iclr", "v": "value_residual_mix", "g": "gate"}


def config_of(tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """What the shapes say; nothing, if they are not RWKV-7's."""

    def side(name: str, axis: int) -> int | None:
        return tensors[name].shape[axis] if name in tensors and tensors[name].shape else None

    if "blocks.0.att.r_k" not in tensors:
        return {}
    layers = sum(bool(re.fullmatch(r"blocks\.\d+\.att\.r_k", name)) for name in tensors)
    return {
        "model_type": "rwkv7",
        "num_hidden_layers": layers,
        "vocab_size": side("emb.weight", 0),
        "hidden_size": side("emb.weight", -1),
        "intermediate_size": side("blocks.0.ffn.key.weight", 0),
        "head_dim": side("blocks.0.att.r_k", -1),
        **{f"{letter}_rank": side(f"blocks.{layers - 1}.att.{letter}1", -1) for letter in _RANKS},
    }


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    config = checkpoint.config
    if "w_rank" not in config.values:
        raise config.error("only the makers' form of RWKV-7 converts; name their .pth file")
    width, hidden, size = (
        config.count(key) for key in ("hidden_size", "intermediate_size", "head_dim")
    )
    layers, vocabulary = config.count("num_hidden_layers"), config.count("vocab_size")
    ranks = {letter: config.count(f"{letter}_rank") for letter in _RANKS}
    recipe, tokenizer = Recipe(checkpoint, "rwkv7"), HuggingFaceTokenizer(checkpoint)
    recipe.model_keys(
        {
            "block_count": layers,
            "context_length": 2**20,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "vocab_size": vocabulary,
            "wkv.head_size": size,
            "attention.head_count": 0,
            "attention.layer_norm_epsilon": 1e-5,
            **{f"attention.{_RANKS[letter]}_lora_rank": rank for letter, rank in ranks.items()},
        }
    )

    def norm(name: str, source: str) -> None:
        for part in ("weight", "bias"):
            recipe.tensor(f"{name}.{part}", f"{source}.{part}", (width,))

    def time_mix(ours: str, theirs: str, is_first: bool) -> None:
        mixes = [f"{theirs}.x_{letter}" for letter in "rwkvag"]
        recipe.stack(f"{ours}_lerp_fused.weight", mixes, (6, 1, 1, width), "F32")
        for part in ("receptance", "key", "value", "output"):
            recipe.linear(f"{ours}_{part}", f"{theirs}.{part}", (width, width))
        for letter in ranks:
            # The first layer's values are not mixed, but llama.cpp wants copies of these there.
            taken = "a" if is_first and letter == "v" else letter
            source, rank = f"{theirs}.{taken}", ranks[taken]
            recipe.transposed(f"{ours}_{letter}1.weight", f"{source}1", (rank, width), "F16")
            recipe.transposed(f"{ours}_{letter}2.weight", f"{source}2", (width, rank), "F16")
            if letter != "g":
                recipe.tensor(f"{ours}_{letter}0.weight", f"{source}0", (width,))
        for part in ("k_k", "k_a"):
            recipe.tensor(f"{ours}_{part}.weight", f"{theirs}.{part}", (width,))
        recipe.tensor(f"{ours}_r_k.weight", f"{theirs}.r_k", (width // size, size))
        recipe.reshape_last(width)
        norm(f"{ours}_ln", f"{theirs}.ln_x")

    recipe.embeddings("emb.weight", (vocabulary, width), tied=False, head="head.weight")
    norm("token_embd_norm", "blocks.0.ln0")
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"blocks.{layer}"
        norm(f"{ours}.attn_norm", f"{theirs}.ln1")
        time_mix(f"{ours}.time_mix", f"{theirs}.att", layer == 0)
        norm(f"{ours}.attn_norm_2", f"{theirs}.ln2")
        recipe.tensor(f"{ours}.channel_mix_lerp_k.weight", f"{theirs}.ffn.x_k", (width,))
        recipe.linear(f"{ours}.channel_mix_key", f"{theirs}.ffn.key", (hidden, width))
        recipe.linear(f"{ours}.channel_mix_value", f"{theirs}.ffn.value", (width, hidden))
    norm("output_norm", "ln_out")
    recipe.refuse_leftovers(ignoring=tuple(f"blocks.0.att.v{part}" for part in "012"))
    recipe.keys |= tokenizer.keys(vocabulary)
    return recipe

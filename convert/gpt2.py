"""GPT-2 checkpoints."""

from atomic.convert.checkpoint import Checkpoint
from atomic.convert.recipe import Recipe
from atomic.convert.vocabulary import HuggingFaceTokenizer


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    config = checkpoint.config
    if (
        config.get("activation_function", str, "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh")
        or config.get("scale_attn_by_inverse_layer_idx", bool, False)
        or not config.get("scale_attn_weights", bool, True)
    ):
        raise config.error("its activation or attention scale is not GPT-2's; use a plain model")
    width, context, layers = (config.count(key) for key in ("n_embd", "n_positions", "n_layer"))
    hidden, vocabulary = config.count("n_inner", 4 * width), config.count("vocab_size")
    recipe, tokenizer = Recipe(checkpoint, "gpt2"), HuggingFaceTokenizer(checkpoint)
    recipe.model_keys(
        {
            "block_count": layers,
            "context_length": context,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "vocab_size": vocabulary,
            "attention.head_count": config.count("n_head"),
            "attention.layer_norm_epsilon": config.positive("layer_norm_epsilon", 1e-5),
        }
    )
    root = "" if "wte.weight" in recipe.tensors else "transformer."

    def norm(name: str, source: str) -> None:
        for part in ("weight", "bias"):
            recipe.tensor(f"{name}.{part}", f"{root}{source}.{part}", (width,))

    def linear(name: str, source: str, rows: int, cols: int) -> None:
        recipe.transposed(f"{name}.weight", f"{root}{source}.weight", (rows, cols))
        recipe.tensor(f"{name}.bias", f"{root}{source}.bias", (rows,))

    recipe.embeddings(
        f"{root}wte.weight", (vocabulary, width), config.get("tie_word_embeddings", bool, True)
    )
    recipe.tensor("position_embd.weight", f"{root}wpe.weight", (context, width), least="F32")
    for layer in range(layers):
        ours, theirs = f"blk.{layer}", f"h.{layer}"
        norm(f"{ours}.attn_norm", f"{theirs}.ln_1")
        linear(f"{ours}.attn_qkv", f"{theirs}.attn.c_attn", 3 * width, width)
        linear(f"{ours}.attn_output", f"{theirs}.attn.c_proj", width, width)
        norm(f"{ours}.ffn_norm", f"{theirs}.ln_2")
        linear(f"{ours}.ffn_up", f"{theirs}.mlp.c_fc", hidden, width)
        linear(f"{ours}.ffn_down", f"{theirs}.mlp.c_proj", width, hidden)
    norm("output_norm", "ln_f")
    recipe.refuse_leftovers(ignoring=(".attn.bias", ".attn.masked_bias"))  # the causal mask
    recipe.keys |= tokenizer.keys(vocabulary)
    return recipe

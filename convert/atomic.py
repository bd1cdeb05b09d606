"""ATOMIC checkpoints."""

from dataclasses import replace
from typing import TYPE_CHECKING

from atomic.convert import vocabulary
from atomic.convert.checkpoint import Checkpoint
from atomic.convert.recipe import Key, Recipe
from atomic.models.atomic import BRANCHES, FORMAT_VERSION
from atomic.models.atomic_config import AtomicConfig
from atomic.text.tokenizer import checked_text
from atomic.text.vocabulary import Kind

if TYPE_CHECKING:
    from atomic.convert.verify import Reference

# The last question alone, on one line: the model was trained on no more.
_CHAT_TEMPLATE = (
    "{%- set questions = messages | selectattr('role', 'eq', 'user') | list -%}"
    "{%- if not questions -%}{{ raise_exception('there is no user message') }}{%- endif -%}"
    "{{ 'Question: ' + (questions[-1].content.splitlines() | map('trim') | select | join(' ')) }}"
    "{{ '\\n<think>\\n' if add_generation_prompt else '\\n' }}"
)
_KINDS = {
    "<pad>": Kind.CONTROL,
    "<unk>": Kind.UNKNOWN,
    "<bos>": Kind.CONTROL,
    "<eos>": Kind.CONTROL,
}
_ROLES = {"padding": "<pad>", "unknown": "<unk>", "bos": "<bos>", "eos": "<eos>"}


def _config(checkpoint: Checkpoint) -> AtomicConfig:
    config = checkpoint.config
    return AtomicConfig(
        vocab_size=config.count("vocab_size"),
        d_model=config.count("d_model"),
        n_layers=config.count("n_layers"),
        n_heads=config.count("n_heads"),
        d_head=config.count("d_head"),
        d_ffn=config.count("d_ffn"),
        bias=config.get("bias", bool, AtomicConfig.bias),
        rms_norm_eps=config.positive("rms_norm_eps", AtomicConfig.rms_norm_eps),
        tie_word_embeddings=config.get("tie_word_embeddings", bool, True),
    )


def _tokenizer_keys(checkpoint: Checkpoint, size: int) -> dict[str, Key]:
    tokenizer = checkpoint.settings("tokenizer.json")
    ids = tokenizer.get("vocab", dict)
    special = tokenizer.get("special_tokens", list, [])
    byte_level = tokenizer.get("byte_level", bool, False)
    for needed in ("<unk>", "<eos>"):
        if needed not in ids:
            raise tokenizer.error(f"its vocabulary lacks {needed}; use the checkpoint's own file")
    tokens = [
        (token, text, _KINDS.get(text, Kind.USER_DEFINED if text in special else Kind.NORMAL))
        for text, token in ids.items()
    ]
    return {
        "tokenizer.ggml.model": "atomic-bytes" if byte_level else "atomic",
        **vocabulary.token_keys(tokenizer, tokens, size),
        **{f"tokenizer.ggml.{k}_token_id": ids[text] for k, text in _ROLES.items() if text in ids},
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": checked_text(
            tokenizer.get("chat_template", str, _CHAT_TEMPLATE), "the chat template"
        ),
    }


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    config = _config(checkpoint)
    width, inner, hidden = config.d_model, config.n_heads * config.d_head, config.d_ffn
    recipe = Recipe(checkpoint, "atomic")
    recipe.padded_columns = True
    recipe.model_keys(
        {
            "format_version": FORMAT_VERSION,
            "block_count": config.n_layers,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "attention.head_count": config.n_heads,
            "attention.key_length": config.d_head,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }
    )
    table = (config.vocab_size, width)
    recipe.embeddings("model.embeddings.weight", table, config.tie_word_embeddings)
    for layer in range(config.n_layers):
        ours, theirs = f"blk.{layer}", f"model.blocks.{layer}"
        recipe.tensor(f"{ours}.attn_norm.weight", f"{theirs}.ln_1.weight", (width,))
        for branch, letter in zip(BRANCHES, "qkvgr", strict=True):
            name, bias = f"{ours}.glra_{branch}", config.bias or letter in "gr"
            recipe.tensor(f"{name}.mu", f"{theirs}.glra.mu_{letter}", (width,))
            recipe.linear(name, f"{theirs}.glra.w_{letter}", (inner, width), bias)
        norm = f"{theirs}.glra.head_norm.weight"
        recipe.tensor(f"{ours}.glra_norm.weight", norm, (config.d_head,))
        recipe.linear(f"{ours}.glra_output", f"{theirs}.glra.w_o", (width, inner), config.bias)
        recipe.tensor(f"{ours}.ffn_norm.weight", f"{theirs}.ln_2.weight", (width,))
        recipe.tensor(f"{ours}.ffn.mu", f"{theirs}.ffn.mu_ffn", (width,))
        recipe.linear(f"{ours}.ffn_gate", f"{theirs}.ffn.w_gate", (hidden, width))
        recipe.linear(f"{ours}.ffn_up", f"{theirs}.ffn.w_up", (hidden, width))
        recipe.linear(f"{ours}.ffn_down", f"{theirs}.ffn.w_down", (width, hidden))
    recipe.tensor("output_norm.weight", "model.ln_f.weight", (width,))
    recipe.refuse_leftovers()
    recipe.keys |= _tokenizer_keys(checkpoint, config.vocab_size)
    if not checkpoint.settings("generation_config.json", required=False).get(
        "do_sample", bool, True
    ):
        recipe.keys["general.sampling.temp"] = 0.0
    return recipe


def reference_for(checkpoint: Checkpoint) -> "Reference":
    import torch

    from atomic.convert.torch_model import AtomicLM

    # Every layer gets a bias and the output a matrix of its own, to hold whatever is stored.
    model = AtomicLM(replace(_config(checkpoint), bias=True, tie_word_embeddings=False))
    stored, tables = dict(checkpoint.tensors), ("model.embeddings.weight", "lm_head.weight")
    for name in tables:
        stored.setdefault(name, next(stored[table] for table in tables if table in stored))
    for name, parameter in model.state_dict().items():
        if name in stored:
            parameter.copy_(torch.tensor(stored[name].read()).reshape(parameter.shape))
        else:
            parameter.zero_()
    return model

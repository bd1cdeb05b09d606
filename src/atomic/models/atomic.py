"""ATOMIC, by UnikAI Lab: token shift and gated linear recurrent attention, with no KV cache."""

from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from atomic.models.family import Family, ListTokens, Reference
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, Key, WeightMap
from atomic.plan import Linear, Plan, glra

_FORMAT_VERSION = 2
BRANCHES = ("q", "k", "v", "decay", "gate")

# The last question alone, on one line: the model was trained on no more.
_CHAT_TEMPLATE = (
    "{%- set questions = messages | selectattr('role', 'eq', 'user') | list -%}"
    "{%- if not questions -%}{{ raise_exception('there is no user message') }}{%- endif -%}"
    "{{ 'Question: ' + (questions[-1].content.splitlines() | map('trim') | select | join(' ')) }}"
    "{{ '\\n<think>\\n' if add_generation_prompt else '\\n' }}"
)
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
_KINDS = {"<pad>": _CONTROL, "<unk>": _UNKNOWN, "<bos>": _CONTROL, "<eos>": _CONTROL}
_ROLES = {"padding": "<pad>", "unknown": "<unk>", "bos": "<bos>", "eos": "<eos>"}


@dataclass(frozen=True)
class AtomicConfig:
    """The shape of a model, in the words of a checkpoint's config.json."""

    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    d_head: int
    d_ffn: int
    bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True


def write_plan(plan: Plan) -> None:
    file = plan.file
    if (version := file.count("atomic.format_version")) > _FORMAT_VERSION:
        raise file.error(f"ATOMIC format version {version} is newer than this release; upgrade it")
    width, hidden = plan.count("embedding_length"), plan.count("feed_forward_length")
    heads, head_dim = plan.count("attention.head_count"), plan.count("attention.key_length")
    plan.padded_columns = True
    plan.shape = {"width": width, "feed_forward": hidden, "heads": heads, "head_dim": head_dim}

    def mix(name: str) -> NDArray[np.float64]:
        mu = plan.arena.values(name, width).astype(np.float64)
        return 0.5 + 0.5 * np.tanh(mu / 2)  # the sigmoid, in a form that cannot overflow

    x = plan.embed(width)
    for _, block in plan.layers():
        n = plan.rmsnorm(x, f"{block}.attn_norm")
        shifted = plan.shift(n, [mix(f"{block}.glra_{branch}.mu") for branch in BRANCHES])
        projected = plan.project(
            *(
                Linear(source, f"{block}.glra_{branch}", heads * head_dim)
                for source, branch in zip(shifted, BRANCHES, strict=True)
            )
        )
        recalled = glra(plan, projected, heads, f"{block}.glra_norm", plan.epsilon)
        plan.add_projection(x, recalled, f"{block}.glra_output")

        n = plan.rmsnorm(x, f"{block}.ffn_norm")
        (f,) = plan.shift(n, [mix(f"{block}.ffn.mu")])
        plan.narrow(x, f)
        gated = plan.swiglu(f, f"{block}.ffn_gate", f"{block}.ffn_up", hidden)
        plan.add_projection(x, gated, f"{block}.ffn_down")

    plan.logits(plan.rmsnorm(x, "output_norm"))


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


def _tokenizer_keys(checkpoint: Checkpoint, list_tokens: ListTokens) -> dict[str, Key]:
    least = Config({"vocab": {"<unk>": 0, "<eos>": 1}}, checkpoint.folder)
    tokenizer = least if checkpoint.is_random else checkpoint.read_json("tokenizer.json")
    generation = checkpoint.read_json("generation_config.json", required=False)
    ids = tokenizer.get("vocab", dict)
    special = tokenizer.get("special_tokens", list, [])
    byte_level = tokenizer.get("byte_level", bool, False)
    for needed in ("<unk>", "<eos>"):
        if needed not in ids:
            raise tokenizer.error(f"its vocabulary lacks {needed}; use the checkpoint's own file")
    tokens = [
        (token, text, _KINDS.get(text, _USER_DEFINED if text in special else _NORMAL))
        for text, token in ids.items()
    ]
    return {
        "tokenizer.ggml.model": "atomic-bytes" if byte_level else "atomic",
        **list_tokens(tokenizer, tokens),
        **{f"tokenizer.ggml.{k}_token_id": ids[text] for k, text in _ROLES.items() if text in ids},
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tokenizer.get("chat_template", str, _CHAT_TEMPLATE),
        **({} if generation.get("do_sample", bool, True) else {"general.sampling.temp": 0.0}),
    }


def _answering_keys(checkpoint: Checkpoint) -> dict[str, Key]:
    """Returns the keys of version 2. A reader of version 1 would run without them, and be wrong."""
    tokenizer = checkpoint.read_json("tokenizer.json", required=False)
    generation = checkpoint.read_json("generation_config.json", required=False)
    if not 0 <= (threshold := generation.get("decline_below", float, 0.0)) <= 1:
        raise generation.error(f"'decline_below' is {threshold}; make it between 0 and 1")
    keys: dict[str, Key] = {
        "atomic.normalizes_questions": tokenizer.get("normalizes_questions", bool, False),
        "general.sampling.decline_below": threshold,
    }
    return {key: value for key, value in keys.items() if value}


def map_weights(checkpoint: Checkpoint) -> WeightMap:
    config = _config(checkpoint)
    width, inner, hidden = config.d_model, config.n_heads * config.d_head, config.d_ffn
    weights = WeightMap(checkpoint, "atomic")
    weights.padded_columns = True
    weights.keys |= (answering := _answering_keys(checkpoint))
    weights.model_keys(
        {
            "format_version": _FORMAT_VERSION if answering else 1,
            "block_count": config.n_layers,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "attention.head_count": config.n_heads,
            "attention.key_length": config.d_head,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }
    )
    table = (config.vocab_size, width)
    weights.embeddings("model.embeddings.weight", table, config.tie_word_embeddings)
    for layer in range(config.n_layers):
        ours, theirs = f"blk.{layer}", f"model.blocks.{layer}"
        weights.tensor(f"{ours}.attn_norm.weight", f"{theirs}.ln_1.weight", (width,))
        for branch, letter in zip(BRANCHES, "qkvgr", strict=True):
            name, bias = f"{ours}.glra_{branch}", config.bias or letter in "gr"
            weights.tensor(f"{name}.mu", f"{theirs}.glra.mu_{letter}", (width,))
            weights.linear(name, f"{theirs}.glra.w_{letter}", (inner, width), bias)
        norm = f"{theirs}.glra.head_norm.weight"
        weights.tensor(f"{ours}.glra_norm.weight", norm, (config.d_head,))
        weights.linear(f"{ours}.glra_output", f"{theirs}.glra.w_o", (width, inner), config.bias)
        weights.tensor(f"{ours}.ffn_norm.weight", f"{theirs}.ln_2.weight", (width,))
        weights.tensor(f"{ours}.ffn.mu", f"{theirs}.ffn.mu_ffn", (width,))
        weights.linear(f"{ours}.ffn_gate", f"{theirs}.ffn.w_gate", (hidden, width))
        weights.linear(f"{ours}.ffn_up", f"{theirs}.ffn.w_up", (hidden, width))
        weights.linear(f"{ours}.ffn_down", f"{theirs}.ffn.w_down", (width, hidden))
    weights.tensor("output_norm.weight", "model.ln_f.weight", (width,))
    return weights


def _reference(checkpoint: Checkpoint) -> Reference:
    import torch

    from atomic.models.pytorch.atomic import AtomicLM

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


_SHAPE = {"model_type": "atomic", **asdict(AtomicConfig(4096, 256, 6, 8, 32, 688))}

FAMILY = Family(
    write_plan,
    map_weights,
    model_types=("atomic",),
    shapes={"atomic-micro": _SHAPE},
    tokenizer_keys=_tokenizer_keys,
    reference=_reference,
    reference_packages=("torch",),
)

"""What sentence-transformers keeps beside a model: pooling, dense layers, prompts and a length."""

import json
from functools import cached_property
from typing import Any

from atomic.errors import ModelError
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, Stored, WeightMap
from atomic.plan import POOLING_TYPES
from atomic.store import files

_POOLINGS = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # as older versions spell them
_DENSE_NAMES = ("dense_2", "dense_3")  # llama.cpp's


def modules_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each module after the transformer."""
    if not (path := checkpoint.find("modules.json")):
        return []
    try:
        listed = json.loads(files.decode_text(files.read_model_part(path), path, "utf-8"))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); repair or replace it") from None
    modules = [
        (module.get("type", str).rpartition(".")[2], module.get("path", str))
        for module in Config({"modules": listed}, path).sections("modules")
    ]
    if modules[:1] != [("Transformer", "")]:
        raise ModelError(f"{path} does not start with this folder's transformer; use a plain model")
    return modules[1:]


def _pooling_type(config: Config) -> int:
    config.refuse_unless(include_prompt=True)
    flags = [key.partition("pooling_mode_")[2] for key, on in config.values.items() if on]
    modes = config.values.get("pooling_mode") or [_POOLING_FLAGS.get(f, f) for f in flags if f]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if (mode := mode or "mean") not in _POOLINGS:
        raise config.error(
            f"pooling by {mode!r:.60} is not supported; use a model with {', '.join(_POOLINGS)}"
        )
    return POOLING_TYPES[_POOLINGS[mode]]


def _add_dense(weights: WeightMap, name: str, folder: str) -> None:
    layer = weights.checkpoint.part(folder)
    config, own = layer.config, WeightMap(layer, weights.architecture)
    tanh, identity = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
    config.refuse_unless(activation_function=(identity, tanh), use_residual=False)
    rows, columns = config.count("out_features"), config.count("in_features")
    own.linear(name, "linear", (rows, columns), least="F16")
    own.refuse_leftovers()
    weights.entries += own.entries
    has_tanh = config.get("activation_function", str, tanh) == tanh
    weights.model_keys(
        {f"{name}_feat_in": columns, f"{name}_feat_out": rows, f"{name}_tanh": has_tanh}
    )


def add_length(weights: WeightMap) -> None:
    checkpoint = weights.checkpoint
    settings = checkpoint.read_json("sentence_bert_config.json", required=False)
    tokenizer = checkpoint.read_json("tokenizer_config.json", required=False)
    context = weights.keys[f"{weights.architecture}.context_length"]
    assert isinstance(context, int)
    # A tokenizer without a limit has 1e30.
    usual = min(context, tokenizer.get("model_max_length", int, context))
    length = min(context, settings.count("max_seq_length", usual))
    lowers = settings.get("do_lower_case", bool, False)
    weights.model_keys({"max_sequence_length": length, "lowercase": lowers})


def add_modules(weights: WeightMap) -> None:
    """For an embedding model. One that has no modules.json names no pooling."""
    checkpoint, modules = weights.checkpoint, modules_of(weights.checkpoint)
    kinds = [kind for kind, _ in modules]
    dense = [folder for kind, folder in modules if kind == "Dense"][: len(_DENSE_NAMES)]
    normalizes = kinds[-1:] == ["Normalize"]
    if kinds and kinds != ["Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]:
        raise ModelError(
            f"{checkpoint.folder}: the modules {', '.join(kinds):.200} are not supported; "
            "use a model with Pooling, at most two Dense, and perhaps Normalize"
        )
    if modules:
        weights.model_keys({"pooling_type": _pooling_type(checkpoint.part(modules[0][1]).config)})
    for name, folder in zip(_DENSE_NAMES, dense, strict=False):
        _add_dense(weights, name, folder)
    weights.model_keys({"normalize_embeddings": normalizes})
    add_length(weights)

    settings = checkpoint.read_json("config_sentence_transformers.json", required=False)
    prompts = settings.section("prompts")
    weights.model_keys({f"prompt.{name}": prompts.get(name, str, "") for name in prompts.values})
    if default := settings.get("default_prompt_name", str, ""):
        weights.model_keys({"default_prompt": prompts.get(default, str)})


class Backbone:
    """A decoder that was saved without its head, as the weight map of the whole one expects it."""

    def __init__(self, checkpoint: Checkpoint, **settings: object) -> None:
        self._checkpoint = checkpoint
        values = checkpoint.config.values | {"tie_word_embeddings": True} | settings
        self.config = Config(values, checkpoint.config.path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checkpoint, name)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {
            f"model.{name.removeprefix('model.')}": tensor
            for name, tensor in self._checkpoint.tensors.items()
            if name != "lm_head.weight"
        }

"""What a family's file declares, under the name `FAMILY`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import Checkpoint, Key, WeightMap
from atomic.plan import EncoderPlan, Plan

if TYPE_CHECKING:
    from torch import Tensor

Reference = Callable[["Tensor"], "Tensor"]  # ids [batch, time] to logits
# Checks the (id, text, GGUF token type) of a tokenizer's file, and returns their keys.
ListTokens = Callable[[Config, list[tuple[Any, str, int]]], dict[str, Key]]


class Family(NamedTuple):
    write_plan: Callable[[Plan], None] | None  # None if it only has `write_encoder`

    # For `atomic convert`.
    map_weights: Callable[[Checkpoint], WeightMap] | None = None
    model_types: tuple[str, ...] = ()  # of the config.json files that it converts
    shapes: Mapping[str, dict[str, Any]] = {}  # the config of each `random:NAME`
    # The config of a checkpoint that names no model type, or None if it is another family's.
    infer_config: Callable[[Checkpoint], dict[str, Any] | None] | None = None
    claims: Callable[[Config], bool] | None = None  # a config of another family's model type
    # By default, the tokenizer is one of Hugging Face's, and the reference is in transformers.
    tokenizer_keys: Callable[[Checkpoint, ListTokens], dict[str, Key]] | None = None
    reference: Callable[[Checkpoint], Reference] | None = None
    reference_packages: tuple[str, ...] = ("torch", "transformers")

    write_encoder: Callable[[EncoderPlan], None] | None = None  # to embed or to rerank
    is_draft_head: bool = False  # it runs only beside its model

    # For `atomic quantize`.
    can_rotate: bool = False  # only matrices, and the norms before them, read the residual stream
    unquantized: tuple[str, ...] = ()  # how the names of its delicate matrices end
    trained_type: str = (
        ""  # a quantized type that it was trained in, whose tensors stay as they are
    )

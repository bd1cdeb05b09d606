"""LoRA adapters: reads them, and finds the tensors of a model that they change."""

from atomic.models.lora.adapter import Adapter
from atomic.models.lora.fitting import Base, terms_for, warn_of_other_base
from atomic.models.lora.loading import RESCALED, apply, open_adapters
from atomic.models.lora.modules import is_table
from atomic.models.weights.weight_map import text_name

__all__ = [
    "RESCALED",
    "Adapter",
    "Base",
    "apply",
    "is_table",
    "open_adapters",
    "terms_for",
    "text_name",
    "warn_of_other_base",
]

"""The model families, a file each, and their registry. docs/extending.md shows how to add one."""

from atomic.models.family import Family, Reference
from atomic.models.registry import all_families, family_of, plan_for, task_of
from atomic.models.weights.config import Config
from atomic.models.weights.weight_map import (
    Bytes,
    Checkpoint,
    Entry,
    Floats,
    Key,
    Stored,
    Table,
    WeightMap,
)

__all__ = [
    "Bytes",
    "Checkpoint",
    "Config",
    "Entry",
    "Family",
    "Floats",
    "Key",
    "Reference",
    "Stored",
    "Table",
    "WeightMap",
    "all_families",
    "atomic",
    "drafter",
    "family_of",
    "gemma4_assistant",
    "lora",
    "nextn",
    "plan_for",
    "pytorch",
    "task_of",
    "tensor_files",
]

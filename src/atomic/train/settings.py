"""What a run is asked to do: presets, recipes and their settings. Needs no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Shape(NamedTuple):
    vocab_size: int  # at most; a small text gives fewer tokens
    d_model: int
    n_layers: int
    n_heads: int
    d_head: int
    d_ffn: int


PRESETS = {
    "nano": Shape(2048, 128, 4, 4, 32, 344),
    "micro": Shape(4096, 256, 6, 8, 32, 688),
    "reasoning": Shape(4096, 384, 8, 8, 48, 1024),
    "base": Shape(8192, 768, 12, 12, 64, 2048),
}
QAT_TYPES = {"q4_0": "q4_0", "ternary": "tq2_0"}  # of the GGUF file
TASKS = ("reasoning", "published", "mqar")


@dataclass(frozen=True)
class TrainingConfig:
    shape: Shape = PRESETS["nano"]
    task: str = "reasoning"  # beside data files, the one to replay
    seed: int = 0
    batch_tokens: int = 4096
    context: int = 512  # the longest sequence taken from data files
    encoding: str | None = None  # of those files
    teacher_weight: float = 0.5
    qat: str | None = None
    new_vocabulary: bool = False  # in place of the start's
    hold_out: float | None = None  # the share of the data files; None goes by their size
    replay: float | None = None  # the task's share of the tokens; None goes by the start
    # A resumed run may change these.
    steps: int | None = None
    seconds: float | None = None
    learning_rate: float = 5e-3
    precision: str = "auto"
    checkpoint_seconds: float = 60


DEFAULT_STEPS = 2000

# The defaults of a run that teaches a trained model the examples in data files.
FINE_TUNING: dict[str, Any] = {"learning_rate": 1e-3, "batch_tokens": 2048}
FINE_TUNING_EPOCHS, FEWEST_FINE_TUNING_STEPS = 10, 100
DEFAULT_REPLAY = 0.5

RECIPES: dict[str, dict[str, Any]] = {
    "bundled": {
        "shape": Shape(4096, 128, 6, 2, 64, 320),
        "steps": 12_000,
        "learning_rate": 3e-3,
        "batch_tokens": 6144,
    },
    "quick": {"shape": Shape(1024, 128, 4, 2, 64, 256), "task": "published", "seconds": 740},
    "mqar": {"shape": Shape(2048, 128, 2, 1, 128, 64), "task": "mqar", "steps": 1500},
}

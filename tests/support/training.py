"""Training runs small enough for a test."""

from atomic.train.run import Listener, train
from atomic.train.settings import Shape, TrainingConfig

SHAPE = Shape(vocab_size=400, d_model=32, n_layers=2, n_heads=2, d_head=16, d_ffn=24)
TEXT = (
    "".join(f"The {a} is near the {b}.\n" for a in ("cat", "dog", "hen") for b in ("barn", "pond"))
    * 9
)


def run(
    folder, data=TEXT, threads=2, teacher=None, on_step=lambda _: None, notes=None, start=None,
    **settings,
):  # fmt: skip
    """Trains in folder/out on the text of a data file, or on a built-in task if that is None."""
    folder.mkdir(exist_ok=True)
    files = [] if data is None else [folder / "data"]
    for file in files:
        file.write_text(data)
    usual = {"shape": SHAPE, "context": 64, "batch_tokens": 1024, "precision": "f32"}
    listener = Listener(([] if notes is None else notes).append, on_step)
    settings = TrainingConfig(**usual | settings)
    return train(folder / "out", settings, listener, threads, files, teacher, "f32", start)

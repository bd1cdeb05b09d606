"""How far an encoder's results are from those of another file of the same model."""

import numpy as np
from numpy.typing import NDArray

from atomic.convert import verify
from atomic.model import Model


def _results(model: Model) -> NDArray[np.float32]:
    lines = [line for line in verify.TEXT.splitlines() if line]
    if model.task == "rerank":
        return model.rerank("How far does the cyclist go?", lines, truncate=True)
    if verify.has_tokenizer(model):
        return model.embed(lines, truncate=True, normalize=True)
    return model.embed([verify.sample_ids(model)], normalize=True)


def agreement(base: Model, other: Model) -> dict[str, float]:
    """Returns one figure under its name, for the worst of some sample texts."""
    expected, found = _results(base), _results(other)
    if base.task == "rerank":
        return {"largest_score_error": float(np.abs(expected - found).max())}
    return {"lowest_cosine": float((expected * found).sum(1).min())}

"""How far one model's predictions lie from another's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


@dataclass
class Divergence:
    rows: int = 0
    _total: float = 0.0
    _agreed: int = 0

    def add(self, base: NDArray[np.float64], other: NDArray[np.float64]) -> None:
        """Takes log-probabilities, [rows, vocabulary]."""
        self.rows += len(base)
        self._total += float((np.exp(base) * (base - other)).sum())
        self._agreed += int((base.argmax(axis=-1) == other.argmax(axis=-1)).sum())

    @property
    def kl(self) -> float:
        """The mean of KL(base ‖ other), in nats."""
        return self._total / self.rows

    @property
    def top1(self) -> float:
        return self._agreed / self.rows

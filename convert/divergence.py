"""How far one model's predictions lie from another's."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


@dataclass
class Divergence:
    rows: int = 0
    _total: float = 0.0
    _agreed: int = 0

    def add(self, base: NDArray[np.float64], other: NDArray[np.float64]) -> None:
        """Takes the log-probabilities of one prediction."""
        self.rows += 1
        self._total += float((np.exp(base) * (base - other)).sum())
        self._agreed += int(base.argmax() == other.argmax())

    def add_logits(self, base: NDArray[np.float32], other: NDArray[np.float32]) -> None:
        """Takes a row for each prediction."""
        for pair in zip(base, other, strict=True):
            self.add(*map(log_softmax, pair))

    @property
    def kl(self) -> float:
        """The mean of KL(base ‖ other), in nats."""
        return self._total / self.rows

    @property
    def top1(self) -> float:
        return self._agreed / self.rows

"""What a grammar must offer to a generation."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """Says which tokens may come next, outside the scratchpad."""

    spoken: frozenset[int]  # control tokens that belong to the text

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of the others to minus infinity."""

    def accept(self, token: int) -> None: ...

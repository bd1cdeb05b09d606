"""What an error in a matrix's weights costs, given the inputs that the matrix meets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]  # of float32; NumPy's stubs lose that in most arithmetic

# The order of columns keeps every type's groups and units together.
_NESTED_RUNS = (16, 32, 256)
_DAMPING = 0.01


def damped(moments: Floats, share: float) -> NDArray[np.float64]:
    """Positive definite, even if channels are dead or alike. Outliers do not set the floor."""
    diagonal = moments.diagonal().astype(np.float64)
    alive = diagonal[diagonal > 1e-30]
    floor = np.median(alive) if len(alive) else 1
    return moments + np.diag(share * diagonal + _DAMPING * floor)


def _heaviest_first(weights: NDArray[np.float64]) -> NDArray[np.intp]:
    order, inner = np.arange(len(weights)), 1
    for run in (*(run for run in _NESTED_RUNS if len(weights) % run == 0), len(weights)):
        parts = order.reshape(-1, run // inner, inner)
        ranks = np.argsort(-weights[parts].sum(-1), axis=-1, kind="stable")
        order, inner = np.take_along_axis(parts, ranks[..., None], 1).ravel(), run
    return order


class Metric:
    """From the inputs' second moments H, over so many tokens: an error E costs tr(E H Eᵀ).

    With the columns in `order`, H = F diag(`weights`) Fᵀ, where F is `feedback`: upper triangular,
    with ones on its diagonal. So column j costs weights[j] * (E F)[j]², in which only earlier
    columns have a part, and rounding it can make up for their errors (GPTQ, in LDLQ's form).
    """

    def __init__(self, moments: Floats, tokens: int) -> None:
        # Few tokens for the width show correlations that are not there.
        steady = damped(moments, _DAMPING + 0.25 * len(moments) / tokens)
        self.order = _heaviest_first(steady.diagonal())
        backwards = self.order[::-1]
        root = np.linalg.cholesky(steady[np.ix_(backwards, backwards)])[::-1, ::-1]
        self.weights: Floats = (root.diagonal() ** 2).astype(np.float32)
        self.feedback: Floats = (root / root.diagonal()).astype(np.float32)
        self._amends: dict[tuple[int, int], Floats] = {}

    def amends(self, start: int, stop: int) -> Floats:
        """Takes the errors of all earlier columns to the best change of these columns."""
        if (start, stop) not in self._amends:
            own = np.linalg.inv(self.feedback[start:stop, start:stop].astype(np.float64))
            earlier = self.feedback[:start, start:stop]
            self._amends[start, stop] = own.T.astype(np.float32) @ earlier.T
        return self._amends[start, stop]

    def cost(self, errors: Floats) -> float:
        return float(np.square(errors[:, self.order] @ self.feedback).sum(0) @ self.weights)

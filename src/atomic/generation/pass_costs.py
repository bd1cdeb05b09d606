"""How long a pass takes by its number of rows, as measured on this machine while it runs."""

import math

import numpy as np

MOST_ROWS = 64

_FIRST_ROW_COST = 0.15  # of a pass with one row, until others have been measured
# Deviations of the logarithm of a time:
_NOISE = 0.1  # of one pass
_DRIFT = 0.02  # of the speed of all passes, from one to the next
_SMOOTH, _ROUGH = 0.4, 0.03  # of the first guess: shared by nearby row counts, and of each alone
_SURE = 0.08  # of the ratio of two row counts' times
_FORGETTING = 1e-4
_UPDATE_SECONDS = 0.004  # at least, of passes between updates, for the sake of tiny models


class PassCosts:
    """A Kalman filter over the logarithm of each row count's time.

    The first rows of a pass are nearly free while it waits for memory, and later ones come in
    tiles, so no line fits. A machine that gets busy, or a text that gets long, slows all alike.
    """

    def __init__(self) -> None:
        rows = np.arange(1, MOST_ROWS + 1)
        apart = np.log(rows[:, None] / rows)
        self._prior = _SMOOTH**2 * np.exp(-(apart**2) / 2) + _ROUGH**2 * np.eye(MOST_ROWS)
        self._covariance = self._prior + 1
        self._logarithms = np.log(1 + _FIRST_ROW_COST * (rows - 1))
        self._unseen, self._latest = 0.0, 0
        self.seconds: list[float] = []  # by rows, from 0; empty until a pass has been measured

    def knows(self, rows: int) -> bool:
        """Whether it can compare a pass of so many rows with the latest one."""
        if not self.seconds or rows > MOST_ROWS:
            return False
        a, b, covariance = rows - 1, self._latest, self._covariance
        return bool(covariance[a, a] + covariance[b, b] - 2 * covariance[a, b] < _SURE**2)

    def add(self, rows: int, seconds: float) -> None:
        self._unseen += seconds
        if rows > MOST_ROWS or seconds <= 0 or (self.seconds and self._unseen < _UPDATE_SECONDS):
            return
        self._unseen, self._latest = 0, (index := rows - 1)
        if not self.seconds:
            self._logarithms += math.log(seconds) - self._logarithms[index]
        covariance = self._covariance * (1 - _FORGETTING) + (_FORGETTING * self._prior + _DRIFT**2)
        variance = covariance[index, index] + _NOISE**2
        limit = 2 * math.sqrt(variance)  # so that one stalled pass does not upset it
        surprise = min(limit, max(-limit, math.log(seconds) - self._logarithms[index]))
        gain = covariance[index] / variance
        self._logarithms += gain * surprise
        self._covariance = covariance - gain[:, None] * covariance[index]
        self.seconds = [0.0, *np.exp(np.maximum.accumulate(self._logarithms)).tolist()]

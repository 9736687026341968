"""Maps a model's raw confidence to the probability that its answer is right (Platt, 1999)."""

import math
from typing import NamedTuple

_EPSILON = 1e-9


class PlattScaling(NamedTuple):
    """An affine function of the confidence's log-odds. The field names are stored."""

    slope: float
    intercept: float

    def scale_confidence(self, confidence: float) -> float:
        log_odds = self.slope * compute_log_odds(confidence) + self.intercept
        return (1 + math.tanh(log_odds / 2)) / 2  # The logistic function, without overflow.


def compute_log_odds(confidence: float) -> float:
    """Returns a finite value, also for a `confidence` of 0 or 1."""
    return math.log((confidence + _EPSILON) / (1 - confidence + _EPSILON))

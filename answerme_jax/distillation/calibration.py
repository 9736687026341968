"""Fits a student's confidence to its agreement with the held-out labels."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from answerme_jax.core.platt_scaling import PlattScaling, compute_log_odds

_IDENTITY = PlattScaling(slope=1, intercept=0)
_MIN_SLOPE = 0.01  # A positive slope keeps the order of the confidences.


def fit_platt_scaling(confidences: Sequence[float], matches: Sequence[bool]) -> PlattScaling:
    """Fits a logistic regression of `matches` on the log-odds of `confidences`.

    A unit Gaussian prior around the identity keeps the fit finite if there are few rows.
    """
    log_odds = np.array(list(map(compute_log_odds, confidences)))
    signs = np.where(matches, 1, -1)

    def compute_loss(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        log_loss = np.logaddexp(0, -signs * (slope * log_odds + intercept)).sum()
        return log_loss + np.square(parameters - _IDENTITY).sum() / 2

    result = minimize(compute_loss, _IDENTITY, bounds=[(_MIN_SLOPE, None), (None, None)])
    return PlattScaling(*result.x.round(3).tolist())

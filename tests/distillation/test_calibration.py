import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from answerme_jax.distillation.calibration import fit_platt_scaling


@pytest.mark.parametrize("expected", [(1, 0), (0.2, -0.5), (2, 1)])
def test_fit_platt_scaling_recovers_parameters_of_simulated_matches(expected):
    rng = np.random.default_rng(0)
    log_odds = rng.normal(1, 3, 20_000)
    matches = rng.random(len(log_odds)) < expit(expected[0] * log_odds + expected[1])
    assert fit_platt_scaling(expit(log_odds), matches) == pytest.approx(expected, abs=0.08)


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), max_size=5))
def test_fit_platt_scaling_with_few_rows_keeps_order_of_confidences(rows):
    scaling = fit_platt_scaling([row[0] for row in rows], [row[1] for row in rows])
    low, middle, high = map(scaling.scale_confidence, (0.1, 0.5, 0.9))
    assert 0 < low < middle < high < 1

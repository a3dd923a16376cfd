"""The simulated times follow the hazards that the tables say they do."""

import numpy as np
import pytest
from scipy.stats import kstest
from statsmodels.duration.hazard_regression import PHReg

from hetglmm.datasets import simulate_expression, simulate_survival


def test_cumulative_hazards_at_the_times_are_standard_exponential():
    loadings = [[1, -1], [1, 0], [0, 2]]
    steps = {0.0: -1.5, 0.5: 1.0, 1.0: 0.0}
    table = simulate_survival(
        4000, 3, 8, loadings=loadings, log_hazards=steps, follow_up=np.inf, rng=0
    )
    truth, time = table.attrs, table.time.to_numpy()
    deviations = {
        name: np.array(by)[table.study - 1] for name, by in truth["study_effects"].items()
    }
    eta = deviations["Intercept"] + sum(
        (mean + deviations[name]) * table[name] for name, mean in truth["effects"].items()
    )
    spent = np.clip(time[:, None] - [0.0, 0.5, 1.0], 0.0, [0.5, 0.5, np.inf])
    assert table.event.all()
    assert kstest(spent @ np.exp([-1.5, 1.0, 0.0]) * np.exp(eta), "expon").pvalue > 0.01
    assert truth["sd"] == pytest.approx({"Intercept": 0.5**0.5, "x1": 0.5, "x2": 1.0})
    assert np.linalg.matrix_rank(list(truth["study_effects"].values())) == 2


def test_planted_pairs_have_their_hazard_ratio():
    table = simulate_expression(2000, 10, 2, 2, effect=0.8, heterogeneity=0.0, family="cox", rng=0)
    above = np.column_stack([table[a] > table[b] for a, b in table.attrs["pairs"]])
    fit = PHReg(table.time, above.astype(float), table.event).fit()
    assert np.abs(fit.params - 0.8).max() < 3 * fit.bse.max()
    assert 0.3 < table.event.mean() < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loadings": [[1.0]]}, "3 rows"),
        ({"log_hazards": {1.0: 0.0}}, "from 0 on"),
        ({"follow_up": 0.0}, "positive"),
    ],
)
def test_a_design_that_cannot_be_drawn_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        simulate_survival(**options)

"""The weighted Cox step alone, against R's coxph and a case worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from _modelkit.survival.cox import CoxData, newton_step, partial_likelihood
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.tail import Tail
from curetree.datasets import load_bmt
from curetree.latency.cox import Cox
from tests.references import cases

COXPH = cases("coxph")


def fit_cox(rows, x, uncured, ties):
    data, weight = CoxData.of(rows, x, Tail(), ties), rows.weight * uncured
    best = at_zero = partial_likelihood(data, weight, np.zeros(x.shape[1]))
    for _ in range(8):
        best = newton_step(data, weight, best.params)
    return Cox.of(data, best.params, best.jumps), at_zero, best


@pytest.mark.parametrize("case", COXPH)
def test_matches_coxph(case):
    reference, bmt = COXPH[case], load_bmt()
    weight = 1 + np.arange(len(bmt)) % 3 / 2 if reference["model"]["extra_case_weight"] else None
    rows = sort_rows(np.ceil(bmt.t.to_numpy() / 30), bmt.d.to_numpy(), weight)
    bmt = bmt.iloc[rows.source]
    uncured = np.where(bmt.d, 1, 0.1 + 0.8 * np.exp(-bmt.t / 1000))
    x = bmt[reference["model"]["terms"]].to_numpy(float)

    cox, at_zero, best = fit_cox(rows, x, uncured, reference["settings"]["ties"])

    factor = np.tril(best.factor)
    errors = np.sqrt(np.linalg.inv(factor @ factor.T).diagonal())
    assert_allclose(cox.params, list(reference["coefficients"].values()), rtol=1e-7)
    assert_allclose(errors, list(reference["model_based_se"].values()), rtol=1e-7)
    assert_allclose(at_zero.loglik, reference["partial_loglik_at_zero"], atol=1e-8)
    assert_allclose(best.loglik, reference["partial_loglik"], atol=1e-8)
    if "times" in reference:
        baseline = cox.predict(np.zeros((1, 3)), np.array(reference["times"], dtype=float))
        assert_allclose(baseline[0], reference["baseline_cumulative_hazard_at_x_zero"], rtol=1e-7)


def test_three_rows_by_hand():
    # With r = exp(β) the partial likelihood is r / (r + 1 + r/2) · 1 / (1 + r/2): best at r² = 4/3.
    rows = sort_rows(np.array([3.0, 1.0, 2.0]), np.array([0, 1, 1]))
    cox, _, _ = fit_cox(rows, np.array([[1.0], [0.0], [1.0]]), np.array([1, 1, 0.5]), "breslow")
    r = np.sqrt(4 / 3)
    first, second = 1 / (1.5 * r + 1), 1 / (1 + r / 2)
    assert_allclose(cox.params, [np.log(r)])
    cumhaz = cox.predict(np.zeros((1, 1)), np.array([0.5, 1.0, 2.0]))
    assert_allclose(cumhaz[0], [0, first, first + second])

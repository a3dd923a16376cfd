"""The EM loop and the profiled information, against what the theory promises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_hess3

from _modelkit.survival.followup import sort_rows
from _modelkit.survival.tail import ZERO, Tail
from curetree.datasets import simulate
from curetree.incidence.regression import start_regression
from curetree.latency.cox import start_cox
from curetree.likelihood.em import em_step, evaluate, maximize

pytestmark = [
    pytest.mark.parametrize("ties", ["breslow", "efron"]),
    pytest.mark.parametrize("tail", [ZERO, Tail(power=2.0)], ids=["zero", "power"]),
]


def start(patients, tail, ties, weight=None):
    # Rounding makes ties, and a censoring at the last event time.
    rows = sort_rows(np.round(patients.time.to_numpy()), patients.event.to_numpy(), weight)
    x = patients[["z1", "z2"]].to_numpy()[rows.source]
    z = np.column_stack((np.ones(len(x)), x))
    return rows, start_regression(rows, z, start_cox(rows, x, tail, ties))


def test_plain_em_climbs_to_the_accelerated_optimum(tail, ties):
    rows, fit = start(simulate(3, 150, rng=1), tail, ties)
    estimate = maximize(rows, fit)
    objectives = []
    for _ in range(1500):
        fit = em_step(rows, fit)
        objectives.append(fit.objective)
    assert np.diff(objectives).min() > -1e-10
    assert np.diff(estimate.objectives).min() > -1e-10
    assert estimate.converged and len(estimate.objectives) < 30
    assert_allclose(estimate.params, [*fit.incidence.params, *fit.latency.params], atol=1e-4)


def test_information_is_the_full_hessian_with_the_baseline_eliminated(tail, ties):
    # Here the covariates say little about cure, so that even a small sample has a finite optimum.
    rows, fit = start(simulate(4, 60, rng=2), tail, ties)
    estimate = maximize(rows, fit)
    incidence, latency, _ = estimate.fit

    def loglik(point):
        moved = latency._replace(jumps=np.exp([-np.inf, *point[5:]])).at(point[3:5])
        return evaluate(rows, incidence.at(point[:3]), moved).objective

    hessian = approx_hess3(np.concatenate((estimate.params, np.log(latency.jumps[1:]))), loglik)
    expected = np.linalg.inv(-hessian)[:5, :5]
    assert_allclose(np.linalg.inv(estimate.information), expected, rtol=1e-3, atol=1e-5)


def test_weights_are_repeated_rows(tail, ties):
    patients = simulate(3, 120, rng=3)
    counts = np.arange(120) % 4
    weighted = maximize(*start(patients, tail, ties, counts))
    repeated = maximize(*start(patients.loc[patients.index.repeat(counts)], tail, ties))
    assert_allclose(weighted.params, repeated.params, rtol=1e-8)
    assert_allclose(weighted.information, repeated.information, rtol=1e-7)
    assert_allclose(weighted.fit.objective, repeated.fit.objective)


def test_a_fit_cut_short_has_not_converged(tail, ties):
    estimate = maximize(*start(simulate(3, 150, rng=1), tail, ties), max_iterations=2)
    assert not estimate.converged
    assert len(estimate.objectives) == 3

"""Condensed rows and distinct groups give the fits of the rows that they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.condensing import condensed, distinct_groups
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from tests.modelkit.simulated import BINOMIAL, GAUSSIAN, POISSON, draw_responses, fit_glmm


def assert_same_fit(short, full):
    assert short.converged and full.converged
    assert short.loglik == pytest.approx(full.loglik, abs=1e-7)
    assert_allclose(short.params, full.params, rtol=1e-5, atol=1e-5)
    assert_allclose(short.cov_params, full.cov_params, rtol=1e-3, atol=1e-7)
    assert_allclose(short.effects, full.effects, rtol=1e-4, atol=1e-5)


def test_condensed_crossed_rows_have_the_dense_normal_likelihood():
    rng, n = np.random.default_rng(0), 600
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    a, b, weights = rng.integers(9, size=n), rng.integers(5, size=n), rng.uniform(0.2, 5, n)
    y, offset = rng.normal(size=(2, n))
    factors = [GroupingFactor(b, X[:, :1], [1]), GroupingFactor(a, X[:, :2], [2])]
    data = mixed_data(y, X, factors, GAUSSIAN, trials=weights, offset=offset)
    assert len(condensed(data).rows.y) <= 2 * 45 + 4
    U = X[:, :2] @ [[0.5, 0.0], [0.2, 0.3]]
    V = 0.16 * (b[:, None] == b) + U @ U.T * (a[:, None] == a) + np.diag(0.81 / weights)
    expected = stats.multivariate_normal(offset + X @ [0.1, 0.2, 0.3], V).logpdf(y)
    value = Likelihood(data)([0.1, 0.2, 0.3, 0.4, 0.5, 0.2, 0.3, 0.9])[0]
    assert value == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("origin", [0.0, 2010.0])
def test_condensing_survives_lone_rows_empty_groups_and_distant_origins(origin):
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(30), [1, 2, 0, *[25] * 27])
    x = np.where(groups == 5, 0.5, rng.normal(size=len(groups)))
    y = rng.normal(size=30)[groups] + x * rng.normal(size=30)[groups] + rng.normal(size=len(x))
    X = np.column_stack([np.ones(len(x)), x + origin])
    data = mixed_data(y + 1e3 * origin, X, [GroupingFactor(groups, X, [2])], GAUSSIAN)
    assert len(condensed(data).rows.y) < 60
    assert_same_fit(fit_mixed(data), fit_glmm(data.rows, [2]))


def test_a_response_that_the_columns_reproduce_is_still_refused():
    X = np.column_stack([np.ones(5000), np.random.default_rng(0).normal(size=5000)])
    data = mixed_data(
        X @ [1.0, 2.0], X, [GroupingFactor(np.arange(5000) % 7, X[:, :1], [1])], GAUSSIAN
    )
    with pytest.raises(ValueError, match="reproduce the response exactly"):
        fit_mixed(data)


@pytest.mark.parametrize("family", [BINOMIAL, POISSON])
def test_subjects_with_one_pattern_are_fitted_once(family):
    rng = np.random.default_rng(2)
    sizes = rng.integers(2, 5, 900)
    groups, visit = np.repeat(np.arange(900), sizes), np.concatenate([*map(np.arange, sizes)])
    X = np.column_stack([np.ones(len(groups)), visit, groups % 2])
    eta = X @ [-1.5, 0.2, 0.4] + rng.normal(size=900)[groups]
    y = draw_responses(family, eta, np.ones(len(eta)), 1.0, rng)
    data = mixed_data(y, X, [GroupingFactor(groups, X[:, :1], [1])], family)
    assert distinct_groups(data.rows)[0].repeats.sum() == 900
    assert_same_fit(fit_mixed(data), fit_glmm(data.rows, [1]))

"""Means over a normal linear predictor against adaptive quadrature, and the moments of draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from tests.modelkit.simulated import BINOMIAL, GAUSSIAN, POISSON, draw_responses


@pytest.mark.parametrize(
    ("family", "sds"),
    [(BINOMIAL, [0.0, 0.3, 1.0, 1.01, 3.0, 10.0, 50.0]), (POISSON, [0.0, 2.0]), (GAUSSIAN, [3.0])],
)
@pytest.mark.parametrize("eta", [-12.0, -1.0, 0.4, 6.0])
def test_marginal_mean_matches_quadrature(family, sds, eta):
    def integrand(z):
        return family.mean(eta + np.array(sds) * z) * stats.norm.pdf(z)

    expected, _ = integrate.quad_vec(integrand, -12, 12, epsrel=1e-11)
    assert_allclose(family.marginal_mean(eta, sds), expected, rtol=1e-7)


def test_marginal_mean_passes_missing_values_through():
    means = BINOMIAL.marginal_mean([np.nan, 0.0, 0.0], [2.0, np.nan, 2.0])
    assert_allclose(means, [np.nan, np.nan, 0.5])


@pytest.mark.parametrize(
    ("family", "trials", "mean", "variance"),
    [(BINOMIAL, 5, 0.75, 0.1875 / 5), (POISSON, 1, 3.0, 3.0), (GAUSSIAN, 5, np.log(3), 2.0 / 5)],
)
def test_draws_have_the_right_moments(family, trials, mean, variance):
    n = 100_000
    y = draw_responses(family, np.full(n, np.log(3)), trials, 2.0, np.random.default_rng(0))
    assert y.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / n))
    assert y.var() == pytest.approx(variance, rel=0.02)

"""The Laplace likelihood against closed forms, a general optimizer and numerical derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from _modelkit.mixed.data import Layout, count_params, group_rows
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import ints
from tests.modelkit.simulated import (
    BINOMIAL,
    FAMILIES,
    GAUSSIAN,
    POISSON,
    central_differences,
    evaluate,
    simulated,
)

LAYOUTS = {
    "full": Layout(ints(range(4)), *map(ints, np.tril_indices(3)), 3),
    "diagonal subset": Layout(ints([0, 3]), ints([0, 2]), ints([0, 1]), 2),
    "low rank": Layout(ints([0, 1]), ints([0, 1, 2, 1, 2]), ints([0, 0, 0, 1, 1]), 2),
    "no random effect": Layout(ints(range(4)), ints([]), ints([]), 0),
    "no fixed effect": Layout(ints([]), ints([0]), ints([0]), 1),
}


def test_one_poisson_row_by_hand():
    # With y = 1 and β = 0 the mode is 0, so ℓ = −1 − ½ log(1 + γ²).
    data = group_rows([1.0], [[1.0]], [[1.0]], [0], POISSON)
    loglik, gradient, _ = evaluate(data, [1], [0.0, 2.0])
    assert loglik == pytest.approx(-1 - np.log(5) / 2)
    # dη/dβ = 1/5, so ∂ℓ/∂β = −½ · (4/5) · (1/5).
    assert_allclose(gradient, [-2 / 25, -2 / 5])


def test_gaussian_likelihood_is_the_multivariate_normal_density():
    rows = simulated(GAUSSIAN, [1.0, 0.5], n_groups=4, size=5)
    weights, offset = np.linspace(0.5, 3.0, 20), np.linspace(-1.0, 1.0, 20)
    beta, gamma = np.array([0.1, 0.2, 0.3, 0.4]), np.array([[1.2, 0.0], [-0.3, 0.6]])
    same_group = rows["groups"][:, None] == rows["groups"]
    variance = same_group * (rows["Z"] @ gamma @ gamma.T @ rows["Z"].T) + np.diag(0.49 / weights)
    expected = stats.multivariate_normal(rows["X"] @ beta + offset, variance).logpdf(rows["y"])
    data = group_rows(**rows, trials=weights, offset=offset)
    assert evaluate(data, [2], [*beta, 1.2, -0.3, 0.6, 0.7])[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("sd", [0.3, 2.0, 20.0])
@pytest.mark.parametrize(
    ("family", "counts"), [(BINOMIAL, [0, 1, 7]), (POISSON, [0, 1, 7]), (POISSON, [900, 5000, 20])]
)
def test_value_matches_a_direct_laplace_approximation(family, counts, sd):
    counts = np.array(counts)
    if family == BINOMIAL:
        data = group_rows(counts / 9, np.ones((3, 1)), np.ones((3, 1)), [0] * 3, family, trials=9)
    else:
        data = group_rows(counts, np.ones((3, 1)), np.ones((3, 1)), [0] * 3, family)

    def response(alpha):
        eta = -4.0 + sd * alpha
        return (
            stats.binom(9, special.expit(eta)) if family == BINOMIAL else stats.poisson(np.exp(eta))
        )

    mode = optimize.brentq(lambda a: sd * np.sum(counts - response(a).mean()) - a, 0, 15 / sd)
    at_mode = response(mode)
    expected = at_mode.logpmf(counts).sum() - mode**2 / 2 - np.log1p(3 * sd**2 * at_mode.var()) / 2
    assert evaluate(data, [1], [-4.0, sd])[0] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_derivatives_match_central_differences(family, layout):
    data = group_rows(**simulated(family, [0.7, 0.4, 0.3], n_groups=5), trials=2.0, offset=0.1)
    work = workspace(data, layout, hessian=True)
    point = 0.5 * np.random.default_rng(1).normal(size=count_params(data, layout))

    def value_and_gradient(params):
        return np.r_[log_likelihood(data, layout, params, work), work.gradient]

    slopes = central_differences(value_and_gradient, point)
    log_likelihood(data, layout, point, work)
    assert_allclose(work.gradient, slopes[:, 0], rtol=1e-5, atol=1e-4)
    assert_allclose(work.hessian, slopes[:, 1:], rtol=1e-5, atol=1e-3)


def test_derivatives_in_the_residual_sd_match_central_differences():
    data = group_rows(**simulated(GAUSSIAN, [0.7, 0.4], n_groups=5))
    point = np.array([0.1, 0.2, 0.3, 0.4, 0.9, 0.5, 1.7])
    _, gradient, hessian = evaluate(data, [1, 1], point, hessian=True)
    slopes = central_differences(lambda p: np.r_[evaluate(data, [1, 1], p)[:2]], point)
    assert_allclose(gradient, slopes[:, 0], atol=1e-5)
    assert_allclose(hessian, slopes[:, 1:], atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_frequencies_equal_repeated_rows(family):
    rows = simulated(family, [0.7], n_groups=5)
    counts = np.arange(60) % 3 * (rows["groups"] != 2)
    repeated = {k: v if k == "family" else np.repeat(v, counts, axis=0) for k, v in rows.items()}
    point = np.linspace(0.1, 0.8, 5 + (family == GAUSSIAN))
    weighted = evaluate(group_rows(**rows, frequencies=counts), [1], point, hessian=True)
    plain = evaluate(group_rows(**repeated), [1], point, hessian=True)
    for left, right in zip(weighted, plain, strict=True):
        assert_allclose(left, right, rtol=1e-7)


@pytest.mark.parametrize("family", [BINOMIAL, POISSON])
@pytest.mark.parametrize("start", [-500.0, 20.0, 500.0])
def test_a_bad_warm_start_reaches_the_same_value(family, start):
    data, layout = group_rows(**simulated(family, [2.0])), LAYOUTS["no fixed effect"]
    work = workspace(data, layout, hessian=False)
    expected = log_likelihood(data, layout, np.array([3.0]), work)
    work.modes[:] = start
    assert log_likelihood(data, layout, np.array([3.0]), work) == pytest.approx(expected, abs=1e-8)


def test_impossible_parameters_have_zero_likelihood():
    poisson, gaussian = (group_rows(**simulated(family, [1.0])) for family in (POISSON, GAUSSIAN))
    assert evaluate(poisson, [1], [1e4, 0, 0, 0, 1])[0] == -np.inf
    assert evaluate(gaussian, [1], [0, 0, 0, 0, 1, 0])[0] == -np.inf
    with pytest.raises(ValueError, match="6 parameters"):
        evaluate(gaussian, [1], [0, 0, 0, 0, 1])

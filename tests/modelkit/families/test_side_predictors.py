"""Families that the engines have never heard of, with several extras and linear predictors."""

import math
import pickle
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.othermod.betareg import BetaModel

from _modelkit.families import Beta, Dispersed, Gaussian
from _modelkit.families.extras import LOG, SIGMA, Extra
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.integrals import PROPAGATION, Rule
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.numerics.compiled import lean_kernel
from tests.modelkit.simulated import central_differences

VARYING_BETA = Dispersed("logit", Beta("logit"), ("intercept", "slope"))


@lean_kernel
def _terms(y, eta, sides):
    mean, size = math.exp(eta), math.exp(sides[0])
    miss = y - sides[1] - mean
    s, square = size * miss * mean, size * mean * mean
    return -0.5 * size * miss * miss, s, square - s, 3.0 * square - s, 7.0 * square - s


@lean_kernel
def _side_terms(y, eta, sides, one, other):
    mean, size, t = math.exp(eta), math.exp(sides[0]), _terms(y, eta, sides)
    own, shifted = (t[0], t[1], t[2], t[3]), (t[1] / mean, -size * mean, size * mean, size * mean)
    both = own if one + other == 0 else shifted if one + other == 1 else (-size, 0.0, 0.0, 0.0)
    first = shifted if one else own
    return first[0], first[1], first[2], first[3], both[0], both[1], both[2]


class Shifted(Gaussian):
    """ℓ = −½ exp(ξ₀) (y − ξ₁ − exp η)² / σ². It is no density, but has every kind of term."""

    terms: ClassVar = {"log": _terms}
    side_terms: ClassVar = {"log": _side_terms}
    extras = (Extra("a"), Extra("b", reported=LOG, side=1), Extra("c"), SIGMA)


def design(n=120):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.uniform(-1, 1, n)])
    return rng, X, {"g": np.arange(n) % 12, "outer": np.arange(n) % 4, "h": rng.integers(5, size=n)}


def factors(codes, names):
    return [GroupingFactor(codes[name], np.ones((len(codes[name]), 1)), [1]) for name in names]


def shifted(names):
    rng, X, codes = design()
    W = np.column_stack([X[:, 1], rng.normal(size=(len(X), 2))])
    y = np.exp(1 + 0.3 * X[:, 1] + 0.3 * np.sin(codes["g"])) + 0.3 * rng.normal(size=len(X))
    data = mixed_data(y, X, factors(codes, names), Shifted("log"), W=W)
    return data, np.array([1.0, 0.2, *[0.3] * len(names), 0.4, 1.1, -0.2, 0.5]), (y, X, W, codes)


@pytest.mark.parametrize(
    ("names", "n_quad"),
    [(["g"], 1), (["g"], 5), (["g", "h"], 1), (["g", "outer"], 9), (["g", "h"], Rule(PROPAGATION))],
)
def test_derivatives_match_central_differences(names, n_quad):
    data, point, _ = shifted(names)
    likelihood = Likelihood(data, n_quad=n_quad)
    slopes = central_differences(lambda p: np.r_[likelihood(p)[:2]], point, 1e-4)
    is_exact = len(names) == 1 or n_quad == 1
    _, gradient, hessian = likelihood(point, hessian=is_exact)
    assert_allclose(gradient, slopes[:, 0], rtol=1e-5, atol=1e-4 if is_exact else 0.02)
    if is_exact:
        assert_allclose(hessian, slopes[:, 1:], rtol=1e-4, atol=0.01)


def test_quadrature_matches_a_fine_grid():
    data, point, (y, X, W, codes) = shifted(["g"])
    u = np.linspace(-6, 6, 4001)[:, None]
    size, shift = np.exp(0.4 * W[:, 0] - 0.2 * W[:, 2]), np.log(1.1) * W[:, 1]
    misses = y - shift - np.exp(X @ point[:2] + 0.3 * u)
    rows = -0.5 * size * misses**2 / 0.5**2 - np.log(0.5 * np.sqrt(2 * np.pi))
    joint = rows @ np.eye(12)[codes["g"]] - 0.5 * u**2
    expected = (special.logsumexp(joint, axis=0) + np.log(0.003 / np.sqrt(2 * np.pi))).sum()
    assert Likelihood(data, n_quad=25)(point)[0] == pytest.approx(expected, abs=1e-6)


def proportions(names):
    rng, X, codes = design(600)
    mean = special.expit(X @ [0.3, 0.8] + sum(0.6 * np.sin(codes[name]) for name in names))
    phi = np.exp(X @ [2.5, 1.5])
    y = rng.beta(mean * phi, (1 - mean) * phi)
    return mixed_data(y, X, factors(codes, names), VARYING_BETA, W=X), y, X


def test_two_linear_predictors_without_random_effects_are_a_beta_regression():
    data, y, X = proportions([])
    fit, theirs = fit_mixed(data), BetaModel(y, X, exog_precision=X).fit(method="newton", disp=0)
    assert fit.converged and fit.loglik == pytest.approx(theirs.llf, abs=1e-8)
    assert_allclose(fit.params, theirs.params, atol=1e-5)
    assert_allclose(np.sqrt(fit.cov_params.diagonal()), theirs.bse, rtol=1e-4)


@pytest.mark.parametrize(("names", "n_quad"), [(["g"], 1), (["g"], 7), (["g", "h"], 1)])
def test_a_fit_with_two_linear_predictors_is_a_maximum(names, n_quad):
    data = pickle.loads(pickle.dumps(proportions(names)[0]))
    fit = fit_mixed(data, n_quad=n_quad)
    loglik, gradient, _ = Likelihood(data, n_quad=n_quad)(fit.params)
    assert fit.converged and loglik == pytest.approx(fit.loglik, abs=1e-8)
    assert gradient @ fit.cov_params @ gradient < 1e-8
    assert abs(fit.extras[1] - 1.5) < 3 * np.sqrt(fit.cov_params[-1, -1])

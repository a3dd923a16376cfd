"""Derivatives in closed form against central differences, and widely crossed factors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.satterthwaite import fixed_uncertainty
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.mixed.sparse.linear_hessian import is_quicker, linear_hessian
from _modelkit.mixed.sparse.pattern import number_effects
from _modelkit.mixed.sparse.point import SparseLaplace
from tests.modelkit.mixed.test_sparse_solver import FAMILIES, dense, somewhere, tangled
from tests.modelkit.simulated import GAUSSIAN

STEP = 1e-5


def central(function, params, first):
    moves = STEP * np.eye(len(params))[first:]
    return np.array([function(params + move) - function(params - move) for move in moves]) / (
        2 * STEP
    )


def first_factor(rows, params):
    return {**rows, "factors": rows["factors"][:1]}, np.delete(params, range(6, 10))


def factorial():
    """Most of 30 subjects by 20 items, each with all effects of a 2 by 2 design."""
    rng = np.random.default_rng(0)
    subject, item = np.divmod(rng.permutation(600)[:500], 20)
    a, b = rng.choice([-1.0, 1.0], (2, 500))
    X = np.column_stack([np.ones(500), a, b, a * b])
    effects = rng.normal(size=(30, 4))[subject] + rng.normal(size=(20, 4))[item]
    y = (X * effects).sum(axis=1) + rng.normal(size=500)
    factors = [GroupingFactor(codes, X, [4]) for codes in (item, subject)]
    params = np.r_[np.zeros(4), rng.normal(0.3, 0.3, 20), 0.8]
    return {"y": y, "X": X, "factors": factors, "family": GAUSSIAN}, params


LINEAR = {
    "tangled": lambda: (tangled(GAUSSIAN), somewhere(GAUSSIAN)),
    "singular": lambda: (tangled(GAUSSIAN), somewhere(GAUSSIAN) * (np.arange(11) % 3 != 2)),
    "one factor": lambda: first_factor(tangled(GAUSSIAN), somewhere(GAUSSIAN)),
    "factorial": factorial,
}


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("name", LINEAR)
def test_hessian_of_a_linear_model(name, reml):
    rows, params = LINEAR[name]()
    data, p = mixed_data(**rows), rows["X"].shape[1]
    plain = Likelihood(data).point
    point = SparseLaplace(plain.data, plain.layout, plain.H, profile=True, reml=reml)

    def gradient(at):
        point(at)
        return point.state.gradient[p:].copy()

    expected = central(gradient, params, p)
    point(params)
    found = linear_hessian(point, number_effects(data.levels), unpack_gamma(point.layout, params))
    assert_allclose(found[:-1], expected[:-1], atol=1e-7 * np.abs(expected).max())


def test_widely_crossed_factors_have_the_dense_likelihood_and_its_gradient():
    rows, params = factorial()
    likelihood = Likelihood(mixed_data(**rows))
    assert len(likelihood.point.H.panel)
    gamma = unpack_gamma(likelihood.point.layout, params)
    Z, prior = dense(rows["factors"], gamma @ gamma.T)
    normal = stats.multivariate_normal(cov=Z @ prior @ Z.T + 0.64 * np.eye(500))
    value, gradient, _ = likelihood(params)
    assert value == pytest.approx(normal.logpdf(rows["y"]), abs=1e-8)
    assert_allclose(
        gradient, central(lambda at: likelihood(at)[0], params, 0), rtol=1e-6, atol=1e-6
    )


def test_errors_of_many_variances_are_those_of_the_observed_information():
    data = mixed_data(**factorial()[0])
    fit, likelihood = fit_mixed(data, reml=True), Likelihood(data, reml=True)
    assert fit.converged and is_quicker(likelihood.point, number_effects(data.levels))
    hessian = central(lambda at: likelihood(at)[1][4:], fit.params, 4)
    assert_allclose(fit.cov_params[4:, 4:], linalg.inv(-hessian), atol=1e-8)


@pytest.mark.parametrize("name", LINEAR)
def test_slopes_of_the_fixed_information(name):
    rows, params = LINEAR[name]()
    data, p = mixed_data(**rows), rows["X"].shape[1]
    basis = np.random.default_rng(0).normal(size=(p, p))
    information, slopes = Conditional(data, params).fixed_information(basis)
    plain = -Likelihood(data)(params, hessian=True)[2][:p, :p]
    assert_allclose(information, basis.T @ plain @ basis, rtol=1e-6)
    expected = central(lambda at: Conditional(data, at).fixed_information(basis)[0], params, p)
    assert_allclose(slopes, expected, atol=1e-7 * np.abs(expected).max())


@pytest.mark.parametrize("reml", [False, True])
def test_a_far_origin_leaves_the_degrees_of_freedom_of_a_slope(reml):
    rows, found = factorial()[0], []
    for origin in 0.0, 1e8:
        X, groups = rows["X"][:, :2] + [0.0, origin], rows["factors"][1].codes
        data = mixed_data(rows["y"], X, [GroupingFactor(groups, X, [2])], GAUSSIAN)
        fit = fit_mixed(data, reml=reml)
        found.append(
            fixed_uncertainty(Conditional(data, fit.params), *fit.conditioned)[0].df([0, 1])
        )
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.parametrize("n_rows", [6, 200])
@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_rows_follow_a_small_move_as_if_their_modes_were_found_again(family, is_alone, n_rows):
    rows, params = tangled(family), somewhere(family)
    rows, params = first_factor(rows, params) if is_alone else (rows, params)
    data, rng = mixed_data(**rows), np.random.default_rng(0)
    codes = np.array([rng.choice(factor.codes, n_rows) for factor in rows["factors"]])
    codes[0, 0] = codes[:, 1] = -1
    Z, moves = rng.normal(size=(n_rows, len(data.rows.Zt))), 1e-7 * np.eye(len(params))[3:]

    def found(at, moves=moves[:0]):
        return [np.column_stack(own) for own in Conditional(data, at).of_rows(codes, Z, moves)]

    expected, (at, *moved) = central(lambda at: found(at)[0], params, 3), found(params, moves)
    assert_allclose((moved - at) / 1e-7, expected, atol=1e-5 * np.abs(expected).max())

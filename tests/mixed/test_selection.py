"""The penalized solver against exact reductions, glmnet and the conditions for an optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

from _modelkit.mixed.data import Layout, group_rows
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.penalties import penalty_shape, penalty_terms
from hetglmm.datasets.studies import simulate_studies
from hetglmm.selection.cholesky import cholesky_factor
from hetglmm.selection.path import checked_lambdas, diagonal_path
from hetglmm.selection.problem import standardise
from tests.mixed.simulated import BINOMIAL, GAUSSIAN, POISSON
from tests.references import cases
from tests.references.tables import pairs

FAMILIES = {"binomial": BINOMIAL, "poisson": POISSON, "gaussian": GAUSSIAN}
GLMNET = cases("glmnet")


def selection_path(data, shape, lam=None, **roles):
    problem = standardise(data, shape, **roles)
    return diagonal_path(problem, None if lam is None else checked_lambdas(lam))


def studies(family="binomial", rng=0, n=500, p=8, **design):
    table = simulate_studies(n, p, 8, family=family, rng=rng, **design)
    X = np.column_stack([np.ones(n), table[table.attrs["predictors"]]])
    return table["y"].to_numpy(float), X, table["study"].to_numpy() - 1


def trace(y, X, groups=None, family="binomial", penalty="mcp", rows=None, **options):
    """Every column has a candidate random slope, unless there are no groups."""
    q = 0 if groups is None else X.shape[1]
    groups = np.zeros(len(y)) if groups is None else groups
    data = group_rows(y, X, X[:, :q], groups, FAMILIES[family], **(rows or {}))
    shape = penalty_shape(penalty) if isinstance(penalty, str) else penalty
    return selection_path(data, shape, fixed_of_random=range(q), **options)


def loglik(data, beta, gamma, scale=1.0):
    rows, cols = (np.ascontiguousarray(index) for index in np.nonzero(gamma))
    layout = Layout(np.arange(len(beta)), rows, cols, len(gamma))
    log_sd = [0.5 * np.log(scale)] * (data.family == GAUSSIAN)
    params = np.concatenate([beta, gamma[rows, cols], log_sd])
    return log_likelihood(data, layout, params, workspace(data, layout, hessian=False))


def kept(values):
    return np.flatnonzero(values).tolist()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("penalty", ["mcp", "scad"])
def test_finds_the_true_effects(family, penalty):
    path = trace(*studies(family, n=2000, sd=0.7), family, penalty)
    assert all(point.converged for point in path.points)
    best = path.best("ebic")
    assert kept(best.beta) == kept(best.sds) == [0, 1, 2]
    assert best.ebic == pytest.approx(min(point.ebic for point in path.points))


@pytest.mark.parametrize("penalty", ["mcp", "lasso"])
def test_path_starts_empty_and_keeps_the_hierarchy(penalty):
    points = trace(*studies(effects=(1.0, 0.0), sd=1.5), penalty=penalty).points
    assert kept(points[0].beta) == kept(points[0].sds) == [0]
    assert any(point.sds[2] for point in points)
    assert all(set(kept(point.sds)) <= set(kept(point.beta)) for point in points)


@pytest.mark.parametrize("family", FAMILIES)
def test_reported_estimates_have_the_reported_likelihood(family):
    y, X, groups = studies(family, sd=0.7)
    X[:, 1:] = 3.0 * X[:, 1:] + 5.0
    path = trace(y, X, groups, family)
    data = group_rows(y, X, X, groups, FAMILIES[family])
    for point in path.points[::10]:
        gamma = cholesky_factor(point.loadings)
        assert_array_equal(gamma, np.tril(gamma))
        assert_allclose(np.linalg.norm(gamma[1:], axis=1), point.sds[1:])
        assert loglik(data, point.beta, gamma, point.scale) == pytest.approx(point.loglik, abs=1e-6)


@pytest.mark.parametrize("name", ["mcp", "scad", "lasso"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.6])
def test_point_satisfies_the_conditions_for_an_optimum(name, l1_ratio):
    y, X, groups = studies()
    X[:, 1:] = (X[:, 1:] - X[:, 1:].mean(axis=0)) / X[:, 1:].std(axis=0)
    shape = penalty_shape(name, l1_ratio)
    (point,) = trace(y, X, groups, penalty=shape, lam=(0.012, 0.006)).points
    fixed, random = shape.at(0.012), shape.at(0.006)
    data = group_rows(y, X, X, groups, BINOMIAL)

    def slope(beta_step, sd_step):
        up, down = (
            loglik(data, point.beta + h * beta_step, np.diag(point.sds + h * sd_step))
            for h in (1e-5, -1e-5)
        )
        return (up - down) / 2e-5 / len(y)

    assert point.converged
    assert 1 < point.n_random < point.n_fixed
    for j, (unit, b, sd) in enumerate(zip(np.eye(9), point.beta, point.sds, strict=True)):
        if b == 0.0:
            assert abs(slope(unit, 0.0)) <= fixed.slope
        else:
            pull = fixed.ridge * b if sd else np.sign(b) * penalty_terms(fixed, abs(b))[1]
            assert slope(unit, 0.0) == pytest.approx(pull if j else 0.0, abs=1e-6)
        if sd:
            pull = penalty_terms(random, sd)[1]
            assert slope(0.0, unit) == pytest.approx(pull if j else 0.0, abs=1e-6)


def test_gaussian_fit_on_orthonormal_columns_is_thresholding():
    generator = np.random.default_rng(1)
    basis = np.linalg.qr(np.column_stack([np.ones(64), generator.normal(size=(64, 5))]))[0] * 8.0
    X = np.column_stack([np.ones(64), basis[:, 1:5]])
    y = X @ [7.0, 0.5, -2.0, 2.5, 9.0] + basis[:, 5]
    expected = {
        "lasso": [7.0, 0.0, -1.0, 1.5, 8.0],
        "mcp": [7.0, 0.0, -1.5, 2.25, 9.0],
        "scad": [7.0, 0.0, -1.0, (2.7 * 2.5 - 3.7) / 1.7, 9.0],
    }
    for name, beta in expected.items():
        (point,) = trace(y, X, None, "gaussian", name, lam=(1.0, 0.0)).points
        assert_allclose(point.beta, beta, atol=1e-5)
        assert point.scale == pytest.approx(np.mean((y - X @ beta) ** 2), rel=1e-4)


def test_chosen_lambda_gives_the_chosen_fit():
    best = trace(*studies(p=20)).best("bich")
    (again,) = trace(*studies(p=20), lam=best.lam).points
    assert_allclose(again.beta, best.beta, atol=1e-4)
    assert_allclose(again.sds, best.sds, atol=1e-4)


def test_units_order_and_orientation_do_not_matter():
    y, X, groups = studies("gaussian", sd=0.5)
    plain = trace(y, X, groups, "gaussian").best("ebic")
    factors, order = np.array([1, 1e6, -1e-3, 1, 1, -1, 1, 1, 1]), np.arange(500)[::-1]
    X[:, 1:] += 2000.0
    moved = trace(1e4 * y[order], (X * factors)[order], 7 - groups[order], "gaussian").best("ebic")
    assert_allclose((moved.beta * factors)[1:], 1e4 * plain.beta[1:], rtol=1e-4)
    assert_allclose(moved.sds * np.abs(factors), 1e4 * plain.sds, rtol=1e-4)
    assert moved.loglik == pytest.approx(plain.loglik - 500 * np.log(1e4), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_frequency_weights_repeat_rows(family):
    y, X, groups = studies(family, sd=0.5, n=300)
    counts = np.random.default_rng(2).integers(0, 3, 300)
    weighted = trace(y, X, groups, family, rows={"frequencies": counts}).best("ebic")
    repeated = trace(*(np.repeat(a, counts, axis=0) for a in (y, X, groups)), family).best("ebic")
    assert_allclose(weighted.beta, repeated.beta, atol=1e-4)
    assert weighted.ebic == pytest.approx(repeated.ebic, abs=1e-3)


def test_trials_equal_their_single_outcomes():
    y, X, groups = studies()
    cells, cell = np.unique(np.column_stack([X[:, :3] > 0, groups]), axis=0, return_inverse=True)
    trials = np.bincount(cell)
    counted = trace(
        np.bincount(cell, y) / trials,
        cells[:, :3],
        cells[:, 3],
        rows={"trials": trials},
        lam=(0, 0),
    )
    single = trace(y, cells[cell, :3], groups, lam=(0, 0))
    assert_allclose(counted.points[0].beta, single.points[0].beta, atol=1e-4)
    assert_allclose(counted.points[0].sds, single.points[0].sds, atol=1e-4)


def test_offset_is_absorbed_by_an_unpenalized_column():
    y, X, groups = studies("poisson", sd=0.5)
    plain = trace(y, X, groups, "poisson", unpenalized=[5])
    assert all(point.beta[5] for point in plain.points)
    shifted = trace(y, X, groups, "poisson", rows={"offset": 0.5 * X[:, 5] - 3}, unpenalized=[5])
    difference = plain.best("ebic").beta - shifted.best("ebic").beta
    assert_allclose(difference, [-3, 0, 0, 0, 0, 0.5, 0, 0, 0], atol=1e-4)


@pytest.mark.parametrize("penalty", ["mcp", "lasso"])
def test_constant_and_repeated_columns_change_nothing(penalty):
    y, X, groups = studies()
    padded = np.column_stack([X, np.full(500, 0.1), np.zeros(500), X[:, 1], 1.0 - 2.0 * X[:, 2]])
    plain, best = (trace(y, A, groups, penalty=penalty).best("ebic") for A in (X, padded))
    assert_allclose(best.beta, [*plain.beta, 0, 0, 0, 0], atol=1e-5)
    assert best.ebic == pytest.approx(plain.ebic)


def test_slope_without_a_fixed_effect():
    y, X, groups = studies(effects=(1.0, 0.0), sd=1.5)
    data = group_rows(y, X[:, :2], X[:, :5], groups, BINOMIAL)
    path = selection_path(data, penalty_shape(), fixed_of_random=[0, 1, -1, -1, -1])
    best = path.best("bic")
    assert kept(best.sds) == [0, 1, 2]
    assert loglik(data, best.beta, cholesky_factor(best.loadings)) == pytest.approx(
        best.loglik, abs=1e-6
    )


@pytest.mark.parametrize("binary", [False, True])
def test_separation_stays_finite_and_is_named(binary):
    _, X, groups = studies(n=200)
    y = (X[:, 3] > 0.0).astype(float)
    X[:, 3] = y if binary else X[:, 3]
    best = trace(y, X, groups).best("ebic")
    assert best.converged
    assert kept(best.beta[1:]) == [2]
    assert best.separated.tolist() == [3]
    assert 10.0 < best.beta[3] < 1000.0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("penalty", ["mcp", "lasso"])
def test_path_stops_before_saturation(family, penalty):
    effects = {"binomial": (2.5, 2.5), "poisson": (0.7, 0.7), "gaussian": (1.5, 1.5)}[family]
    y, X, _ = studies(family, n=100, p=600, sd=0.0, effects=effects)
    path = trace(y, X, None, family, penalty)
    assert max(point.n_fixed for point in path.points) < 25
    assert {1, 2} <= set(kept(path.best("ebic").beta))
    assert path.best("ebic").n_fixed <= 5


def test_criteria_count_parameters():
    best = trace(*studies(sd=1.5)).best("ebic")
    assert (best.n_fixed, best.n_random) == (3, 3)
    deviance = -2.0 * best.loglik
    assert best.bic == pytest.approx(deviance + 6 * np.log(500))
    assert best.bich == pytest.approx(deviance + 3 * np.log(500) + 3 * np.log(8))
    assert best.ebic == pytest.approx(best.bich + 2 * np.log(8))


@pytest.mark.parametrize("lam", GLMNET)
def test_lasso_matches_glmnet(lam):
    table, expected = pairs(), GLMNET[lam]["coefficients"]
    X = table.drop(columns=["y", "study"]).assign(**{"(Intercept)": 1.0})
    (point,) = trace(table["y"], X.to_numpy(), penalty="lasso", lam=(float(lam), 0.0)).points
    assert point.n_fixed == len(expected)
    assert point.loglik == pytest.approx(GLMNET[lam]["loglik"], abs=1e-4)
    assert_allclose(point.beta, [expected.get(name, 0) for name in X], atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_icq_matches_monte_carlo(family):
    y, X, groups = studies(family, n=300, p=4, sd=0.7)
    X[:, 1:] = (X[:, 1:] - X[:, 1:].mean(axis=0)) / X[:, 1:].std(axis=0)
    path = trace(y, X, groups, family)
    reference, point = max(path.points, key=lambda point: point.loglik), path.best("bic")

    def complete(alphas, at, rows):
        eta = X[rows] @ at.beta + (alphas * at.sds) @ X[rows].T
        response = {
            "binomial": lambda: stats.bernoulli.logpmf(y[rows], special.expit(eta)),
            "poisson": lambda: stats.poisson.logpmf(y[rows], np.exp(eta)),
            "gaussian": lambda: stats.norm.logpdf(y[rows], eta, np.sqrt(at.scale)),
        }[family]()
        return response.sum(axis=-1) + stats.norm.logpdf(alphas).sum(axis=-1)

    generator, totals = np.random.default_rng(3), np.zeros(5000)
    for k in range(8):
        rows = groups == k
        mode = optimize.minimize(lambda a, r=rows: -complete(a, reference, r), np.zeros(5)).x
        U = X[rows] * reference.sds
        eta = X[rows] @ reference.beta + U @ mode
        w = {
            "binomial": special.expit(eta) * special.expit(-eta),
            "poisson": np.exp(eta),
            "gaussian": np.full(len(eta), 1.0 / reference.scale),
        }[family]
        covariance = np.linalg.inv(np.eye(5) + U.T * w @ U)
        totals += complete(generator.multivariate_normal(mode, covariance, 5000), point, rows)
    n_params = point.n_fixed + point.n_random + (family == "gaussian")
    expected = -2.0 * totals.mean() + np.log(300) * n_params
    assert path.icq([point])[0] == pytest.approx(expected, abs=4 * 2 * stats.sem(totals))
    single = trace(y, X, groups, family, lam=point.lam)
    assert single.icq(single.points) == pytest.approx(path.icq([point]), abs=1e-2)


def test_bad_arguments_are_named():
    y, X, _ = studies()
    for lam in [0.1, (0.1, -1.0), (np.nan, 0.1)]:
        with pytest.raises(ValueError, match="lam must"):
            trace(y, X, lam=lam)
    with pytest.raises(ValueError, match="criterion must"):
        trace(y, X).best("aic")


def test_no_random_part_has_an_empty_gamma():
    y, X, _ = studies()
    path = trace(y, X)
    assert cholesky_factor(path.best("icq").loadings).shape == (0, 0)
    assert {point.lam[1] for point in path.points} == {0.0}

"""The unpenalized solver: exact reductions, the boundary, invariance, and awkward data."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize

from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import group_rows
from _modelkit.mixed.workspace import workspace
from tests.modelkit.simulated import (
    BINOMIAL,
    FAMILIES,
    GAUSSIAN,
    POISSON,
    climb,
    evaluate,
    fit_glmm,
    simulated,
)

GLM_FAMILIES = {BINOMIAL: sm.families.Binomial(), POISSON: sm.families.Poisson()}


def fit(rows, blocks, **changes):
    return fit_glmm(group_rows(**(rows | changes)), blocks)


def errors(estimate):
    return np.sqrt(estimate.cov_params.diagonal()[: len(estimate.beta)])


@pytest.mark.parametrize("between", [0.5, 3.0, 1e5])
def test_balanced_one_way_layout_has_its_closed_form(between):
    rng = np.random.default_rng(0)
    y = between * rng.normal(size=(12, 1)) + rng.normal(size=(12, 20))
    ones = np.ones((240, 1))
    estimate = fit_glmm(group_rows(y.ravel(), ones, ones, np.arange(240) // 20, GAUSSIAN), [1])
    within, of_means = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var()
    assert estimate.converged
    assert estimate.extras[0] ** 2 == pytest.approx(within, rel=1e-5)
    assert estimate.covariance[0, 0] == pytest.approx(of_means - within / 20, rel=1e-5)
    assert errors(estimate)[0] == pytest.approx(np.sqrt(of_means / 12), rel=1e-5)


@pytest.mark.parametrize("family", GLM_FAMILIES)
@pytest.mark.parametrize("blocks", [[], [1], [2], [1, 1]])
def test_identical_groups_give_the_glm(family, blocks):
    one = simulated(family, [], n_groups=1, size=50)
    X, y = np.tile(one["X"], (6, 1)), np.tile(one["y"], 6)
    estimate = fit(one, blocks, y=y, X=X, Z=X[:, : sum(blocks)], groups=np.arange(300) // 50)
    glm = sm.GLM(y, X, GLM_FAMILIES[family]).fit(tol=1e-12)
    assert estimate.converged and estimate.singular == bool(blocks)
    assert not estimate.gamma.any() and not estimate.effects.any()
    assert estimate.loglik == pytest.approx(glm.llf, abs=1e-8)
    assert_allclose(estimate.beta, glm.params, atol=1e-5)
    assert_allclose(errors(estimate), glm.bse, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_climb_leaves_a_zero_that_is_only_stationary(family):
    rows = simulated(family, [1.0, 0.7])
    data, layout = group_rows(**rows), block_layout(4, [2])
    work = workspace(data, layout, hessian=True)
    params = np.zeros_like(work.gradient)
    loglik, converged, _ = climb(data, layout, params, work, 1e-10, 100)
    assert converged
    assert loglik == pytest.approx(fit(rows, [2]).loglik, abs=1e-7)


def test_a_climb_cut_short_says_so():
    data, layout = group_rows(**simulated(POISSON, [1.0])), block_layout(4, [1])
    work = workspace(data, layout, hessian=True)
    assert not climb(data, layout, np.ones(5), work, 1e-10, 2)[1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_no_general_optimizer_beats_a_fit_on_few_groups(family, seed):
    data = group_rows(**simulated(family, [0.0, 1.0, 0.2], n_groups=3, size=40, seed=seed))
    estimate = fit_glmm(data, [3])
    # Three groups, less their mean, span two directions at most.
    assert estimate.converged and estimate.singular and not estimate.gamma[:, 2].any()

    def objective(params):
        loglik, gradient, _ = evaluate(data, [3], params)
        return -loglik, -gradient

    bounds = [(-5, 5)] * 10 + [(0.1, 5)] * (family == GAUSSIAN)
    starts = np.random.default_rng(seed).uniform(0.1, 1.0, (3, len(bounds)))
    rival = min(optimize.minimize(objective, s, jac=True, bounds=bounds).fun for s in starts)
    assert -1e-7 < estimate.loglik + rival < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0.0), (1e-6, 0.0), (1.0, 2010.0)])
def test_units_and_origin_of_a_random_slope_do_not_matter(family, scale, shift):
    rows = simulated(family, [0.8, 0.5])
    X = rows["X"] * [1, scale, 1, 1] + [0, shift, 0, 0]
    plain, moved = fit(rows, [2]), fit(rows, [2], X=X, Z=X[:, :2])
    assert moved.converged and not moved.singular
    assert moved.loglik == pytest.approx(plain.loglik, abs=1e-8)
    assert_allclose(X @ moved.beta, rows["X"] @ plain.beta, atol=1e-6)
    assert_allclose(X[:, :2] @ moved.effects.T, rows["Z"] @ plain.effects.T, atol=1e-6)
    assert errors(moved)[1] * scale == pytest.approx(errors(plain)[1], rel=1e-6)


def test_units_of_the_response_and_of_its_weights_do_not_matter():
    rows = simulated(GAUSSIAN, [0.8, 0.5])
    plain, scaled = fit(rows, [1, 1]), fit(rows, [1, 1], y=1e6 * rows["y"], trials=1e4)
    units = np.r_[np.full(6, 1e6), 1e8]
    assert scaled.loglik == pytest.approx(plain.loglik - 360 * np.log(1e6), abs=1e-7)
    assert_allclose(scaled.params / units, plain.params, rtol=1e-7)
    assert_allclose(scaled.cov_params / np.outer(units, units), plain.cov_params, atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("sds", "n_groups"), [([0.8, 0.6, 0.6], 30), ([1.0, 1.0, 1.0], 3)])
def test_covariance_inverts_the_information_off_the_boundary(family, sds, n_groups):
    rows = simulated(family, sds, n_groups, size=600 // n_groups)
    X = rows["X"] * [1, 3, 0.5, 1] + [0, 2, -1, 0]
    data = group_rows(**(rows | {"X": X, "Z": X[:, :3]}))
    estimate = fit_glmm(data, [3])
    information = -evaluate(data, [3], estimate.params, hessian=True)[2]
    free = np.ix_(estimate.params != 0.0, estimate.params != 0.0)
    expected = np.zeros_like(information)
    expected[free] = np.linalg.inv(information[free])
    if family == GAUSSIAN:
        expected[:4], expected[:, :4] = 0.0, 0.0
        expected[:4, :4] = np.linalg.inv(information[:4, :4])
    assert estimate.singular == (n_groups == 3)
    assert_allclose(estimate.cov_params, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_warm_start_gives_the_same_fit_sooner(family):
    data = group_rows(**simulated(family, [0.8, 0.8], n_groups=60))
    cold = fit_glmm(data, [2])
    warm = fit_glmm(data, [2], cold, errors=False)
    assert warm.cov_params is None and warm.record.evaluations <= 2
    assert_allclose(warm.params, cold.params, atol=1e-5)


def test_a_redundant_random_column_changes_nothing():
    rows = simulated(POISSON, [0.8, 0.5])
    padded = fit(rows, [3], Z=np.column_stack([rows["Z"][:, 0], np.zeros(360), rows["Z"][:, 1]]))
    assert padded.converged and padded.singular and not padded.covariance[1].any()
    assert padded.loglik == pytest.approx(fit(rows, [2]).loglik, abs=1e-8)
    assert np.isfinite(padded.cov_params).all()


def test_a_variance_that_the_groups_cannot_identify_leaves_usable_errors():
    # A slope on a group-level indicator has three parameters for two variances.
    rows = simulated(POISSON, [0.8])
    rows["X"][:, 1] = rows["groups"] % 2
    both = np.column_stack([1 - rows["X"][:, 1], rows["X"][:, 1]])
    redundant, identified = fit(rows, [2], Z=rows["X"][:, :2]), fit(rows, [1, 1], Z=both)
    assert redundant.converged
    assert redundant.loglik == pytest.approx(identified.loglik, abs=1e-7)
    assert_allclose(errors(redundant), errors(identified), rtol=1e-3)


def test_a_model_may_have_no_fixed_effects():
    rows = simulated(BINOMIAL, [1.0])
    data = group_rows(**(rows | {"X": rows["X"][:, :0]}))
    best = optimize.minimize_scalar(lambda sd: -evaluate(data, [1], [sd])[0], bounds=(0, 5))
    assert fit_glmm(data, [1]).params == pytest.approx([best.x], abs=1e-4)


@pytest.mark.parametrize("size", [2, 12, 700])
def test_complete_separation_names_its_column_alone(size):
    rows = simulated(BINOMIAL, [1.0], size=size)
    estimate = fit(rows, [1], y=rows["X"][:, 2] > 0.4)
    assert estimate.separating == (2,) and not estimate.converged


@pytest.mark.parametrize("family", GLM_FAMILIES)
def test_a_level_without_events_separates(family):
    rows = simulated(family, [1.0])
    rows["X"][:, 3] = np.arange(360) < 15
    estimate = fit(rows, [1], y=rows["y"] * (1 - rows["X"][:, 3]))
    assert estimate.separating == (3,) and not estimate.converged


def test_an_outlying_predictor_is_not_separation():
    rows = simulated(BINOMIAL, [1.0])
    rows["X"][0, 1], rows["y"][0] = 200.0, 1.0
    estimate = fit(rows, [1])
    assert estimate.converged and not estimate.separating and not estimate.extreme_variance


def test_groups_of_one_class_each_are_flagged():
    rows = simulated(BINOMIAL, [1.0])
    assert fit(rows, [1], y=rows["groups"] % 2).extreme_variance


def test_models_without_a_unique_fit_are_refused():
    rows = simulated(GAUSSIAN, [1.0])
    with pytest.raises(ValueError, match="column 3 is a combination"):
        fit(rows, [1], X=rows["X"][:, [0, 1, 2, 1]])
    with pytest.raises(ValueError, match="reproduce the response exactly"):
        fit(rows, [1], y=2 * rows["X"][:, 1] + 1)


def test_no_residual_variance_is_not_convergence():
    rows = simulated(GAUSSIAN, [1.0])
    assert not fit(rows, [1], y=np.sqrt(rows["groups"])).converged


@pytest.mark.parametrize(
    ("family", "sds", "intercept"),
    [
        (BINOMIAL, [4.0, 0.0], 0.0),
        (BINOMIAL, [0.5, 0.5], -3.5),
        (POISSON, [2.0, 1.0], 14.0),
        (POISSON, [0.0, 0.0], -2.0),
        (GAUSSIAN, [1e3, 0.0], 1e6),
    ],
)
def test_hard_designs_converge(family, sds, intercept):
    for seed in range(10):
        assert fit(simulated(family, sds, 12, 50, seed, intercept), [2]).converged

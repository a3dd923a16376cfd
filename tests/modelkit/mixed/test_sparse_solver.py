"""Several grouping factors and REML, from arrays: against lme4, dense algebra and ANOVA."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.satterthwaite import fixed_uncertainty
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.mixed.sparse.pattern import find_pattern, number_effects
from tests.data import r_data
from tests.modelkit import simulated as families
from tests.modelkit.mixed.test_estimate_references import reference
from tests.modelkit.simulated import BINOMIAL, GAUSSIAN, POISSON, draw_responses

FAMILIES = [*families.BINOMIALS, POISSON, *families.DISPERSED]


def intercepts(labels):
    return GroupingFactor(
        pd.factorize(np.asarray(labels), sort=True)[0], np.ones((len(labels), 1)), [1]
    )


def penicillin():
    t = r_data("lme4", "Penicillin")
    factors = [intercepts(t.plate), intercepts(t["sample"])]
    return mixed_data(t.diameter, np.ones((len(t), 1)), factors, GAUSSIAN)


def verbagg():
    t = r_data("lme4", "VerbAgg")
    X = patsy.dmatrix("Anger + I(1 * (Gender == 'M')) + btype + situ", t)
    X = np.asarray(X)[:, [0, 4, 5, 1, 2, 3]]
    return mixed_data(t.r2 == "Y", X, [intercepts(t.id), intercepts(t["item"])], BINOMIAL)


def sleepstudy(blocks):
    t = r_data("lme4", "sleepstudy")
    X = np.asarray(patsy.dmatrix("Days", t))
    return mixed_data(
        t.Reaction, X, [GroupingFactor(intercepts(t.Subject).codes, X, blocks)], GAUSSIAN
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("penicillin_crossed_ml", penicillin),
        ("verbagg_crossed", verbagg),
        ("sleepstudy_corr_reml", lambda: sleepstudy([2])),
        ("sleepstudy_indep_reml", lambda: sleepstudy([1, 1])),
    ],
)
def test_agrees_with_lme4(name, make):
    expected, data = reference(name), make()
    fit = fit_mixed(data, reml=name.endswith("reml"))
    errors = np.array([*expected["std_errors"].values()])
    assert fit.converged
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-4)
    gaps = np.abs(fit.beta - [*expected["coefficients"].values()])
    assert np.all(gaps <= np.maximum(1e-3 * errors, 1e-4))
    assert_allclose(np.sqrt(fit.cov_params.diagonal()[: len(errors)]), errors, rtol=5e-3)
    blocks = [block["cov"] for block in expected["random_effect_covariance"]]
    assert_allclose(fit.covariance, linalg.block_diag(*blocks), rtol=5e-3)
    each = [fit.effects[own][:, data.levels.owners == f] for f, own in enumerate(data.levels.spans)]
    for effects, modes in zip(each, expected["conditional_modes"], strict=True):
        assert_allclose(effects[:5], modes["values"], rtol=1e-3, atol=1e-4)


def tangled(family, seed=0, n=400, sd=0.3):
    """Slopes in 12 clusters, crossed with 4 raters, with 120 units nested in 60 in the clusters."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    unit = rng.integers(120, size=n)
    factors = [
        GroupingFactor(unit // 10, X[:, :2], [2]),
        GroupingFactor(rng.integers(4, size=n), X[:, [0, 2]], [1, 1]),
        GroupingFactor(unit, X[:, :1], [1]),
        GroupingFactor(unit // 2, X[:, 1:2], [1]),
    ]
    offset, trials = rng.normal(0.0, 0.1, n), rng.integers(1, 4, n)
    eta = offset + X @ [6.0 if family == families.GAMMA_INVERSE else 0.5, 0.2, -0.2]
    for codes, Z, _ in factors:
        eta += (Z * rng.normal(0.0, sd, (120, Z.shape[1]))[codes]).sum(axis=1)
    y = draw_responses(family, eta, trials, 0.2, rng)
    rows = {"y": y, "X": X, "trials": trials, "offset": offset}
    return {**rows, "factors": factors, "family": family}


def somewhere(family):
    intercept = 6.0 if family == families.GAMMA_INVERSE else 0.4
    last = [0.5] * (family in families.DISPERSED)
    return np.array([intercept, 0.1, -0.1, 0.3, -0.1, 0.2, 0.25, 0.15, 0.3, 0.2, *last])


def dense(factors, covariance):
    """The whole Z, and the covariance of all effects."""
    designs, priors, first = [], [], 0
    for codes, Z, _ in factors:
        levels, own = np.eye(codes.max() + 1), slice(first, first + Z.shape[1])
        designs.append((levels[codes][:, :, None] * Z[:, None, :]).reshape(len(Z), -1))
        priors.append(np.kron(levels, covariance[own, own]))
        first = own.stop
    return np.hstack(designs), linalg.block_diag(*priors)


def dense_covariance():
    gamma = linalg.block_diag([[0.3, 0.0], [-0.1, 0.2]], np.diag([0.25, 0.15, 0.3, 0.2]))
    return gamma @ gamma.T


def test_linear_likelihoods_are_those_of_the_dense_normal():
    rows, params = tangled(GAUSSIAN), somewhere(GAUSSIAN)
    data, X, y = mixed_data(**rows), rows["X"], rows["y"] - rows["offset"]
    Z, prior = dense(rows["factors"], dense_covariance())
    V = Z @ prior @ Z.T + np.diag(0.25 / rows["trials"])
    normal = stats.multivariate_normal(cov=V)
    assert Likelihood(data)(params)[0] == pytest.approx(normal.logpdf(y - X @ params[:3]))
    information = X.T @ np.linalg.solve(V, X)
    beta = np.linalg.solve(information, X.T @ np.linalg.solve(V, y))
    restricted = normal.logpdf(y - X @ beta) - 0.5 * np.linalg.slogdet(information / 2 / np.pi)[1]
    assert Likelihood(data, reml=True)(params)[0] == pytest.approx(restricted, abs=1e-8)


def test_poisson_likelihood_is_the_dense_laplace_approximation():
    rows, params = tangled(POISSON) | {"trials": 1.0}, somewhere(POISSON)
    Z, prior = dense(rows["factors"], dense_covariance())
    U, fixed = Z @ np.linalg.cholesky(prior), rows["offset"] + rows["X"] @ params[:3]
    modes = np.zeros(U.shape[1])
    for _ in range(15):
        mean = np.exp(fixed + U @ modes)
        H = np.eye(len(modes)) + (U.T * mean) @ U
        modes += np.linalg.solve(H, U.T @ (rows["y"] - mean) - modes)
    joint = stats.poisson.logpmf(rows["y"], mean).sum() - 0.5 * modes @ modes
    expected = joint - 0.5 * np.linalg.slogdet(H)[1]
    assert Likelihood(mixed_data(**rows))(params)[0] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("family", "reml"), [*((f, False) for f in FAMILIES), (GAUSSIAN, True)])
def test_derivatives_match_differences(family, reml):
    likelihood, params = Likelihood(mixed_data(**tangled(family)), reml=reml), somewhere(family)
    _, gradient, hessian = likelihood(params, hessian=True)
    for j, step in enumerate(1e-5 * np.eye(len(params))):
        above, below = likelihood(params + step), likelihood(params - step)
        assert gradient[j] == pytest.approx((above[0] - below[0]) / 2e-5, abs=1e-5, rel=1e-6)
        assert_allclose(hessian[j], (above[1] - below[1]) / 2e-5, atol=1e-4 * np.abs(hessian).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_two_copies_of_a_factor_are_one_factor_with_two_blocks(family):
    rows = tangled(family, seed=1)
    codes, Z, _ = rows.pop("factors")[0]
    apart = [GroupingFactor(codes, Z[:, :1], [1]), GroupingFactor(codes, Z[:, 1:], [1])]
    one = fit_mixed(mixed_data(factors=[GroupingFactor(codes, Z, [1, 1])], **rows))
    two = fit_mixed(mixed_data(factors=apart, **rows))
    assert two.converged
    assert two.loglik == pytest.approx(one.loglik, abs=1e-7)
    assert_allclose(two.params, one.params, atol=1e-5)
    assert_allclose(two.cov_params.diagonal(), one.cov_params.diagonal(), rtol=1e-3)


@pytest.mark.parametrize("family", [BINOMIAL, GAUSSIAN, families.NEGATIVE_BINOMIAL])
def test_boundary_fits_are_maxima_with_exact_zeros(family):
    data = mixed_data(**tangled(family, seed=2, sd=0.0))
    fit, likelihood = fit_mixed(data), Likelihood(data)
    assert fit.converged
    assert fit.singular
    assert np.isfinite(fit.cov_params).all()
    assert likelihood(fit.params)[0] == pytest.approx(fit.loglik, abs=1e-7)
    bounds = [(None, None)] * 10 + [(1e-3, None)] * (len(fit.params) - 10)
    rival = optimize.minimize(
        lambda params: [-part for part in likelihood(params)[:2]],
        somewhere(family),
        jac=True,
        bounds=bounds,
    )
    assert fit.loglik > -rival.fun - 1e-7


@pytest.mark.parametrize(("family", "reml"), [(POISSON, False), (GAUSSIAN, True)])
def test_frequencies_repeat_rows_whatever_their_order_and_units(family, reml):
    rows, rng = tangled(family, seed=3), np.random.default_rng(0)
    counts = rng.integers(3, size=400)
    weighted = fit_mixed(mixed_data(**rows, frequencies=counts), reml=reml)
    order = rng.permutation(np.repeat(np.arange(400), counts))
    copies = {name: rows[name][order] for name in ("y", "X", "trials", "offset")}
    factors = [GroupingFactor(f.codes[order], 1e4 * f.Z[order], f.blocks) for f in rows["factors"]]
    repeated = fit_mixed(mixed_data(**copies, factors=factors, family=family), reml=reml)
    assert repeated.loglik == pytest.approx(weighted.loglik, abs=1e-7)
    assert_allclose(repeated.beta, weighted.beta, atol=1e-6)
    assert_allclose(1e8 * repeated.covariance, weighted.covariance, atol=1e-5)


def test_a_warm_start_returns_to_the_same_fit_sooner():
    data = verbagg()
    cold = fit_mixed(data)
    warm = fit_mixed(data, cold, errors=False)
    assert warm.loglik == pytest.approx(cold.loglik, abs=1e-8)
    assert warm.record.evaluations < cold.record.evaluations


def test_nested_factors_do_not_fill_in():
    unit = np.random.default_rng(0).permutation(np.arange(8000) // 2)
    factors = [intercepts(unit // size) for size in (16, 1, 4)]
    levels = mixed_data(unit, np.ones((8000, 1)), factors, GAUSSIAN).levels
    numbering = number_effects(levels)
    pattern = find_pattern(numbering, numbering.unknowns(levels.codes))
    assert pattern.starts[-1] <= 3 * 4000 + 2 * 1000 + 250 + 10**2


def test_conditional_variances_are_those_of_the_dense_posterior():
    rows = tangled(GAUSSIAN, seed=4)
    data, factors = mixed_data(**rows), rows["factors"]
    fit = fit_mixed(data, reml=True)
    Z, prior = dense(factors, fit.covariance)
    gain = (
        prior @ Z.T @ np.linalg.inv(Z @ prior @ Z.T + np.diag(fit.extras[0] ** 2 / rows["trials"]))
    )
    posterior, conditional = prior - gain @ Z @ prior, Conditional(data, fit.params)
    blocks = [block for factor in conditional.covariances() for block in factor]
    within = linalg.block_diag(*map(np.ones_like, blocks))
    assert_allclose(linalg.block_diag(*blocks), within * posterior, atol=1e-10)

    # Combinations of levels that the data never had, and new levels of the unit.
    rng = np.random.default_rng(0)
    shuffled = [f._replace(codes=rng.permutation(f.codes)) for f in factors]
    codes, columns = np.array([f.codes for f in shuffled]), np.hstack([f.Z for f in factors])
    codes[2, :50] = -1
    shuffled[2] = shuffled[2]._replace(Z=shuffled[2].Z * (codes[2, :, None] >= 0))
    asked = dense(shuffled, fit.covariance)[0]
    expected = ((asked @ posterior) * asked).sum(axis=1) + (codes[2] < 0) * fit.covariance[4, 4]
    for some in slice(None), slice(46, 54):
        still = np.zeros((0, len(fit.params)))
        [(variances, slopes)] = conditional.of_rows(codes[:, some], columns[some], still)
        assert_allclose(variances, expected[some], atol=1e-10)
        assert_allclose(slopes, -asked[some] @ gain @ rows["X"], atol=1e-9)


def test_degrees_of_freedom_of_a_split_plot_are_those_of_its_anova():
    t = r_data("nlme", "Oats")
    X = np.asarray(patsy.dmatrix("C(Variety, Sum) * C(nitro, Sum)", t))
    factors = [intercepts(t.Block), intercepts(t.Block + t.Variety)]
    data = mixed_data(t["yield"], X, factors, GAUSSIAN)
    fit, unit = fit_mixed(data, reml=True), np.eye(12)
    satterthwaite = fixed_uncertainty(Conditional(data, fit.params), *fit.conditioned)[0]
    assert_allclose(satterthwaite.each_df(unit), [5, 10, 10, *[45] * 9], rtol=1e-4)
    df = satterthwaite.df
    contrasts = unit[0], unit[1], unit[1:3], unit[3:6], unit[6:], unit[[1, 2, 1]]
    assert_allclose([df(contrast) for contrast in contrasts], [5, 10, 10, 45, 45, 10], rtol=1e-4)


@pytest.mark.parametrize("between", [0.5, 30.0, 1e4])
def test_reml_of_a_balanced_one_way_layout_has_its_closed_form(between):
    rng = np.random.default_rng(0)
    y = between * rng.normal(size=(12, 1)) + rng.normal(size=(12, 40))
    data = mixed_data(y.ravel(), np.ones((480, 1)), [intercepts(np.arange(480) // 40)], GAUSSIAN)
    fit = fit_mixed(data, reml=True)
    within, of_means = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    assert fit.converged
    assert_allclose(fit.params[1:] ** 2, [of_means - within / 40, within], rtol=1e-4)
    assert fit.cov_params[-1, -1] == pytest.approx(within / (2 * 468), rel=1e-4)
    variance = (of_means**2 / 11 + (within / 40) ** 2 / 468) / (2 * fit.params[1] ** 2)
    assert fit.cov_params[1, 1] == pytest.approx(variance, rel=1e-3)


def test_with_no_variance_between_groups_reml_is_least_squares():
    rng, groups = np.random.default_rng(0), np.arange(60) // 6
    X = np.column_stack([np.ones(60), np.arange(60) % 2])
    y = rng.normal(size=(10, 6))
    y = (y - y.mean(axis=1, keepdims=True)).ravel()
    beta, squares = np.linalg.lstsq(X, y)[:2]
    for factors in ([], [intercepts(groups)]):
        data = mixed_data(y, X, factors, GAUSSIAN)
        fit = fit_mixed(data, reml=True)
        assert not fit.gamma.any()
        assert_allclose(fit.beta, beta)
        assert_allclose(fit.cov_params[:2, :2], squares / 58 * np.linalg.inv(X.T @ X), rtol=1e-5)
        df = fixed_uncertainty(Conditional(data, fit.params), *fit.conditioned)[0].df([0, 1])
        assert df == pytest.approx(58, rel=1e-4)


def test_a_pickled_likelihood_gives_the_same_values():
    likelihood, params = Likelihood(penicillin()), np.array([23.0, 0.8, 1.7, 0.5])
    likelihood(2 * params)
    assert pickle.loads(pickle.dumps(likelihood))(params)[0] == likelihood(params)[0]


def test_methods_that_do_not_apply_are_refused():
    data = mixed_data(**tangled(BINOMIAL))
    with pytest.raises(ValueError, match="REML is defined only"):
        fit_mixed(data, reml=True)
    with pytest.raises(ValueError, match="one grouping factor or nested"):
        fit_mixed(data, n_quad=5)

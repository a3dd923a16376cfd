"""The default is the maximum of the likelihood itself, checked against brute-force integrals."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import hetglmm
from _modelkit.mixed.integrals import PROPAGATION, Rule
from hetglmm import compare, glmm
from tests.data import r_data

GRID = np.linspace(-6, 6, 41)
LOG_MASSES = special.log_softmax(-0.5 * GRID**2)
NESTED, CROSSED = "y ~ x + (1 | g) + (1 | site)", "y ~ x + (1 | g) + (1 | item)"


def sparse(n_groups=150, size=3, intercept=-2.0, sd=2.0, other="site", seed=0):
    """Small groups within ten sites, and across two items."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(n_groups), size)
    table = pd.DataFrame({"g": g, "site": g % 10, "item": rng.integers(2, size=len(g))})
    table["x"], table["z"] = rng.normal(size=(2, len(g)))
    eta = intercept + 0.5 * table.x + sd * rng.normal(size=n_groups)[g]
    eta += {"site": rng.normal(size=10)[table.site], "item": table["item"] - 0.5, None: 0}[other]
    counts = rng.poisson(rng.gamma(2, np.exp(eta) / 2))
    return table.assign(y=1 * (eta + rng.logistic(size=len(g)) > 0), count=counts)


@functools.cache
def fitted(formula):
    return glmm(formula, sparse(other="item" if "item" in formula else "site")).fit()


def group_logs(table, params, shift=0.0):
    """Each group's log-likelihood, summed over a fine grid of its effect."""
    eta = (params[0] + params[1] * table.x + shift).to_numpy()[:, None] + params[2] * GRID
    rows = special.log_expit(np.where(table.y.to_numpy()[:, None], eta, -eta))
    return special.logsumexp(rows.reshape(-1, 3, len(GRID)).sum(axis=1) + LOG_MASSES, axis=1)


def exact_loglik(formula, params):
    if "item" in formula:  # With two items, the integral over them has two dimensions.
        table, z = sparse(other="item"), np.linspace(-4.5, 4.5, 25)
        masses, shifts = special.log_softmax(-0.5 * z**2), params[3] * z
        second = table["item"].to_numpy() == 1
        logs = [
            [group_logs(table, params, np.where(second, b, a)).sum() for a in shifts]
            for b in shifts
        ]
        return special.logsumexp(logs + np.add.outer(masses, masses))
    table = sparse()
    if "site" not in formula:
        return group_logs(table, params).sum()
    logs = [group_logs(table, params, params[3] * z).reshape(-1, 10).sum(axis=0) for z in GRID]
    return special.logsumexp(np.transpose(logs) + LOG_MASSES, axis=1).sum()


@pytest.mark.parametrize(
    ("formula", "method", "error"),
    [
        ("y ~ x + (1 | g)", "quadrature", 0.005),
        (NESTED, "quadrature", 0.01),
        (CROSSED, "expectation propagation", 0.15),
    ],
)
def test_the_default_is_at_the_maximum_where_laplace_is_not(formula, method, error):
    res, exact = fitted(formula), functools.partial(exact_loglik, formula)
    params, covariance = res.params.to_numpy(), res.cov_params().to_numpy()
    assert res.converged and res.integration == method and res.n_quad > 1
    value = exact(params)
    assert res.llf == pytest.approx(value, abs=2 * error)
    assert res.model.loglike(params) == pytest.approx(res.llf, abs=1e-3)
    slope = np.array([exact(params + step) - value for step in 1e-6 * np.eye(len(params))]) / 1e-6
    assert slope @ covariance @ slope < error**2
    off = res.model.fit(n_quad=1).params.to_numpy() - params
    assert off @ np.linalg.solve(covariance, off) > 0.5**2


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", NESTED])
def test_its_errors_are_those_of_the_exact_curvature(formula):
    res = fitted(formula)
    direction = res.cov_params().to_numpy()[2] / res.bse.iloc[2]  # a standard error along the SD
    heights = [
        exact_loglik(formula, res.params.to_numpy() + t * direction) for t in (-0.05, 0, 0.05)
    ]
    assert np.diff(heights, 2)[0] / 0.05**2 == pytest.approx(-1, rel=0.02)


def test_rare_events_are_predicted_at_their_rate():
    table = sparse(2000, 4, intercept=-6.0, sd=1.5, other=None)
    model = glmm("y ~ x + (1 | g)", table)
    assert model.fit().predict(table[["x"]]).mean() == pytest.approx(table.y.mean(), rel=0.05)
    assert model.fit(n_quad=1).predict(table[["x"]]).mean() > 3 * table.y.mean()


def test_where_laplace_is_enough_the_fit_is_laplaces():
    model = glmm(
        "cbind(incidence, size - incidence) ~ C(period) + (1 | herd)", r_data("lme4", "cbpp")
    )
    res = model.fit()
    assert (res.n_quad, res.integration) == (1, "Laplace")
    assert res.params.equals(model.fit(n_quad=1).params)


@pytest.mark.parametrize(
    ("formula", "family", "link"),
    [
        ("y ~ x + (1 | g)", "binomial", "cloglog"),
        ("count ~ x + (x | g)", "poisson", None),
        ("count ~ x + (1 | g)", "negativebinomial", None),
        ("I(count + exp(z)) ~ x + (1 | g)", "gamma", "log"),
    ],
)
def test_the_measured_error_is_the_distance_to_the_maximum(formula, family, link):
    model = glmm(formula, sparse(30, 200, 0.0, 0.5), family=family, link=link)
    res, exact = model.fit(), model.fit(n_quad=11)
    slope = exact.model.score(res.params)
    assert res.n_quad == 1
    distance = np.sqrt(slope @ res.cov_params().to_numpy() @ slope)
    assert res.fit_history["integration_error"] == pytest.approx(distance, rel=0.1)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (x | g)", "binomial"),
        ("count ~ x + (1 | g)", "negativebinomial"),
        ("I(count + exp(z)) ~ x + (1 | g)", "gamma"),
    ],
)
def test_propagation_over_one_factor_is_quadrature(formula, family):
    link = "log" if family == "gamma" else None
    model = glmm(formula, sparse(60, 6, -1.0, 1.5), family=family, link=link)
    exact, res = model.fit(n_quad=25), model.fit(n_quad=Rule(PROPAGATION))
    assert res.converged and res.llf == pytest.approx(exact.llf, abs=0.02)
    assert ((res.params - exact.params).abs() <= 0.1 * exact.bse).all()


def test_the_score_of_nested_levels_is_the_slope_of_their_likelihood():
    table = sparse(40, 4, -1.0, 1.0).assign(region=lambda t: t.site % 2)
    formula = "count ~ x + (1 | g) + (1 | site) + (1 | region)"
    model = glmm(formula, table, family="negativebinomial").fit(n_quad=5).model
    point = np.array([-1.0, 0.4, 0.5, 0.4, 0.3, 0.6])
    assert_allclose(model.score(point), approx_fprime(point, model.loglike, 1e-6), atol=0.02)


def test_under_propagation_weights_and_counts_are_repeated_rows():
    table = sparse(60, 4, -1.0, other="item").assign(n=np.arange(240) % 3 + 1, x=lambda t: t.x > 0)
    repeated = table.loc[table.index.repeat(table.n)]
    counted = repeated.groupby(["g", "item", "x"]).y.agg(k="sum", n="size").reset_index()
    one, other = glmm(CROSSED, table, freq_weights="n").fit(), glmm(CROSSED, repeated).fit()
    by_counts = glmm(CROSSED.replace("y ~", "cbind(k, n - k) ~"), counted).fit()
    assert one.integration == "expectation propagation"
    assert one.llf == pytest.approx(other.llf, abs=1e-4)
    assert_allclose([other.params, by_counts.params], [one.params] * 2, atol=2e-3)


def test_groups_that_all_but_separate_the_outcome_have_no_fit():
    table = sparse(60, 20).assign(y=lambda t: (t.g % 2 == 0) | (t.index == 25))
    with pytest.warns(ConvergenceWarning):
        res = glmm("y ~ (1 | g)", table).fit()
    assert not res.converged and "all but separate" in res.summary().notes[0]


def test_fits_by_different_integrals_are_compared_by_one():
    res = fitted(NESTED)
    table = compare(res.update(". ~ . - x", n_quad=1), res)
    assert table.method.tolist() == ["refitted by quadrature", "ML"]
    assert table.llf.iloc[0] == pytest.approx(res.update(". ~ . - x").llf, abs=1e-3)
    crossed = compare(fitted(CROSSED).update(". ~ . - (1 | item)"), fitted(CROSSED))
    assert crossed.method.iloc[0] == "refitted by expectation propagation"
    assert crossed.pvalue.iloc[1] < 0.05


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", NESTED])
def test_the_profile_and_the_resamples_use_the_same_integral(formula):
    res, name = fitted(formula), "sd(Intercept | g)"
    resampled = res.bootstrap(6, rng=0)
    assert abs(resampled.replicates[name].mean() - res.params[name]) < 1.5 * res.bse[name]
    lower, upper = res.profile_conf_int(names=[name]).loc[name]
    assert upper - lower == pytest.approx(2 * stats.norm.isf(0.025) * res.bse[name], rel=0.1)


@pytest.mark.parametrize("formula", [NESTED, CROSSED])
def test_a_saved_fit_keeps_its_integral(formula, tmp_path):
    res = fitted(formula)
    res.save(tmp_path / "fit", rows=True)
    loaded = hetglmm.load(tmp_path / "fit")
    assert (loaded.integration, loaded.n_quad) == (res.integration, res.n_quad)
    assert loaded.model.loglike(res.params) == pytest.approx(res.llf, abs=1e-3)


def test_a_penalized_fit_that_laplace_misleads_has_not_converged():
    with pytest.warns(ConvergenceWarning) as caught:
        res = hetglmm.penalized_glmm("y ~ x + (1 | g)", sparse(400, 2, -4.0, other=None)).fit()
    assert not res.converged and "glmm()" in str(caught[-1].message)
    assert "NOT converge" in res.summary().notes[0] and "glmm()" in res.summary().notes[0]

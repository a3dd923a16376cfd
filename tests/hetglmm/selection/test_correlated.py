"""Penalized fits with correlated random effects."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import hetglmm
from _modelkit.mixed.data import Layout
from _modelkit.mixed.likelihood import evaluate
from _modelkit.numerics.penalties import penalty_terms
from hetglmm.selection.loadings import Loadings

FAMILIES = ["binomial", "poisson", "gaussian"]
FORMS = ["unstructured", "factor"]
WHOLE = "y ~ x0 + x1 + x2 + x3 + x4 + (x0 + x1 + x2 + x3 + x4 | g)"
# The intercept, x0, x1 and x2 share two factors. x3 and x4 do nothing.
LOADINGS = np.array([[0.8, 0.0], [0.6, 0.6], [-0.6, 0.6], [0.0, -0.8]])


def simulate(family, seed=0, n=600, groups=15, p=5):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=(n, p)), np.arange(n) % groups
    own = (rng.normal(size=(groups, 2)) @ LOADINGS.T)[g]
    eta = own[:, 0] + np.sum(x[:, :3] * (1.0 + own[:, 1:]), axis=1)
    y = {
        "binomial": lambda: rng.binomial(1, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(0.4 * eta)),
        "gaussian": lambda: 3.0 * (eta + rng.normal(size=n)),
    }[family]()
    return pd.DataFrame(x, columns=[f"x{j}" for j in range(p)]).assign(y=y, g=g)


def model(family, cov, formula=WHOLE, **settings):
    return hetglmm.penalized_glmm(formula, simulate(family), family=family, cov=cov, **settings)


@pytest.fixture(scope="module", params=FORMS)
def tuned(request):
    return model("binomial", request.param).fit()


@pytest.mark.parametrize("family", FAMILIES)
def test_no_penalty_gives_the_glmm(family):
    formula, table = "y ~ x0 + x1 + x3 + (x0 + x1 + x3 | g)", simulate(family)
    table["x0"] = 5.0 + 2.0 * table.x0
    exact = hetglmm.glmm(formula, table, family=family).fit(1, reml=False)
    fit = hetglmm.penalized_glmm(formula, table, family=family, cov="unstructured").fit(lam=(0, 0))
    assert fit.llf == pytest.approx(exact.llf, abs=1e-4)
    np.testing.assert_allclose(fit.fe_params, exact.fe_params, atol=1e-3)
    np.testing.assert_allclose(fit.cov_re["g"], exact.cov_re["g"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(fit.random_effects["g"], exact.random_effects["g"], atol=1e-2)


@pytest.mark.parametrize("cov", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_huge_penalty_leaves_what_is_unpenalized(family, cov):
    fit = model(family, cov, unpenalized=["x3"]).fit(lam=(1e3, 1e3))
    exact = hetglmm.glmm("y ~ x3 + (1 | g)", simulate(family), family=family).fit(1, reml=False)
    assert (fit.selected, fit.selected_random) == (["x3"], [])
    assert fit.llf == pytest.approx(exact.llf, abs=1e-6)


@pytest.mark.parametrize("cov", FORMS)
@pytest.mark.parametrize(
    ("family", "penalty", "l1_ratio"),
    [
        ("binomial", "lasso", 1.0),
        ("binomial", "ridge", 1.0),
        ("poisson", "scad", 1.0),
        ("poisson", "lasso", 0.5),
        ("gaussian", "mcp", 0.7),
        ("gaussian", "lasso", 1.0),
    ],
)
def test_no_small_change_lowers_the_objective(family, penalty, l1_ratio, cov):
    fit = model(family, cov, penalty=penalty, l1_ratio=l1_ratio).fit(lam=(0.02, 0.01))
    problem, point = fit.record.path.problem, fit.record.search[1]
    data, rows = problem.data, Loadings.of(point.state, point.modes)
    fixed, random = (problem.shape.at(lam / problem.unit, problem.curvature) for lam in fit.lam)
    assert fit.converged
    assert {"x0", "x1", "x2"} <= set(fit.selected_random) <= set(fit.selected)

    # Rows may turn towards a further factor, unless their number is limited.
    gamma = np.pad(rows.gamma, [(0, 0), (0, cov == "unstructured")])
    places, cols = np.indices(gamma.shape).reshape(2, -1)
    layout = Layout(np.arange(6), rows.effects[places], cols.copy(), gamma.shape[1])
    sigma = [np.sqrt(point.state.dispersion)] * (family == "gaussian")
    beta = np.zeros(6)
    beta[point.state.fixed] = point.state.coefficients

    def objective(params):
        loglik = evaluate(data, layout, params)[0]
        value = -loglik / data.nobs
        if sigma:
            value = 0.5 * np.exp(2.0 * (data.constant - loglik) / data.nobs - 1.0)
        for j in range(1, 6):
            ridge = 0.5 * fixed.ridge * params[j] ** 2
            value += ridge if j in rows.effects else penalty_terms(fixed, abs(params[j]))[0]
        lengths = np.linalg.norm(params[6 : 6 + gamma.size].reshape(gamma.shape), axis=1)
        return value + sum(penalty_terms(random, length)[0] for length in lengths[rows.effects > 0])

    optimum = np.concatenate([beta, gamma.ravel(), sigma])
    steps = np.vstack([np.eye(optimum.size), -np.eye(optimum.size)])
    assert min(objective(optimum + 1e-4 * step) for step in steps) > objective(optimum) - 1e-11


def test_tuning_finds_the_variables_and_their_correlations(tuned):
    assert tuned.selected == tuned.selected_random == ["x0", "x1", "x2"]
    exact = hetglmm.glmm("y ~ x0 + x1 + x2 + (x0 + x1 + x2 | g)", simulate("binomial")).fit()
    np.testing.assert_allclose(tuned.cov_re["g"].iloc[:4, :4], exact.cov_re["g"], atol=0.1)
    assert not tuned.cov_re["g"].iloc[4:].any(axis=None)
    if tuned.model.cov == "factor":
        assert tuned.n_factors == 2
        assert set(tuned.path.factors) == {1, 2, 3}


def test_the_likelihood_is_real(tuned):
    fitted, params = tuned.model, tuned.params.to_numpy()
    assert fitted.loglike(params) == pytest.approx(tuned.llf, abs=1e-7)
    assert model("binomial", fitted.cov).loglike(tuned.params) == pytest.approx(tuned.llf, abs=1e-7)
    point = params + 0.05
    for function, derivative in [(fitted.loglike, fitted.score), (fitted.score, fitted.hessian)]:
        numerical = approx_fprime(point, function, 1e-5, centered=True)
        np.testing.assert_allclose(derivative(point), numerical, atol=1e-3)


@pytest.mark.parametrize("criterion", ["ebic", "bic", "bich", "icq"])
def test_each_criterion_selects_its_lowest_point(tuned, criterion):
    chosen = tuned.select(criterion)
    assert getattr(chosen.record.search[1], criterion, chosen.icq) == pytest.approx(
        tuned.path[criterion].min()
    )
    assert {"x0", "x1", "x2"} <= set(chosen.selected_random)


def test_bic_counts_the_free_loadings(tuned):
    rank = tuned.n_factors
    count = 4 + 4 * rank - rank * (rank - 1) / 2
    assert tuned.bic == pytest.approx(-2 * tuned.llf + np.log(600) * count)


def test_the_chosen_penalty_gives_the_same_fit(tuned):
    assert tuned.model.fit(lam=tuned.lam).llf == pytest.approx(tuned.llf, abs=1e-5)


def test_the_summary_shows_correlations(tuned):
    covariance, text = tuned.cov_re["g"].to_numpy(), tuned.summary().as_text()
    line = next(line for line in text.splitlines() if line.startswith("(2) x0"))
    correlation = covariance[1, 0] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    assert line.split()[2:] == [f"{correlation:.2f}", "1.00"]
    assert max(map(len, text.splitlines())) <= 100


def test_units_and_order_do_not_matter(tuned):
    table = simulate("binomial").sample(frac=1.0, random_state=0)
    table["x1"] = 2000.0 - 50.0 * table.x1
    formula = "y ~ x4 + x3 + x2 + x1 + x0 + (x2 + x4 + x0 + x3 + x1 | g)"
    other = hetglmm.penalized_glmm(formula, table, cov=tuned.model.cov).fit()
    np.testing.assert_allclose(other.predict().sort_index(), tuned.predict(), atol=1e-5)


def test_tuned_ridge_keeps_every_slope_whatever_the_units():
    formula, table = "y ~ x0 + x3 + (x0 + x3 | g)", simulate("gaussian")
    first, second = (
        hetglmm.penalized_glmm(formula, rows, penalty="ridge", cov="factor").fit()
        for rows in (table, table.assign(y=100.0 * table.y))
    )
    assert first.selected_random == ["x0", "x3"]
    np.testing.assert_allclose(second.params, 100.0 * first.params, rtol=1e-3)
    assert first.model.fit(lam=first.lam).llf == pytest.approx(first.llf)


def test_the_bootstrap_repeats_the_fit():
    fit = model("gaussian", "factor", "y ~ x0 + x3 + (x0 + x3 | g)").fit()
    resampled = fit.bootstrap(5, rng=0, n_jobs=1)
    assert resampled.selection_frequency["x0"] == 1.0
    assert resampled.replicates["chol(x0, Intercept | g)"].std() > 0
    assert "Correlations" in resampled.summary().as_text()


@pytest.mark.parametrize("cov", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_more_predictors_than_rows(family, cov):
    table = simulate(family, n=60, groups=4, p=120)
    formula, scope = "y ~ cols(names) + (cols(names) | g)", {"names": table.columns[:-2]}
    fit = hetglmm.penalized_glmm(formula, table, family=family, cov=cov, eval_env=scope).fit()
    assert fit.converged
    assert len(fit.selected) <= 6
    assert fit.path.n_fixed.max() <= 1 + 60 / np.log(59)

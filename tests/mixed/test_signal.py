"""The default tells no signal from a sparse one and a diffuse one, and tests nothing it chose."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from hetglmm.datasets import simulate_expression

CRITERIA = ("ebic", "bic", "bich", "icq", "cv")


def correlated(seed, effects, n=400, p=30, rho=0.3):
    rng, study = np.random.default_rng(seed), np.arange(n) % 8
    x = np.sqrt(1 - rho) * rng.normal(size=(n, p)) + np.sqrt(rho) * rng.normal(size=(n, 1))
    slopes = effects * (1 + 0.5 * rng.normal(size=(8, len(effects))))[study]
    eta = (x[:, : len(effects)] * slopes).sum(axis=1)
    return pd.DataFrame(x).add_prefix("x").assign(y=rng.random(n) < expit(eta), study=study)


def model(table, bar="cols(names)", **settings):
    scope = {"names": table.filter(like="x").columns}
    formula = f"y ~ cols(names) + ({bar} | study)"
    return hetglmm.penalized_glmm(formula, table, eval_env=scope, **settings)


@pytest.fixture(scope="module")
def diffuse():
    return correlated(0, np.full(30, 0.15), rho=0.2)


def test_correlated_predictors_do_not_flood_a_sparse_signal():
    fits = [model(correlated(seed, np.ones(3), 800, 40)).fit() for seed in range(10)]
    assert {fit.penalty for fit in fits} == {"mcp"}
    assert all({"x0", "x1", "x2"} <= set(fit.selected) for fit in fits)
    assert np.mean([len(fit.selected) - 3 for fit in fits]) <= 0.5
    assert "sparse" in str(fits[0].summary())


def test_a_diffuse_signal_gets_the_ridge_and_a_named_penalty_does_not(diffuse):
    fit, named = model(diffuse).fit(), model(diffuse, penalty="mcp").fit()
    ridge = model(diffuse, penalty="ridge", cov="shared").fit()
    assert (fit.penalty, named.penalty, fit.model.penalty) == ("ridge", "mcp", "auto")
    assert_allclose(fit.params, ridge.params)
    assert_allclose(named.params, named.model.fit(lam=named.lam).params, atol=1e-5)
    assert fit.fit_history["log_bayes_factor"] > np.log(30 / 0.05)
    new = correlated(1, np.full(30, 0.15), 4000, rho=0.2)
    errors = [np.mean((one.predict(new, "marginal") - new.y) ** 2) for one in (fit, named)]
    assert errors[0] < errors[1]


def test_a_diffuse_fit_shows_the_path_that_lost(diffuse):
    fit = model(diffuse).fit()
    assert list(fit.path["penalty"][fit.path["chosen"]]) == ["ridge"]
    named = model(diffuse, penalty="mcp").fit().path
    assert_allclose(fit.path["ebic"][:-1], named["ebic"])
    assert fit.plot_path().axes[0].get_title() == "The MCP path, which lost to a ridge"
    assert "lost to a ridge" in fit.plot_criterion().axes[0].get_legend().get_texts()[0].get_text()


def test_the_evidence_for_a_ridge_is_the_density_of_a_linear_response():
    table = correlated(0, np.full(30, 0.3), 60).assign(y=lambda t: t.x0 + t.x1 + 2.0 * t.y)
    scope = {"names": table.columns[:30]}
    fit = hetglmm.penalized_glmm(
        "y ~ 0 + cols(names)", table, penalty="ridge", eval_env=scope
    ).fit()
    x = table.iloc[:, :30] / table.iloc[:, :30].std(ddof=0)
    covariance = fit.scale * (np.eye(60) + x @ x.T / (60 * fit.lam[0]))
    expected = -2 * stats.multivariate_normal(cov=covariance).logpdf(table.y)
    assert fit.record.path.evidence == pytest.approx(expected)


def test_no_criterion_selects_noise_among_many_columns():
    fits = [model(correlated(seed, np.zeros(1), 200, 60), "1").fit() for seed in range(150)]
    for criterion in CRITERIA[:4]:
        assert np.mean([bool(fit.select(criterion).selected) for fit in fits]) <= 0.1
    assert "none found" in str(fits[0].summary())
    # Under a named penalty, BIC is only BIC.
    assert any(
        model(correlated(seed, np.zeros(1), 200, 60), "1", penalty="mcp").fit("bic").selected
        for seed in range(5)
    )


@pytest.mark.parametrize("penalty", ["auto", "mcp", "lasso"])
def test_every_criterion_charges_for_screening(penalty):
    table = simulate_expression(300, 100, n_pairs=0, rng=0)
    scope = {"genes": table.attrs["genes"]}
    formula = "basal ~ tsp(genes) + (tsp | study)"
    fit = hetglmm.penalized_glmm(formula, table, penalty=penalty, eval_env=scope).fit()
    assert fit.path["n_fixed"].max() > 5
    assert not any(fit.select(criterion).selected for criterion in CRITERIA[:4])


def test_noise_is_left_out_beside_a_slope_of_mean_zero():
    kept = []
    for seed in range(40):
        rng, g = np.random.default_rng(seed), np.repeat(np.arange(30), 12)
        x, z, noise = rng.normal(size=(3, 360))
        y = rng.normal(size=30)[g] + 0.7 * rng.normal(size=30)[g] * x + noise
        fit = hetglmm.penalized_glmm("y ~ z + (x | g)", {"y": y, "x": x, "z": z, "g": g}).fit()
        assert fit.selected_random == ["x"]
        kept.append("z" in fit.selected)
    assert np.mean(kept) <= 0.1


def test_tests_wait_for_the_bootstrap():
    table = correlated(0, np.ones(2), p=5)
    fit = model(table).fit()
    assert fit.pvalues.isna().all() and fit.conf_int().isna().all(axis=None)
    assert "P>" not in str(fit.summary()) and "std err" not in str(fit.summary())
    with pytest.warns(EstimabilityWarning, match="same data chose"):
        assert np.isnan(fit.t_test("x0 = x1").pvalue)
    with pytest.warns(EstimabilityWarning, match="same data chose"):
        assert fit.get_prediction(table[:3]).limits()[0].isna().all()
    resampled = fit.bootstrap(20, rng=0)
    assert (resampled.pvalues[["x0", "x1"]] < 0.05).all()
    assert np.isfinite(resampled.t_test("x0 = x1").pvalue)


def test_nothing_is_tested_beside_a_ridge(diffuse):
    resampled = model(diffuse, "1", unpenalized="x0").fit().bootstrap(5, rng=0)
    assert resampled.penalty == "ridge" and resampled.pvalues.isna().all()
    with pytest.warns(EstimabilityWarning, match="shrunk together"):
        assert np.isnan(resampled.wald_test("x0 = x1").pvalue)


def test_overdispersed_counts_select_no_noise():
    fits = []
    for seed in range(40):
        counts = np.random.default_rng(seed).negative_binomial(2, 2 / 7, 400)
        table = correlated(seed, np.zeros(1)).assign(y=counts)
        fits.append(model(table, "1", family="poisson").fit())
    assert np.mean([bool(fit.selected) for fit in fits]) <= 0.1
    # The variance is 17.5 and the mean 5.
    assert np.mean([fit.fit_history["dispersion"] for fit in fits]) == pytest.approx(3.5, rel=0.1)
    assert "times as much" in " ".join(fits[0].summary().notes)


@pytest.mark.parametrize(("studies", "effect"), [(5, 0.0), (40, 1.0)])
def test_predictors_of_whole_studies_need_enough_studies(studies, effect):
    found = []
    for seed in range(30):
        rng, study = np.random.default_rng(seed), np.arange(600) % studies
        x = rng.normal(size=(studies, 20))
        y = rng.random(600) < expit(effect * x[:, 0] + 0.7 * rng.normal(size=studies))[study]
        table = pd.DataFrame(x[study]).add_prefix("x").assign(y=y, study=study)
        found.append(model(table, "1").fit().selected)
    assert np.mean([selected == ["x0"] * bool(effect) for selected in found]) >= 0.9


def test_slopes_that_separate_small_groups_end_the_path():
    table = correlated(0, np.ones(4), 400, 100).assign(study=np.arange(400) % 40)
    fit = model(table, penalty="mcp").fit("bich")
    assert fit.params.filter(like="sd(").max() < 10


def test_groups_that_look_alike_are_still_left_out_one_by_one():
    x, y = np.tile([0, 1], 60), np.tile([0, 1, 0, 1, 0, 1, 1, 0], 15)
    fit = model(pd.DataFrame({"x0": x, "y": y, "study": np.arange(120) // 40}), "1").fit("cv")
    assert fit.selected == ["x0"] and np.isfinite(fit.path["cv"]).all()

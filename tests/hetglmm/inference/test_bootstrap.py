"""The mixed bootstrap's intervals, its credit to similar pairs, and its subsamples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hetglmm
from hetglmm.datasets import simulate_expression, simulate_studies
from hetglmm.inference.intervals import Spread
from hetglmm.inference.resamples import subsample


@pytest.fixture(scope="module")
def four_groups():
    table = simulate_studies(120, 2, 4, effects=[], family="gaussian", rng=0)
    table["study"] = np.arange(120) % 4
    table["y"] += np.array([-3.0, 0.0, 1.0, 4.0])[table.study]
    return table.assign(dose=np.array([1.0, 5.0, 2.0, 3.0])[table.study])


def test_balanced_groups_give_the_textbook_intervals(four_groups):
    res = hetglmm.glmm("y ~ 1 + (1 | study)", four_groups).fit().bootstrap(300, rng=0)
    means = four_groups.groupby("study").y.mean()
    lower, upper = stats.t.interval(0.95, 3, means.mean(), stats.sem(means))
    limits = res.conf_int()
    # Three Monte Carlo errors of a standard deviation from 300 draws.
    assert_allclose(np.ptp(limits.loc["Intercept"]), upper - lower, rtol=0.125)
    exact = np.sqrt(3 * means.var() / stats.chi2.ppf([0.975, 0.025], 3) - res.scale / 30)
    assert_allclose(limits.loc["sd(Intercept | study)"], exact, rtol=0.25)
    assert_allclose(res.conf_int(res.pvalues["Intercept"]).loc["Intercept"].prod(), 0, atol=1e-8)
    assert_allclose(res.t_test("Intercept = 0").pvalue, res.pvalues["Intercept"])


@pytest.mark.parametrize(("method", "df"), [("parametric", [2, 9, 2]), ("within", [9, 9, 9])])
def test_predictors_of_whole_groups_share_their_degrees_of_freedom(four_groups, method, df):
    fit = hetglmm.glmm("y ~ x1 + dose + (1 | study)", four_groups).fit()
    assert list(fit.bootstrap(10, rng=0, method=method).bootstrap_df[:3]) == df


def test_intervals_of_penalized_standard_deviations_hold_the_estimate():
    table = simulate_studies(400, 3, 4, rng=0)
    formula = "y ~ x1 + x2 + x3 + (x1 + x2 + x3 || study)"
    fit = hetglmm.PenalizedGLMM.from_formula(formula, table, penalty="lasso").fit()
    res = fit.bootstrap(6, rng=0)
    limits = res.conf_int().filter(like="sd(", axis=0)
    assert res.params[limits.index].between(limits[0], limits[1]).all()
    assert (limits[1] > 0).all()
    misses = res.replicates[fit.selected] - fit.params[fit.selected]
    assert_allclose(res.bse[fit.selected], np.sqrt((misses**2).mean()))


def screened(table, top):
    scope = {"genes": list(table.filter(regex="^G"))}
    return hetglmm.glmm(f"basal ~ tsp(genes, top={top}) + (1 | study)", table, eval_env=scope).fit()


def test_a_pair_with_near_twins_keeps_its_error_and_its_gene_its_frequency():
    rng = np.random.default_rng(0)
    hub, partner = rng.normal(size=(2, 400))
    twins = {f"G{j}": partner + 0.1 * rng.normal(size=400) for j in range(8)}
    basal = rng.random(400) < np.where(hub > partner, 0.85, 0.15)
    table = pd.DataFrame({"basal": basal, "study": np.arange(400) % 4, "Ghub": hub, **twins})
    fit = screened(table, 1)
    res, pair = fit.bootstrap(30, rng=0, method="within"), fit.pairs.index[0]
    assert res.selection_frequency[pair] < res.gene_frequency["Ghub"] == 1
    assert_allclose(res.selection_frequency.sum(), 1)
    assert res.bse[pair] < 2 * fit.bse[pair]


def test_pairs_that_were_only_screened_are_never_tested():
    fit = screened(simulate_expression(200, 60, 4, 0, rng=0), 2)
    res, pairs = fit.bootstrap(20, rng=0), fit.pairs.index
    assert (fit.params / fit.bse)[pairs].max() > 3
    assert res.bse[pairs[0]] > fit.bse[pairs[0]]
    assert fit.pvalues.isna().all() and res.pvalues[pairs].isna().all()
    with pytest.raises(ValueError, match="The response chose the pairs"):
        fit.profile_conf_int()


def test_a_subsample_repeats_no_row_and_keeps_each_groups_share(four_groups):
    model = hetglmm.glmm("y ~ x1 + (1 | study)", four_groups)
    drawn = subsample(model, np.random.default_rng(0))
    assert len(set(drawn.response.y)) == drawn.nobs
    assert set(np.bincount(drawn.groups)) <= {18, 19}


def test_a_penalized_resample_that_loses_a_level_or_a_class_is_counted():
    table = simulate_studies(80, 1, 2, effects=[], rng=0)
    rare = table.assign(y=table.index < 2, flag=1.0 * table.index.isin([0, 5]))
    model = hetglmm.PenalizedGLMM.from_formula("y ~ flag", rare, penalty="ridge")
    res = model.fit(lam=(0.1, 0.1)).bootstrap(40, rng=0, method="within")
    assert len(res.replicates) + sum(res.failed_resamples.values()) == 40
    text = " ".join(res.summary().as_text().split())
    assert "lost a level" in text
    assert "only one outcome" in text


@pytest.mark.parametrize(("true_df", "groups", "df"), [(25, 50, 25), (80, 50, 49), (1, 8, 3)])
def test_an_sds_interval_follows_the_spread_of_even_a_few_replicates(true_df, groups, df):
    variances = stats.norm.ppf((np.arange(20) + 0.5) / 20)
    variances = np.exp(variances) if true_df == 1 else 1 + variances * np.sqrt(2 / true_df)
    limits = Spread(1.0, 0.0, groups, reml=True).limits(np.sqrt(variances), 0.05)
    assert_allclose(limits, np.sqrt(df / stats.chi2.ppf([0.975, 0.025], df)), rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"cov": "unstructured"}, "laplace"),
        ({"cov": "factor"}, "laplace"),
        ({"cov": "shared"}, "laplace"),
        ({"cov": "shared", "penalty": "ridge"}, "laplace"),
        ({"cov": "unstructured"}, "mcecm"),
    ],
)
def test_every_kind_of_penalized_fit_has_errors_like_the_glmms(settings, method):
    table = simulate_studies(300, 1, 12, effects=[2.0], family="gaussian", rng=0)
    formula = "y ~ x1 + (x1 | study)"
    fit = hetglmm.penalized_glmm(formula, table, **settings).fit(lam=(0.01, 0.01), method=method)
    res = fit.bootstrap(20, rng=0)
    assert len(res.replicates) == 20
    # Three Monte Carlo errors of a standard deviation from 20 draws.
    assert_allclose(res.bse_fe, hetglmm.glmm(formula, table).fit().bse_fe, rtol=0.5)
    is_tested = res.penalty != "ridge"
    assert (np.isfinite(res.conf_int().loc[res.fe_params.index]) == is_tested).all(axis=None)
    assert np.isfinite(res.variance_components()).all(axis=None) == is_tested
    assert "parametric bootstrap (20)" in str(res.summary())

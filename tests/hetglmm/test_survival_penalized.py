"""Selecting the fixed and random effects of a Cox model, through the public interface."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

import hetglmm
from hetglmm.datasets import simulate_expression, simulate_survival
from hetglmm.selection.ridge import ridge_path
from hetglmm.tuning.folds import Fold

TABLE = simulate_survival(400, 5, 5, effects=(0.8, -0.8), sd=0.6, rng=0)
SLOPES, LEVELS = "cols(x) + (cols(x) | study)", "cols(x) + (1 | study)"


def model(terms=SLOPES, table=TABLE, response="Surv(time, event)", **options):
    scope = {"x": list(table.filter(regex=r"^x\d"))}
    return hetglmm.penalized_glmm(f"{response} ~ {terms}", table, eval_env=scope, **options)


@pytest.fixture(scope="module")
def default():
    return model().fit()


def test_the_default_finds_the_effects_and_has_no_intercept(default):
    assert (default.penalty, default.converged) == ("mcp", True)
    assert default.selected == ["x1", "x2"]
    # These five studies' slopes have SDs of 0.74 and 0.33, and each an error of about 0.2.
    assert default.selected_random in (["x1"], ["x1", "x2"])
    assert list(default.fe_params.index) == TABLE.attrs["predictors"]
    assert default.model.loglike(default.params) == pytest.approx(default.llf, abs=1e-8)
    for criterion in ("icq", "bic", "bich"):
        assert {"x1", "x2"} <= set(default.select(criterion).selected)


def test_the_criteria_count_events_and_the_null_point_has_its_own_baseline():
    path = model("cols(x)").fit().path
    null = PHReg(TABLE.time, TABLE[["x1"]], TABLE.event).loglike(np.zeros(1))
    assert path.loglik[0] == pytest.approx(null)
    assert_allclose(path.bic, np.log(TABLE.event.sum()) * path.n_fixed - 2 * path.loglik)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": "scad", "cov": "shared"},
        {"penalty": "lasso", "l1_ratio": 0.8},
        {"cov": "unstructured"},
        {"cov": "factor"},
        {"penalty": "ridge", "cov": "shared"},
    ],
)
def test_each_penalty_and_covariance_reports_the_likelihood_of_its_estimate(options, default):
    fit = model(**options).fit(lam=default.lam)
    assert fit.converged
    assert fit.fe_params["x1"] > 0 > fit.fe_params["x2"]
    assert fit.model.loglike(fit.params) == pytest.approx(fit.llf, abs=1e-7)


def test_monte_carlo_agrees_with_laplace_in_large_groups(default):
    sampled = default.model.fit(lam=default.lam, method="mcecm", rng=0)
    assert sampled.converged
    assert ((sampled.params - default.params) / default.bse).abs().max() < 0.2


def test_only_the_order_of_the_times_matters_and_not_units_or_the_order_of_rows(default):
    other = TABLE.assign(time=np.exp(TABLE.time), x1=2000 + TABLE.x1 / 100).iloc[::-1]
    fit = model(table=other).fit(lam=default.lam)
    assert fit.llf == pytest.approx(default.llf, abs=1e-6)
    assert_allclose(fit.fe_params / [100, 1, 1, 1, 1], default.fe_params, atol=1e-5)


def test_splitting_follow_up_into_rows_changes_nothing():
    whole = model(LEVELS).fit()
    cut = TABLE.time / 3
    halves = [TABLE.assign(start=0.0, time=cut, event=0), TABLE.assign(start=cut)]
    split = model(LEVELS, pd.concat(halves, ignore_index=True), "Surv(start, time, event)").fit()
    assert split.ebic == pytest.approx(whole.ebic, abs=1e-6)
    assert_allclose(split.params, whole.params, atol=1e-5)


def test_frequencies_are_repeated_rows():
    copies, tied = np.arange(400) % 3, TABLE.assign(time=np.ceil(4 * TABLE.time))
    weighted = model(LEVELS, tied, freq_weights=copies).fit()
    repeated = model(LEVELS, tied.loc[tied.index.repeat(copies)].reset_index()).fit()
    assert weighted.ebic == pytest.approx(repeated.ebic, abs=1e-6)
    assert_allclose(weighted.bse, repeated.bse, rtol=1e-4)


def test_strata_take_over_whatever_is_constant_within_them(default):
    terms, lam = f"{SLOPES} + strata(study)", (0.05, 0.02)
    table = TABLE.assign(x5=TABLE.study**2)
    plain = model(terms, table, unpenalized="x5").fit(lam=lam)
    assert plain.params[["x5", "sd(Intercept | study)"]].tolist() == [0, 0]
    assert "stays at 0" in str(plain.summary())
    # A shift by study changes the column's spread, so the penalty is kept out of it.
    free = "x1 + (0 + x1 | study) + strata(study)"
    fits = [model(free, t).fit(lam=(0, 0)) for t in (TABLE, TABLE.eval("x1 = x1 + 3 * study"))]
    assert_allclose(fits[0].params, fits[1].params, atol=1e-5)


def test_held_out_studies_are_scored_by_their_own_partial_likelihood():
    fit, own = model(LEVELS, penalty="lasso").fit("cv"), TABLE[TABLE.study == 2]
    assert {"x1", "x2"} <= set(fit.selected)
    point, fold = fit.record.search[1], Fold(fit.model.matrices, (TABLE.study == 2).to_numpy())
    cox = PHReg(own.time, own[fit.fe_params.index], own.event)
    assert point.sds[0] > 0  # and yet one study's level is nothing to its own order of events
    assert fold.deviance(point) == pytest.approx(-2 * cox.loglike(point.beta))


def test_a_diffuse_signal_gets_a_ridge():
    table = simulate_survival(500, 40, 4, effects=[0.17, -0.17] * 20, sd=0.0, rng=0)
    fit = model(LEVELS, table).fit()
    assert fit.penalty == "ridge" and "held-out" in str(fit.summary())
    assert fit.select("cv").lam == fit.lam


def test_a_ridge_shrinks_away_what_differs_between_studies():
    table = simulate_survival(3000, 40, 20, effects=[0.05, -0.05] * 20, sd=0.15, rng=0)
    ridge, new = model(LEVELS, table[table.study <= 4], penalty="ridge"), table[table.study > 4]
    problem = ridge.spec.options.problem(ridge.matrices)
    fits = ridge.fit(lam=ridge_path(problem, None, shared=False).points[0].lam), ridge.fit()
    cox = PHReg(new.time, new[fits[0].fe_params.index], new.event, strata=new.study)
    most_probable, held_out = (cox.loglike(fit.fe_params.to_numpy()) for fit in fits)
    assert held_out > most_probable


def test_a_path_with_more_predictors_than_events_stops():
    table = simulate_survival(50, 200, 1, effects=(2.0,), sd=0.0, rng=0)
    fit = model("cols(x)", table).fit()
    assert fit.selected == ["x1"]
    assert fit.path.n_fixed.max() < table.event.sum() / 2


@pytest.mark.parametrize("leak", [-TABLE.time, (1 - TABLE.event) * (TABLE.index % 5 == 0)])
def test_a_predictor_that_orders_the_times_is_named(leak):
    with pytest.warns(PerfectSeparationWarning, match="x3"):
        model(LEVELS, TABLE.assign(x3=leak)).fit()


def test_a_ridge_that_runs_away_does_not_converge():
    with pytest.warns(ConvergenceWarning):
        assert not model(LEVELS, TABLE.assign(x3=-TABLE.time), penalty="ridge").fit().converged


def test_the_bootstrap_selects_afresh_and_counts_the_studies():
    fit = model("x1 + x3 + (x1 | study)").fit(lam=(0.1, 0.03)).bootstrap(8, rng=0, n_jobs=1)
    assert fit.selection_frequency["x1"] > fit.selection_frequency["x3"]
    assert fit.record.each_df[0] == 4
    assert fit.conf_int().loc["x1"].notna().all()


def test_a_dropped_slope_is_resampled_beside_strata():
    fit = model("x1 + (x1 | study) + strata(study)").fit(lam=(0.02, 10.0))
    assert (fit.selected, fit.selected_random) == (["x1"], [])
    limits = fit.bootstrap(4, rng=0, n_jobs=1).conf_int()
    assert limits.loc["x1"].notna().all()
    assert limits.loc["sd(Intercept | study)"].isna().all()


def test_planted_pairs_are_selected():
    table = simulate_expression(300, 20, 3, 2, effect=1.5, heterogeneity=0.2, family="cox", rng=0)
    scope = {"genes": table.attrs["genes"]}
    formula = "Surv(time, event) ~ tsp(genes, top=5) + (1 | study)"
    fit = hetglmm.penalized_glmm(formula, table, penalty="mcp", eval_env=scope).fit()
    assert sorted(fit.selected) == [">".join(pair) for pair in table.attrs["pairs"]]

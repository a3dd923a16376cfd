"""Signatures for survival: the vote, the rule by hand, the heat map, and combined studies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from _modelkit.survival.hazard import Times
from hetglmm.datasets import simulate_expression
from hetglmm.pairs.counts import expected_events, rank_samples
from hetglmm.pairs.global_test import survival_pvalue

GENES = [f"g{j}" for j in range(80)]
STRATIFIED = "Surv(time, event) ~ tsp(genes, top=8) + strata(study) + (1 | study)"


def tumours(seed, n=300, strength=0.8):
    """An unseen subtype moves every gene a little. Studies differ in hazard and in platform."""
    rng, study = np.random.default_rng(seed), np.arange(n) % 4
    subtype, loadings = rng.normal(size=n), rng.normal(0, 0.3, len(GENES))
    levels = np.outer(subtype, loadings) + rng.normal(size=(n, len(GENES)))
    table = pd.DataFrame(levels + rng.normal(0, 0.5, (4, len(GENES)))[study], columns=GENES)
    death = rng.exponential(size=n) * np.exp(-strength * subtype - 0.5 * study)
    end = rng.uniform(0, 1 + study)
    return table.assign(time=np.minimum(death, end), event=1 * (death < end), study=study)


def fitted(table, formula="Surv(time, event) ~ tsp(genes) + (tsp | study)", **settings):
    return hetglmm.penalized_glmm(formula, table, eval_env={"genes": GENES}, **settings).fit()


def by_hand(signature, table):
    def x(name, row):
        return 1 if name == "Intercept" else table[row["first"]] > table[row["second"]]

    return sum(row["effect"] * x(name, row) for name, row in signature.iterrows())


@pytest.fixture(scope="module")
def table():
    return tumours(0)


@pytest.fixture(scope="module")
def fit(table):
    return fitted(table)


def test_a_diffuse_signal_gets_a_vote(fit):
    assert fit.penalty == "vote"
    assert fit.converged
    assert fit.fit_history["global_pvalue"] < 1e-3
    assert np.ptp(fit.fe_params[fit.selected]) == 0


def test_the_slope_is_coxs_on_votes_of_pairs_from_other_studies(table):
    votes = pd.Series(0, table.index)
    for _, own in table.groupby("study"):
        rest = table.drop(own.index)
        outcome = rest[["time", "event"]]
        pairs = hetglmm.screen_pairs(rest[GENES], outcome, rest.study, 8, screen="association")
        votes[own.index] = sum(1 * (own[p.first] > own[p.second]) for p in pairs.itertuples())
    cox = PHReg(table.time, votes, table.event, strata=table.study, ties="efron").fit()
    assert_allclose(fitted(table, STRATIFIED, penalty="vote").fe_params, cox.params[0], rtol=1e-4)


def test_a_few_strong_pairs_keep_effects_of_their_own():
    table = simulate_expression(600, 30, 4, 2, effect=1.2, heterogeneity=0.2, family="cox", rng=0)
    genes = table.attrs["genes"]
    formula = "Surv(time, event) ~ tsp(genes) + (tsp | study)"
    fit = hetglmm.penalized_glmm(formula, table, eval_env={"genes": genes}).fit()
    assert fit.penalty == "mcp"
    assert sorted(fit.selected) == [">".join(pair) for pair in table.attrs["pairs"]]


def test_studies_that_differ_in_hazard_and_platform_seldom_give_a_signature():
    fits = [fitted(tumours(seed, 160, strength=0.0)) for seed in range(20)]
    assert sum(bool(fit.selected) for fit in fits) <= 3
    empty = next(fit for fit in fits if not fit.selected)
    assert empty.signature().empty
    assert "log relative hazard" in str(empty.signature())


@pytest.mark.parametrize("n_studies", [1, 20])
def test_the_global_test_keeps_its_size_with_more_genes_than_patients(n_studies):
    rng, study, ones = np.random.default_rng(0), np.arange(120) % n_studies, np.ones(120)
    ranks, pvalues = rank_samples(rng.normal(size=(120, 400))), []
    for _ in range(150):
        times, event = Times(rng.exponential(size=120), None, 0 * study), rng.random(120) < 0.7
        residuals = event - expected_events(event, ones, study, times)
        pvalues.append(survival_pvalue(ranks, residuals, ones, study, np.empty((120, 0)), times))
    assert np.mean(np.less(pvalues, 0.05)) < 0.1
    assert 0.4 < np.mean(pvalues) < 0.6


@pytest.mark.parametrize("screen", ["association", "likelihood"])
def test_split_rows_weights_and_empty_studies_leave_the_vote_alone(table, screen):
    formula = f"Surv(start, time, event) ~ tsp(genes, top=8, screen='{screen}') + strata(study)"
    formula += " + (1 | study)"
    table = table.assign(start=0.0, n=1 + np.arange(len(table)) % 3 // 2)
    repeated = table.loc[table.index.repeat(table.n)].reset_index(drop=True)
    cut, spare = 0.5 * table.time, tumours(1, 20).assign(start=0.0, n=1, event=0, study=9)
    split = pd.concat([table.assign(time=cut, event=0), table.assign(start=cut)], ignore_index=True)
    with pytest.warns(SpecificationWarning, match="100 of 400 samples repeat"):
        expected = fitted(repeated, formula, penalty="vote").fe_params
    assert (expected > 0).all()
    for rows in table, split, pd.concat([table, spare], ignore_index=True):
        found = fitted(rows, formula, penalty="vote", freq_weights="n").fe_params
        pd.testing.assert_series_equal(found, expected, rtol=1e-4)


def test_a_patients_rows_are_one_sample_in_the_global_test():
    table = tumours(0, strength=0.0).assign(start=0.0)
    cut = 0.5 * table.time
    split = pd.concat([table.assign(time=cut, event=0), table.assign(start=cut)], ignore_index=True)
    formula = STRATIFIED.replace("Surv(", "Surv(start, ")
    whole, parts = (fitted(rows, formula).fit_history["global_pvalue"] for rows in (table, split))
    assert parts == pytest.approx(whole, rel=1e-6)


def test_scales_and_orders_change_no_prediction(table, fit):
    changed = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    changed[GENES] = np.exp(changed[GENES]).mul(np.arange(1, len(table) + 1), axis=0)
    assert_allclose(fitted(changed).predict(table), fit.predict(table), atol=1e-5)


def test_the_rule_gives_the_log_relative_hazard(table, fit):
    new = table.drop(columns="study")
    assert "Intercept" not in fit.signature().index
    assert_allclose(by_hand(fit.signature(), new), fit.predict(new))
    assert_allclose(by_hand(fit.signature(2), new), fit.predict(new.assign(study=2)))


def test_a_refit_keeps_to_the_platforms_genes(table, fit):
    platform = table.drop(columns=list(fit.signature()["first"][:3]))
    refit = fit.update(genes=platform)
    assert refit.selected
    assert refit.predict(platform).var() > 0
    assert set(refit.pairs["first"]) | set(refit.pairs["second"]) <= set(platform)


def test_the_heat_map_runs_by_study_and_follow_up(table, fit):
    (ax,) = fit.plot_pairs().axes
    assert [label.get_text() for label in ax.get_yticklabels()[:3]] == ["study", "time", "Event"]
    rows, lightness = table.sort_values(["study", "time"]), ax.images[0].get_array().sum(axis=2)
    assert_array_equal(np.argsort(-lightness[1]), np.argsort(rows.time))
    assert_array_equal(lightness[2] < lightness[2].max(), rows.event)


def test_studies_are_combined_with_their_times(table):
    parts = {k: own.drop(columns="study") for k, own in table.groupby("study")}
    parts[1] = parts[1].rename(columns=str.upper)
    combined = hetglmm.combine_studies(parts, ["time", "event"])
    assert sorted(combined.attrs["genes"]) == sorted(GENES)
    assert f"{table.time[table.study == 3].mean():.2f}" in combined.attrs["account"]
    with pytest.raises(ValueError, match="code 'event' differently"):
        hetglmm.combine_studies(
            parts | {0: parts[0].assign(event=parts[0].event + 1)}, ["time", "event"]
        )
    with pytest.raises(ValueError, match="'time' is no column of study 0"):
        hetglmm.combine_studies(parts | {0: parts[0].drop(columns="time")}, ["time", "event"])

"""The quick screen, the test of all genes, and the vote of pairs."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import rankdata
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from hetglmm.datasets import simulate_expression
from hetglmm.pairs.counts import rank_samples
from hetglmm.pairs.global_test import global_pvalue
from tests.mixed.test_signature import by_hand

GENES = [f"g{j}" for j in range(150)]


def tumours(seed, n=300, studies=5, strength=1.5, spread=0.0):
    """An unseen subtype moves every gene a little. Values are counts, with many zeros."""
    rng, study = np.random.default_rng(seed), np.arange(n) % studies
    typical, loadings = np.random.default_rng(0).normal(size=(2, len(GENES)))
    subtype = rng.normal(size=n)
    levels = 0.5 * typical + 0.3 * np.outer(subtype, loadings) + rng.normal(size=(n, len(GENES)))
    slopes = strength + spread * np.linspace(-1, 1, studies)[study]
    y = rng.random(n) < expit(slopes * subtype + 0.3 * rng.normal(size=studies)[study])
    table = pd.DataFrame(rng.poisson(3 * np.exp(levels)), columns=GENES)
    return table.assign(y=1 * y, study=study, age=rng.normal(size=n))


def fitted(table, terms="tsp(genes) + (tsp | study)", genes=GENES, **settings):
    return hetglmm.penalized_glmm(
        f"y ~ {terms}", table, eval_env={"genes": genes}, **settings
    ).fit()


@pytest.fixture(scope="module")
def table():
    return tumours(1)


@pytest.fixture(scope="module")
def fit(table):
    return fitted(table)


def test_the_quick_screen_ranks_by_mantel_and_haenszels_test(table):
    def z(first, second):
        above = table[first] > table[second]
        cells = np.zeros((2, 2, 5))
        np.add.at(cells, (1 * above, table.y, table.study), 1)
        strata = sm.stats.StratifiedTable(cells)
        return np.sqrt(strata.test_null_odds().statistic) * np.sign(strata.logodds_pooled)

    genes = GENES[:10]
    expected = sorted(itertools.permutations(genes, 2), key=lambda pair: -abs(z(*pair)))
    # With ties, each order of two genes is a column of its own, and the stronger stands for both.
    expected = [p for i, p in enumerate(expected) if p[::-1] not in expected[:i]][:12]
    settings = {"top": 12, "disjoint": False, "screen": "association"}
    found = hetglmm.screen_pairs(table[genes], table.y, table.study, **settings)
    assert list(zip(found["first"], found["second"], strict=True)) == expected


def test_a_pair_that_stands_out_is_found_among_stronger_genes():
    rng = np.random.default_rng(0)
    values, study = rng.normal(size=(400, 600)), np.arange(400) % 4
    values[:, 1] *= 0.05  # a steady reference, which says nothing by itself
    y = rng.random(400) < expit(4.0 * (values[:, 0] > values[:, 1]) - 2.0)
    values[:, 200:] += np.outer(y - 0.5, rng.choice([-0.4, 0.4], 400))
    best = hetglmm.screen_pairs(values, y, study, 5, screen="association").iloc[0]
    assert (best["first"], best["second"]) == ("0", "1")


def test_the_coding_of_the_outcome_changes_no_prediction(fit, table):
    turned = fitted(table.assign(y=1 - table.y))
    assert_allclose(1 - turned.predict(table), fit.predict(table), rtol=1e-5)


def test_repeated_samples_are_named(table):
    with pytest.warns(SpecificationWarning, match="20 of 320 samples repeat"):
        fitted(pd.concat([table, table[:20].assign(study=9)], ignore_index=True))


@pytest.mark.parametrize("n_genes", [10, 150])
def test_the_test_of_all_genes_agrees_with_permutations(n_genes):
    table, rng = tumours(2, 140, 4, strength=0.3), np.random.default_rng(0)
    values, y, study = table[GENES[:n_genes]], table.y.to_numpy(float), table.study.to_numpy()
    mean = table.groupby("study").y.transform("mean").to_numpy()
    weights, ones = mean * (1 - mean), np.ones((140, 1))
    found = global_pvalue(
        rank_samples(values), (y - mean) / np.sqrt(weights), weights, ones[:, 0], study, ones
    )
    ranks = pd.DataFrame(rankdata(values, axis=1))
    ranks -= ranks.groupby(study).transform("mean")
    shuffled = np.tile(y, (4001, 1))
    for k in range(4):
        shuffled[1:, study == k] = rng.permuted(shuffled[1:, study == k], axis=1)
    totals = ((shuffled @ (ranks / ranks.std()).to_numpy()) ** 2).sum(axis=1)
    expected = np.mean(totals >= totals[0])
    # Three Monte Carlo errors, and a fifth for the three moments that stand in for the law.
    assert found == pytest.approx(expected, abs=3 * np.sqrt(expected / 4000) + 0.2 * expected)


def test_a_diffuse_signal_gets_a_vote_that_is_calibrated_in_new_studies(fit):
    assert fit.penalty == "vote" and 5 < len(fit.selected) <= 25
    assert fit.fe_params[fit.selected].abs().nunique() == 1
    new = tumours(100, 10_000, 50)
    linear = sm.add_constant(fit.predict(new.drop(columns="study"), "linear"))
    assert 0.7 < sm.Logit(new.y, linear).fit(disp=False).params.iloc[1] < 1.4


def test_the_slope_is_that_of_votes_chosen_without_each_study(table):
    fit, votes = fitted(table, "tsp(genes, top=7) + (1 | study)", penalty="vote"), table.y * 0.0

    def count(rows):
        pairs = hetglmm.screen_pairs(rows[GENES], rows.y, rows.study, 7, screen="association")
        above = table[pairs["first"]].to_numpy() > table[pairs["second"]].to_numpy()
        return above @ pairs["direction"].to_numpy()

    for study in range(5):
        held = table.study == study
        own = count(table[~held])
        votes[held] = own[held] - own[~held].mean() + count(table).mean()
    expected = hetglmm.glmm("y ~ votes + (1 | study)", table.assign(votes=votes)).fit(n_quad=1)
    signs = [1, fit.pairs["direction"].iloc[0]]
    assert_allclose(signs * fit.fe_params.iloc[:2], expected.fe_params, rtol=1e-4)
    assert fit.llf == pytest.approx(expected.llf)
    assert_allclose(fit.bse_fe.iloc[:2], expected.bse_fe, rtol=0.05)


def test_noise_seldom_gets_a_vote_and_planted_pairs_are_selected():
    noise = [fitted(tumours(seed, 150, strength=0.0)) for seed in range(30)]
    assert np.mean([bool(fit.selected) for fit in noise]) <= 0.1
    planted = simulate_expression(600, 150, n_pairs=3, rng=0).rename(columns={"basal": "y"})
    fit = fitted(planted, genes=planted.attrs["genes"])
    assert fit.penalty == "mcp"
    assert set(fit.selected) == {">".join(pair) for pair in planted.attrs["pairs"]}


@pytest.mark.filterwarnings("ignore:.*samples repeat")
@pytest.mark.parametrize("studies", [1, 2, 5, 15])
def test_names_orders_and_repeats_change_no_vote(studies):
    table, rng = tumours(3, studies=studies), np.random.default_rng(0)
    terms = "tsp(genes)" + " + (tsp | study)" * (studies > 1)
    repeats = rng.integers(1, 3, len(table))
    one = fitted(table.assign(repeats=repeats), terms, freq_weights="repeats", penalty="vote")
    names = dict(zip(GENES, rng.permutation(GENES), strict=True))
    changed = table.rename(columns=names).assign(study=-table.study)
    other = fitted(
        changed.loc[table.index.repeat(repeats)].sample(frac=1, random_state=rng),
        terms,
        penalty="vote",
    )
    assert_allclose(other.predict(changed), one.predict(table), rtol=1e-5)
    pvalues = [own.update(penalty="auto").fit_history["global_pvalue"] for own in (one, other)]
    assert pvalues[0] == pytest.approx(pvalues[1], rel=1e-3, abs=1e-12)


def test_a_vote_that_varies_between_studies_is_scored_by_hand():
    table = tumours(4, 1200, 6, spread=2.0)
    fit = fitted(table, "age + tsp(genes) + (tsp | study)", unpenalized="age", penalty="vote")
    assert fit.selected_random == fit.selected[1:] and "the vote" in str(fit.summary())
    rule, new = fit.signature(), table.drop(columns="study").head(30)
    assert rule["together"].abs().sum() == 25
    assert_allclose([by_hand(rule, row) for _, row in new.iterrows()], fit.predict(new), atol=1e-4)


def test_pairs_that_are_best_backwards_vote_backwards(table):
    fit = fitted(table, "tsp(genes, 10, screen='likelihood') + (1 | study)", penalty="vote")
    assert set(fit.pairs["direction"]) == {-1, 1}
    assert_allclose(np.sign(fit.fe_params[fit.pairs.index]), fit.pairs["direction"])


@pytest.mark.parametrize("strength", [0.0, 1.5])
def test_a_ridge_after_screening_converges_and_is_no_worse_than_the_base_rate(strength):
    table, new = tumours(5, 150, strength=strength), tumours(101, 5000, 50, strength)
    fit = fitted(table, penalty="ridge", cov="shared")
    assert fit.converged
    error = np.mean((fit.predict(new, "marginal") - new.y) ** 2)
    assert error < np.mean((table.y.mean() - new.y) ** 2) + (-0.02 if strength else 0.003)


def test_a_vote_is_saved_and_resampled(fit, table, tmp_path):
    fit.save(tmp_path / "fit", rows=True)
    loaded = hetglmm.load(tmp_path / "fit")
    assert (loaded.penalty, loaded.model.penalty) == ("vote", "auto")
    assert loaded.pvalues.isna().all()
    assert_allclose(loaded.predict(table), fit.predict(table))
    first, second = (own.bootstrap(4, rng=0) for own in (fit, loaded))
    pd.testing.assert_frame_equal(first.replicates, second.replicates)
    assert second.pvalues.isna().all() and second.gene_frequency.max() > 0
    assert str(first.summary()) == str(second.summary())


def test_a_vote_needs_screened_pairs(table):
    with pytest.raises(ValueError, match="needs a penalized tsp"):
        fitted(table, "g0 + g1 + (1 | study)", penalty="vote")
    with pytest.raises(ValueError, match="Leave out lam"):
        fitted(table, penalty="vote").model.fit(lam=(0.1, 0.1))
    with pytest.raises(ValueError, match="screen must be"):
        fitted(table, "tsp(genes, screen='quick')")

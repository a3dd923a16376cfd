"""Counts, scores and bounds of single pairs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, xlogy

from hetglmm.engine.laplace import laplace
from hetglmm.screening import best_pairs, rank_samples, score_pairs
from hetglmm.screening.bounds import split_bounds, table_bounds, xlogx_table
from hetglmm.screening.counts import count_above, gather, sort_into_cells
from hetglmm.screening.scores import PairModel
from tests.data import extra_data


def test_ranks_keep_ties_and_order():
    ranks = rank_samples([[0.0, 7.5, 0.0, -np.inf], [3.0, 2.0, 1.0, 3.0]])
    assert_array_equal(ranks, [[1, 2, 1, 0], [2, 1, 0, 2]])
    assert ranks.dtype == np.int16


def test_ranks_of_more_genes_than_two_bytes_hold():
    assert_array_equal(rank_samples(np.arange(40_000.0)[None]), np.arange(40_000)[None])


def test_missing_expression_is_refused():
    with pytest.raises(ValueError, match="missing values"):
        rank_samples([[1.0, np.nan]])


@pytest.mark.parametrize("most_trials", [1, 4, 30_000])
def test_counts_equal_direct_sums(most_trials):
    rng = np.random.default_rng(0)
    values, study = rng.poisson(2.0, (41, 70)), rng.choice([2, 5, 9], 41)
    trials = rng.integers(0, most_trials + 1, 41)
    successes = rng.binomial(trials, 0.4)
    cells = sort_into_cells(successes, trials, study)
    ranks = gather(rank_samples(values), cells, np.arange(70))
    members = [(study == k) * n for k in (2, 5, 9) for n in (successes, trials - successes)]
    expected = np.einsum("cs,sij->icj", members, values[:, :, None] > values[:, None, :])
    assert_array_equal(count_above(ranks, ranks, cells), expected)
    assert_array_equal(cells.totals, np.sum(members, axis=1))


@pytest.mark.parametrize("weight", [0.5, -1.0, np.nan])
def test_weights_must_be_counts(weight):
    with pytest.raises(ValueError, match="whole numbers"):
        sort_into_cells([0, 1], [weight, 1], [0, 0])


def test_basal_scores_equal_lme4():
    path = Path(__file__).parent / "references" / "basal_tsp_screening.json"
    reference = json.loads(path.read_text())
    basal = extra_data("basal.csv")
    study, trials = pd.factorize(basal.study)[0], np.ones(len(basal))
    for name, expected in reference["loglik_polished"].items():
        ranks = rank_samples(np.column_stack([basal[name], np.full(len(basal), 0.5)]))
        found = best_pairs(ranks, basal.basal, trials, study)
        assert_allclose(found.loglik, [expected], atol=1e-5, rtol=0, err_msg=name)


def test_one_study_scores_by_logistic_regression():
    rng = np.random.default_rng(1)
    values, y = rng.normal(size=(90, 5)), rng.integers(0, 2, 90)
    inputs = rank_samples(values), y, np.ones(90), np.zeros(90, int)
    found = best_pairs(*inputs, disjoint=False)
    columns = (values[:, found.first] > values[:, found.second]).T.astype(float)
    expected = [sm.Logit(y, sm.add_constant(column)).fit(disp=0).llf for column in columns]
    assert len(expected) == 10
    assert_allclose(found.loglik, expected, atol=1e-6, rtol=0)
    assert_array_equal(score_pairs(*inputs, found.first, found.second), found.loglik)


def test_separation_scores_its_limit():
    totals = np.array([5, 7, 20, 3])
    complete, one_side = [5, 0, 20, 0], [0, 0, 0, 0]
    assert PairModel(totals).scores(np.array([complete]))[0] == pytest.approx(0.0, abs=1e-7)
    # Samples that a pair sets apart without error add nothing to the likelihood of the rest.
    apart = PairModel(totals + np.array([9, 0, 4, 0])).scores(np.array([[9, 0, 4, 0]]))
    assert_allclose(apart, PairModel(totals).scores(np.array([one_side])), atol=1e-6, rtol=0)


def test_counts_beyond_the_lookup_table():
    totals, counts = np.array([900_000, 500_000]), np.array([300_000, 7])
    table = np.array([counts, totals - counts])
    expected = xlogy(table, table / table.sum(axis=1, keepdims=True)).sum()
    bound = table_bounds(counts.reshape(1, 2, 1), totals, xlogx_table(totals))
    assert_allclose(bound, [[expected]], rtol=1e-12)


def test_two_byte_counts_do_not_overflow_in_the_bound():
    totals, counts = np.array([32_000, 31_000, 30_000, 32_500]), [31_000, 25_000, 20_000, 32_000]
    narrow, wide = (np.array(counts, kind).reshape(1, 4, 1) for kind in (np.int16, np.int64))
    table = xlogx_table(totals)
    assert_allclose(table_bounds(narrow, totals, table), table_bounds(wide, totals, table), 1e-12)


def random_tables(n_studies, size, rng, n_pairs=150):
    """Uneven studies, with pairs from useless to separating and from rare to constant."""
    sizes = rng.integers(1, size + 1, n_studies)
    successes = rng.binomial(sizes, expit(rng.normal(0.0, rng.choice([0.1, 1, 3]), n_studies)))
    totals = np.column_stack([successes, sizes - successes])
    scales = rng.choice([0.0, 0.3, 1.0, 4.0], (4, n_pairs, 1, 1))
    shapes = [(1, 1), (1, 2), (n_studies, 1), (n_studies, 2)]
    logits = sum(
        scale * rng.normal(size=(n_pairs, *shape))
        for scale, shape in zip(scales, shapes, strict=True)
    )
    return rng.binomial(totals, expit(logits)).reshape(n_pairs, -1), totals.ravel()


@pytest.mark.parametrize("size", [3, 30, 400, 100_000])
@pytest.mark.parametrize("n_studies", [2, 4, 12, 200])
def test_bounds_are_above_the_laplace_likelihood(n_studies, size):
    rng = np.random.default_rng([n_studies, size])
    counts, totals = random_tables(n_studies, size, rng, min(300, 3000 // n_studies))
    quick = table_bounds(counts[:, :, None].copy(), totals, xlogx_table(totals))[:, 0]
    bounds = np.minimum(quick, split_bounds(counts, totals)) + 1e-7
    model = PairModel(totals)
    for pair, bound in zip(counts, bounds, strict=True):
        assert -np.inf < model.scores(pair[None])[0] <= bound
        # The model now holds this pair, and the bound is for all parameters, however wild.
        for params in rng.normal(size=(5, 5)) * rng.choice([0.1, 1.0, 20.0], (5, 5)):
            assert laplace(model.data, model.layout, params, model.work) <= bound


def test_bounds_are_close_where_studies_differ_only_in_prevalence():
    totals = np.array([40, 200, 120, 120, 200, 40, 80, 160])
    counts, classes = totals[None] // 2, totals.reshape(4, 2)
    score = PairModel(totals).scores(counts)[0]
    assert xlogy(classes, classes / 240).sum() > score + 9  # free tables alone
    assert table_bounds(counts[:, :, None].copy(), totals, xlogx_table(totals)) < score + 2
    assert split_bounds(counts, totals) < score + 1

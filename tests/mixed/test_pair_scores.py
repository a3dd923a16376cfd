"""Counts, scores and bounds of single pairs."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, xlogy

from _modelkit.mixed.data import Layout, group_rows
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.workspace import workspace
from hetglmm import screen_pairs
from hetglmm.pairs.bounds import table_bounds, xlogx_table
from hetglmm.pairs.counts import count_above, gather, rank_samples, sort_into_cells
from hetglmm.pairs.laplace import POINT, STUDY, evaluate
from hetglmm.pairs.scores import fit_pairs
from tests.mixed.simulated import BINOMIAL, climb
from tests.references import cases
from tests.references.tables import pairs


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


def test_scores_equal_lme4():
    table = pairs()
    for name, expected in cases("pairs").items():
        found = screen_pairs(table[[name]].assign(half=0.5), table.y, table.study)
        assert_allclose(found.loglik, [expected], atol=1e-5, rtol=0, err_msg=name)


def test_one_study_scores_by_logistic_regression():
    rng = np.random.default_rng(1)
    values, y = rng.normal(size=(90, 5)), rng.integers(0, 2, 90)
    found = screen_pairs(values, y, np.zeros(90), disjoint=False)
    first, second = found[["first", "second"]].to_numpy(int).T
    columns = (values[:, first] > values[:, second]).T.astype(float)
    expected = [sm.Logit(y, sm.add_constant(column)).fit(disp=0).llf for column in columns]
    assert len(expected) == 10
    assert_allclose(found.loglik, expected, atol=1e-6, rtol=0)


def general_model(counts, totals):
    """The pair in the engine of `glmm`. Its parameters are the means, then a root of Σ by rows."""
    tables = np.concatenate([totals - counts, counts]).reshape(-1, 2)
    n, n_studies = tables.sum(axis=1), len(totals) // 2
    sides, studies = np.eye(2).repeat(n_studies, axis=0), np.tile(np.arange(n_studies), 2)
    data = group_rows(tables[:, 0] / np.maximum(n, 1), sides, sides, studies, BINOMIAL, trials=n)
    layout = Layout(np.arange(2), np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), rank=2)
    return data._replace(constant=0.0), layout, workspace(data, layout, hessian=True)


def general_loglik(model, params):
    data, layout, work = model
    return log_likelihood(data, layout, params, work)


def test_separation_scores_its_limit():
    totals = np.array([5, 7, 20, 3])
    complete, one_side = [5, 0, 20, 0], [0, 0, 0, 0]
    assert fit_pairs(np.array([complete]), totals).loglik[0] == pytest.approx(0.0, abs=1e-7)
    # Samples that a pair sets apart without error add nothing to the likelihood of the rest.
    apart = fit_pairs(np.array([[9, 0, 4, 0]]), totals + np.array([9, 0, 4, 0])).loglik
    assert_allclose(apart, fit_pairs(np.array([one_side]), totals).loglik, atol=1e-6, rtol=0)
    data, layout, work = general_model(np.array([9, 0, 4, 0]), totals + np.array([9, 0, 4, 0]))
    start = np.array([0.0, 0.0, 1.0, 0.0, 0.0, 1.0])
    limit, _, _ = climb(data, layout, start, work, 1e-8, 100)
    assert_allclose(apart, limit, atol=1e-6, rtol=0)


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
    scores = fit_pairs(counts, totals).loglik
    for pair, score, bound in zip(counts, scores, quick + 1e-7, strict=True):
        assert -np.inf < score <= bound
        # The bound is for all parameters, however wild.
        model = general_model(pair, totals)
        for params in rng.normal(size=(5, 6)) * rng.choice([0.1, 1.0, 20.0], (5, 6)):
            assert general_loglik(model, params) <= bound


@pytest.mark.parametrize("size", [30, 400, 100_000])
@pytest.mark.parametrize("n_studies", [2, 4, 20, 200])
def test_fits_are_maxima_of_the_general_likelihood(n_studies, size):
    counts, totals = random_tables(n_studies, size, np.random.default_rng([n_studies, size]), 100)
    fits = fit_pairs(counts, totals)
    pooled = np.stack([counts, totals - counts]).reshape(2, 100, -1, 2).sum(axis=2)
    finite = (pooled > 0).all(axis=(0, 2)) & (abs(fits.roots).max(axis=(1, 2)) < 10)
    assert finite.sum() > 30
    for pair in np.flatnonzero(finite):
        data, layout, work = model = general_model(counts[pair], totals)
        params = np.append(fits.means[pair], fits.roots[pair])
        assert general_loglik(model, params) == pytest.approx(fits.loglik[pair], abs=1e-6, rel=0)
        polished, _, _ = climb(data, layout, params, work, 1e-8, 100)
        assert polished < fits.loglik[pair] + 1e-6


def test_derivatives_equal_differences():
    centre = np.array([0.3, -0.8, 0.9, 0.4, 1.7])
    studies, points = np.zeros(3, STUDY), np.zeros(1, POINT)
    studies["y"][:] = np.array([[3, 0], [10, 1], [0, 7]])[..., None]
    studies["n"][:] = np.array([[9, 2], [11, 6], [0, 8]])[..., None]
    studies["p"][:] = 0.5
    point = points[0]
    theta = point["theta"]
    theta[:] = centre[:, None]
    theta[:, :10] += 1e-5 * np.hstack([np.eye(5), -np.eye(5)])
    point["delta"][:] = theta[2] * theta[4] - theta[3] ** 2
    for _ in range(10):
        evaluate(studies, point)
    value, gradient = point["value"], point["gradient"]
    assert_allclose(gradient[:, 10], (value[:5] - value[5:10]) / 2e-5, atol=1e-8)
    information = (gradient[:, 5:10] - gradient[:, :5]) / 2e-5
    assert_allclose(point["information"][..., 10], np.tril(information), atol=1e-8)


def test_a_fit_depends_neither_on_its_neighbours_nor_on_its_orientation():
    counts, totals = random_tables(6, 40, np.random.default_rng(2))
    together, turned = fit_pairs(counts, totals), fit_pairs(totals - counts[::-1], totals)
    alone = [fit_pairs(pair[None], totals).loglik[0] for pair in counts]
    assert_array_equal(alone, together.loglik)
    assert_array_equal(turned.loglik[::-1], together.loglik)
    assert_array_equal(turned.means[::-1, ::-1], together.means)


def test_bounds_are_close_where_studies_differ_only_in_prevalence():
    totals = np.array([40, 200, 120, 120, 200, 40, 80, 160])
    counts, classes = totals[None] // 2, totals.reshape(4, 2)
    score = fit_pairs(counts, totals).loglik[0]
    assert xlogy(classes, classes / 240).sum() > score + 9  # free tables alone
    assert table_bounds(counts[:, :, None].copy(), totals, xlogx_table(totals)) < score + 2

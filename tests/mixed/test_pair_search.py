"""The search against brute force, and the simulator that plants pairs for it."""

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from hetglmm.datasets.expression import simulate_expression
from hetglmm.screening import best_pairs, rank_samples, score_pairs, search, shortlist
from hetglmm.screening.scores import PairModel
from tests.data import extra_data


def simulated(*sizes, **options):
    table = simulate_expression(*sizes, **options)
    return table.iloc[:, 2:].to_numpy(), table.basal.to_numpy(), pd.factorize(table.study)[0]


def screen(values, y, study, **options):
    return best_pairs(rank_samples(values), y, np.ones(len(y)), study, **options)


def every_pair(values, y, study):
    """Fit all pairs, with no ranks, tiles or bounds. Returns (first, second, score), best first."""
    members = np.array([(study == k) & (y == c) for k in np.unique(study) for c in (1, 0)], int)
    first, second = np.triu_indices(values.shape[1], 1)
    above = values[:, first] > values[:, second]
    scores = PairModel(members.sum(axis=1)).scores((members @ above).T).round(6)
    varies = above.any(axis=0) & ~above.all(axis=0)
    pairs = zip(first[varies], second[varies], scores[varies], strict=True)
    return sorted(pairs, key=lambda pair: -pair[2])


def greedy(pairs, top, disjoint):
    kept, used = [], set()
    for first, second, score in pairs:
        if not (disjoint and used & {first, second}):
            kept.append((first, second, score))
            used |= {first, second}
    return kept[:top]


def glioma():
    table = extra_data("glioma_gbm.csv.gz")
    return table.iloc[:, 3:63].to_numpy(), table.label.to_numpy(), pd.factorize(table.study)[0]


def tied_counts():
    rng = np.random.default_rng(3)
    y = rng.integers(0, 2, 60)
    means = rng.lognormal(-1.0, 2.0, 30) * (1.0 + y[:, None] * (np.arange(30) < 5))
    return rng.poisson(means), y, rng.integers(0, 3, 60)


def one_class_study():
    values, y, study = simulated(150, 30, 3, 2, rng=4)
    values = values + 1e6 * np.outer(study == 1, np.arange(30) < 10)
    return values, np.where(study == 0, 1, y), study


CASES = {
    "signal": lambda: simulated(400, 50, 4, 3, rng=0),
    "noise": lambda: simulated(400, 50, 4, 0, rng=1),
    "alike studies": lambda: simulated(200, 40, 2, 0, heterogeneity=0.0, rng=2),
    "many studies": lambda: simulated(1000, 12, 200, 2, rng=3),
    "separation": lambda: simulated(10, 24, 2, 1, effect=9.0, rng=5),
    "tied counts": tied_counts,
    "one-class study": one_class_study,
    "glioma": glioma,
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    data = CASES[request.param]()
    return data, every_pair(*data)


@pytest.mark.parametrize("disjoint", [True, False])
@pytest.mark.parametrize(("top", "held"), [(1, 1), (10, 1), (10, 100), (10, 2**18), (50, 2**18)])
def test_search_equals_brute_force(case, top, held, disjoint, monkeypatch):
    # Small tiles and shortlists force the repeated passes that thousands of genes need.
    monkeypatch.setattr(search, "_MOST_PAIRS_HELD", held)
    monkeypatch.setattr(shortlist, "_TILE_GENES", 23)
    data, pairs = case
    found = screen(*data, top=top, disjoint=disjoint)
    assert list(zip(*found, strict=True)) == greedy(pairs, top, disjoint)


def test_workers_do_not_change_the_result(monkeypatch):
    monkeypatch.setattr(search, "_MOST_PAIRS_HELD", 200)
    monkeypatch.setattr(shortlist, "_TILE_GENES", 16)
    data = simulated(200, 80, 3, 2, rng=6)
    with joblib.parallel_config(backend="threading"):
        assert_array_equal(screen(*data, top=20, n_jobs=2), screen(*data, top=20))


def test_row_order_study_labels_and_sample_scales_do_not_matter():
    values, y, study = simulated(300, 40, 4, 2, rng=7)
    rng = np.random.default_rng(7)
    order = rng.permutation(300)
    distorted = np.cbrt(values) * rng.uniform(1, 9, (300, 1)) - rng.normal(size=(300, 1))
    changed = screen(distorted[order], y[order], np.array([7, 0, 30, 2])[study[order]], top=15)
    assert_array_equal(changed, screen(values, y, study, top=15))


def test_weights_equal_repeated_rows():
    values, y, study = simulated(120, 30, 3, 2, rng=8)
    ones, zeros = np.random.default_rng(8).poisson([1.5 * y + 0.2, 1.7 - 1.5 * y]) * (study != 1)
    rows = np.repeat(np.tile(np.arange(120), 2), np.concatenate([ones, zeros]))
    repeated = screen(values[rows], np.arange(len(rows)) < ones.sum(), study[rows])
    inputs = rank_samples(values), ones, ones + zeros, study
    assert_array_equal(best_pairs(*inputs), repeated)
    assert_array_equal(score_pairs(*inputs, repeated.first, repeated.second), repeated.loglik)


@pytest.mark.parametrize("n_genes", [0, 1, 6])
def test_constant_pairs_are_never_chosen(n_genes):
    values = np.tile([3.0, 1.0, 1.0, 0.0, 5.0, 2.0], (8, 1))[:, :n_genes]
    found = screen(values, np.arange(8) % 2, np.arange(8) // 4)
    assert [len(part) for part in found] == [0, 0, 0]


@pytest.mark.parametrize("top", [0, 2.5, True])
def test_top_must_be_a_positive_integer(top):
    with pytest.raises(ValueError, match="top is the number of pairs"):
        screen(*simulated(20, 4, 2, 0, rng=0), top=top)


@pytest.mark.parametrize("seed", range(3))
def test_planted_pairs_come_first(seed):
    table = simulate_expression(1000, 100, 4, 4, rng=seed)
    genes = np.array(table.attrs["genes"])
    found = screen(table[genes], table.basal, pd.factorize(table.study)[0], top=4)
    assert sorted(zip(genes[found.first], genes[found.second], strict=True)) == list(
        table.attrs["pairs"]
    )


def test_simulated_studies_are_seeded_and_on_different_scales():
    table = simulate_expression(90, 12, 3, rng=0)
    pd.testing.assert_frame_equal(table, simulate_expression(90, 12, 3, rng=0))
    assert list(table.columns) == ["basal", "study", *sorted(table.attrs["genes"])]
    assert table.study.value_counts().tolist() == [30, 30, 30]
    spreads = table.groupby("study")["G01"].std()
    assert spreads.max() > 3 * spreads.min()
    with pytest.raises(ValueError, match="n_pairs"):
        simulate_expression(n_genes=5, n_pairs=3)

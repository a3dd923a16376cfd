"""The search against brute force, and the simulator that plants pairs for it."""

import itertools

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hetglmm
from hetglmm.datasets.expression import simulate_expression
from hetglmm.design.matrices import Column, Columns
from hetglmm.inference.bootstrap import selections
from hetglmm.pairs import search, shortlist
from hetglmm.pairs.counts import rank_samples
from hetglmm.pairs.effects import pair_effects
from hetglmm.pairs.ordering import order_genes
from hetglmm.pairs.scores import fit_pairs
from tests.data import r_data


def simulated(*sizes, **options):
    table = simulate_expression(*sizes, **options)
    return table.iloc[:, 2:].to_numpy(), table.basal.to_numpy(), pd.factorize(table.study)[0]


def screen(values, y, study, trials=None, **options):
    """The first genes, the second genes and the scores."""
    ranks, rows = rank_samples(values), (y, np.ones(len(y)) if trials is None else trials, study)
    pairs = search.best_pairs(ranks, *rows, **options)
    return *pairs, pair_effects(ranks, *pairs, *rows).loglik


def every_pair(values, y, study):
    """Fit all pairs, with no ranks, tiles or bounds. Returns (first, second, score), best first."""
    members = np.array([(study == k) & (y == c) for k in np.unique(study) for c in (1, 0)], int)
    ranks = rank_samples(values)
    order, (i, j) = order_genes(ranks), np.nonzero(~np.eye(values.shape[1], dtype=bool))
    first, second = order[i], order[j]
    above = values[:, first] > values[:, second]
    tied = (values[:, first] == values[:, second]).any(axis=0)
    scores = fit_pairs((members @ above).T, members.sum(axis=1)).loglik.round(6)
    reverse = ~tied & (pair_effects(ranks, first, second, y, np.ones(len(y)), study).direction < 0)
    first, second = np.where(reverse, [second, first], [first, second])
    kept = above.any(axis=0) & ~above.all(axis=0) & (tied | (i < j))
    pairs = zip(first[kept], second[kept], scores[kept], strict=True)
    return sorted(pairs, key=lambda pair: -pair[2])


def greedy(pairs, top, disjoint):
    kept, used, seen = [], set(), set()
    for first, second, score in pairs:
        if not (disjoint and used & {first, second}) and (second, first) not in seen:
            seen.add((first, second))
            kept.append((first, second, score))
            used |= {first, second}
    return kept[:top]


def tissues():
    table = r_data("dslabs", "tissue_gene_expression")
    is_gut = table.y.isin(["colon", "liver"]).to_numpy(int)
    return table.iloc[:, :60].to_numpy(), is_gut, np.arange(len(table)) % 5


def tied_counts():
    rng = np.random.default_rng(3)
    y = rng.integers(0, 2, 60)
    means = rng.lognormal(-1.0, 2.0, 30) * (1.0 + y[:, None] * (np.arange(30) < 5))
    return rng.poisson(means), y, rng.integers(0, 3, 60)


def rounded(values, y, study):
    return rank_samples(values) // 3, y, study


def uneven_studies():
    values, y, _ = simulated(300, 40, 1, 1, rng=12)
    return values, y, np.log2(np.arange(2, 302) ** 2).astype(int)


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
    "twenty studies": lambda: simulated(600, 50, 20, 0, rng=11),
    "twenty studies with ties": lambda: rounded(*simulated(600, 40, 20, 1, rng=11)),
    "uneven studies": uneven_studies,
    "tied counts": tied_counts,
    "one-class study": one_class_study,
    "tissues": tissues,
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


def floored(n_samples, seed):
    """Half of the values at a floor, as in RNA-seq."""
    rng = np.random.default_rng(seed)
    values = pd.DataFrame(rng.normal(size=(n_samples, 30)).clip(0.0)).add_prefix("g")
    return values, pd.Series(rng.integers(0, 2, n_samples)), pd.Series(np.arange(n_samples) % 2)


@pytest.mark.parametrize("disjoint", [True, False])
@pytest.mark.parametrize("n_samples", [10, 200])
def test_names_and_the_order_of_rows_and_columns_change_nothing(n_samples, disjoint):
    values, y, study = floored(n_samples, 9)
    expected = hetglmm.screen_pairs(values, y, study, 12, disjoint)
    assert expected.loglik.duplicated().any() == (n_samples == 10)
    for seed in range(3):
        shuffled = values.sample(frac=1, random_state=seed).sample(
            frac=1, axis=1, random_state=seed
        )
        renamed = shuffled.set_axis(values.columns, axis=1)
        found = hetglmm.screen_pairs(renamed, y, study, 12, disjoint)
        old_names = dict(zip(values.columns, shuffled.columns, strict=True))
        found = found.replace({"first": old_names, "second": old_names})
        pd.testing.assert_frame_equal(found.set_axis(expected.index), expected)


def test_names_do_not_change_predictions_for_tied_samples():
    table = simulate_expression(200, 8, 3, 2, rng=10)
    genes = list(table.attrs["genes"])
    new = table.assign(**dict.fromkeys(genes, 1.0))
    predictions = []
    for names in genes, genes[::-1]:
        data = table.set_axis(["basal", "study", *names], axis=1)
        model = hetglmm.glmm("basal ~ tsp(g, top=2) + (1 | study)", data, eval_env={"g": genes})
        predictions.append(model.fit().predict(new))
    assert_array_equal(*predictions)


def test_genes_with_the_same_ranks_in_other_samples_are_told_apart():
    ranks = np.array([[0, 1, 2], [0, 1, 2], [1, 0, 2], [1, 2, 0], [2, 0, 1], [0, 1, 2], [1, 0, 2]])
    assert sorted(ranks[:, 0]) == sorted(ranks[:, 1])
    for columns in itertools.permutations(range(3)):
        order = order_genes(ranks[::-1, columns].astype(np.int16))
        assert_array_equal(np.array(columns)[order], order_genes(ranks.astype(np.int16)))


@pytest.mark.parametrize(("a", "b"), ["AB", "BA"])
def test_the_better_column_of_two_tied_genes_stands_for_them(a, b):
    # a > b marks the failures exactly. b > a marks only half of the successes.
    values = pd.DataFrame({a: [2, 2, 2, 2, 1, 1, 0, 0], b: 1})
    found = hetglmm.screen_pairs(values, np.arange(8) // 4, np.zeros(8), disjoint=False)
    assert found.loglik.to_dict() == {f"{a}>{b}": 0.0}


def test_a_pair_turned_round_in_a_subsample_counts_as_selected():
    ab, ba, cd, dc = (
        Column(f"{a}>{b}", "tsp(g)", "tsp(g)", pair=(a, b)) for a, b in ("AB", "BA", "CD", "DC")
    )
    table = selections({0: [ba, cd], 1: [ab], 2: [dc]}, Columns(np.eye(2)[:, :1], (ab,)))
    assert table.sum().to_dict() == {"A>B": 2, "C>D": 2}


def test_weights_equal_repeated_rows():
    values, y, study = simulated(120, 30, 3, 2, rng=8)
    ones, zeros = np.random.default_rng(8).poisson([1.5 * y + 0.2, 1.7 - 1.5 * y]) * (study != 1)
    rows = np.repeat(np.tile(np.arange(120), 2), np.concatenate([ones, zeros]))
    repeated = screen(values[rows], np.arange(len(rows)) < ones.sum(), study[rows])
    assert_array_equal(screen(values, ones, study, ones + zeros), repeated)


@pytest.mark.parametrize("n_genes", [0, 1, 6])
def test_constant_pairs_are_never_chosen(n_genes):
    values = np.tile([3.0, 1.0, 1.0, 0.0, 5.0, 2.0], (8, 1))[:, :n_genes]
    found = screen(values, np.arange(8) % 2, np.arange(8) // 4)
    assert [len(part) for part in found] == [0, 0, 0]


@pytest.mark.parametrize("top", [0, 2.5, True])
def test_top_must_be_a_positive_integer(top):
    with pytest.raises(ValueError, match="top must be a whole number"):
        hetglmm.screen_pairs(*simulated(20, 4, 2, 0, rng=0), top=top)


@pytest.mark.parametrize("seed", range(3))
def test_planted_pairs_come_first(seed):
    table = simulate_expression(1000, 100, 4, 4, rng=seed)
    genes = np.array(table.attrs["genes"])
    first, second, _ = screen(table[genes], table.basal, pd.factorize(table.study)[0], top=4)
    assert sorted(zip(genes[first], genes[second], strict=True)) == list(table.attrs["pairs"])


def test_simulated_studies_are_seeded_and_on_different_scales():
    table = simulate_expression(90, 12, 3, rng=0)
    pd.testing.assert_frame_equal(table, simulate_expression(90, 12, 3, rng=0))
    assert list(table.columns) == ["basal", "study", *sorted(table.attrs["genes"])]
    assert table.study.value_counts().tolist() == [30, 30, 30]
    spreads = table.groupby("study")["G01"].std()
    assert spreads.max() > 3 * spreads.min()
    with pytest.raises(ValueError, match="n_pairs"):
        simulate_expression(n_genes=5, n_pairs=3)

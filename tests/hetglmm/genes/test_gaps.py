"""Gaps cost genes and not patients: each fit equals that of the table cleaned by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from patsy import PatsyError
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from hetglmm.genes.gaps import find_losses
from hetglmm.sklearn import TopScoringPairs

WHOLE = hetglmm.datasets.simulate_expression(200, 20, 4, 2, rng=3)  # studies of 50, in order
GENES = list(WHOLE.attrs["genes"])
FORMULA = "basal ~ tsp(genes, top=1) + (1 | study)"


def blank(*cells):
    table = WHOLE.copy()
    for rows, columns in cells:
        table.loc[rows, columns] = np.nan
    return table


def fit(table, genes=GENES, formula=FORMULA, **options):
    return hetglmm.glmm(formula, table, eval_env={"genes": genes}, **options).fit()


def answer(entry, table, genes):
    if entry == "tsp":
        model = hetglmm.penalized_glmm(FORMULA, table, penalty="lasso")
        return model.fit(lam=0.02).fittedvalues
    if entry == "screen_pairs":
        return hetglmm.screen_pairs(table[genes], table.basal, table.study, 10).loglik
    if entry == "sklearn":
        return TopScoringPairs(10).fit(table[genes], table.basal, table.study).pairs_.loglik
    scope = {"genes": genes}
    found = hetglmm.leave_one_study_out(FORMULA, table, "pooled", eval_env=scope, n_jobs=1)
    return found.predictions["pooled"]


@pytest.mark.parametrize("entry", ["tsp", "screen_pairs", "sklearn", "leave_one_study_out"])
def test_patchy_genes_and_failed_samples_are_left_out_and_named(entry):
    table = blank((range(13), "G01"), ([60], "G02"), ([70], GENES), ([120], GENES[3:]))
    said = r"2 of 20 genes \('G01', 'G02'\).*drops 2 samples.*70, 120"
    with pytest.warns(SpecificationWarning, match=said):
        found = answer(entry, table, GENES)
    pd.testing.assert_series_equal(found, answer(entry, WHOLE.drop([70, 120]), GENES[2:]))


# The cells that are blank; then the genes and the samples that this costs.
CASES = {
    "a small platform": ([(range(50), GENES[:15])], range(15), []),
    "a failure on a small platform": (
        [(range(50), GENES[:12]), ([7], GENES[:17])],
        range(12),
        [7],
    ),
    "two platforms in a study": ([(range(1, 50), GENES[:15])], range(15), []),
    "a study without genes": ([(range(50), GENES)], [], range(50)),
    "half of a sample": ([([5], GENES[:10])], range(10), []),
    "one gene over half": ([([5], GENES[:11])], [], [5]),
    "three poor samples": (
        [([5], GENES[:8]), ([60], GENES[8:15]), ([110], GENES[15:19])],
        range(15, 19),
        [5, 60],
    ),
    "a patchy study stays": ([([2 * j, 2 * j + 1], GENES[j]) for j in range(16)], range(16), []),
    "thin gaps in every gene": (
        [([10 * j, 10 * j + 1], GENES[j]) for j in range(20)],
        [],
        [10 * j + k for j in range(20) for k in (0, 1)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule_in_any_order_of_rows_columns_and_studies(case):
    cells, genes, samples = CASES[case]
    gaps, rng = blank(*cells)[GENES].isna().to_numpy(), np.random.default_rng(0)
    for _ in range(3):
        rows, columns = rng.permutation(200), rng.permutation(20)
        groups = rng.permutation(4)[rows // 50]
        losses = find_losses(gaps[rows][:, columns], groups, np.ones(200))
        assert sorted(columns[losses.genes]) == list(genes)
        assert sorted(rows[losses.samples]) == list(samples)


def test_a_failed_sample_that_is_its_own_study_costs_no_gene():
    gaps = blank(([0], GENES[2:]))[GENES].isna().to_numpy()
    losses = find_losses(gaps, np.minimum(np.arange(200), 1), np.ones(200))
    assert not losses.genes.any()
    assert list(np.flatnonzero(losses.samples)) == [0]


def test_frequencies_act_as_repeated_rows():
    rng, n_dropping = np.random.default_rng(0), 0
    for _ in range(30):
        gaps = rng.random((40, 30)) < rng.beta(0.1, 1.5, (40, 1))
        groups, counts = np.arange(40) % 3, rng.integers(0, 4, 40)
        rows = np.repeat(np.arange(40), counts)
        weighted = find_losses(gaps, groups, counts.astype(float))
        repeated = find_losses(gaps[rows], groups[rows], np.ones(len(rows)))
        assert_array_equal(weighted.genes, repeated.genes)
        assert_array_equal(weighted.samples[rows], repeated.samples)
        n_dropping += weighted.costly.any()
    assert n_dropping


def test_gaps_everywhere_are_an_error_with_a_remedy():
    table = blank(*(([j, j + 100], GENES[j % 20]) for j in range(100)))
    with pytest.raises(ValueError, match=r"needs two genes.*20 of 20 genes.*fill the gaps"):
        fit(table)


def test_rows_dropped_for_other_reasons_cost_no_gene():
    table = blank(([0, 1, 2, 3], GENES[:8]), ([0], "basal"))
    options = {"subset": table.index != 1, "freq_weights": 1 * (table.index != 2)}
    found = fit(table, weights=1 * (table.index != 3), **options)
    assert list(found.model.notes) == []
    assert_allclose(found.params, fit(WHOLE[4:]).params)


def test_missing_raise_names_the_gene_and_the_row():
    with pytest.raises(ValueError, match="missing from the genes 'G03' in rows 7"):
        fit(blank(([7], "G03")), missing="raise")
    with pytest.warns(SpecificationWarning, match="a whole study lacks"):
        assert fit(blank((range(50), "G03")), missing="raise").nobs == 200


def test_named_pairs_keep_their_genes():
    assert fit(blank(([7], "G03")), ["G03>G04"], "basal ~ tsp(pairs=genes) + (1|study)").nobs == 199


def test_the_summary_counts_dropped_samples_but_names_none():
    table = blank(([7], GENES[1:])).rename(index="patient{}".format)
    with pytest.warns(SpecificationWarning, match="patient7"):
        text = fit(table).summary().as_text()
    assert "Screening drops 1 sample " in text
    assert "patient7" not in text


def test_the_transformer_gives_nan_only_where_a_pair_has_a_gap():
    step = TopScoringPairs(2).fit(WHOLE[GENES], WHOLE.basal, WHOLE.study)
    expected, used = step.transform(WHOLE[GENES]), step.pairs_[["first", "second"]].to_numpy()
    unused = sorted(set(GENES) - set(used.ravel()))
    assert_array_equal(step.transform(blank((slice(None), unused))[GENES]), expected)
    expected[5, 1] = np.nan
    with pytest.warns(SpecificationWarning, match=used[1, 0]):
        assert_array_equal(step.transform(blank(([5], used[1, 0]))[GENES]), expected)
    with pytest.raises(PatsyError, match=f"no value of '{used[1, 0]}'"):
        step.transform(blank((slice(None), used[1, 0]))[GENES])

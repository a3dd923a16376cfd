"""Pairs of genes with an ordinal response, against the binary screens and direct formulas."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hetglmm
from hetglmm.pairs.association import Association
from hetglmm.pairs.counts import rank_samples

DATA = hetglmm.datasets.simulate_expression(320, 16, 4, 2, family="ordinal", rng=0)
GENES = DATA.attrs["genes"]
BINARY = DATA.assign(grade=1 * (DATA.grade > 2))
FORMULA = "grade ~ tsp(GENES, top=4) + (tsp | study)"
PLANTED = {">".join(pair) for pair in DATA.attrs["pairs"]}


def screened(y, **options):
    return hetglmm.screen_pairs(DATA[GENES], y, DATA.study, 4, **options)


def test_pairs_are_ranked_by_the_stratified_wilcoxon_test():
    by_study, z = DATA.grade.cat.codes.groupby(DATA.study), {}
    sizes = by_study.transform("size")
    scores = (by_study.rank() - (sizes + 1) / 2) / sizes
    for a, b in itertools.permutations(GENES[:8], 2):
        x = (DATA[a] > DATA[b]).groupby(DATA.study)
        squares = (scores**2).groupby(DATA.study).sum()
        z[f"{a}>{b}"] = scores @ x.obj / np.sqrt(x.var() @ squares)
    found = hetglmm.screen_pairs(DATA[GENES[:8]], DATA.grade, DATA.study, 6, disjoint=False)
    assert list(found.index) == list(pd.Series(z).nlargest(6).index)


def test_at_two_levels_the_tests_are_mantel_and_haenszels():
    counts = 1.0 + np.arange(len(DATA)) % 3
    rows = rank_samples(DATA[GENES]), BINARY.grade.to_numpy() * counts, counts
    own, plain = (
        Association.of(*rows, pd.factorize(DATA.study)[0], None, kind) for kind in (True, False)
    )
    assert_allclose([2 * own.scores, 4 * own.variances], [plain.scores, plain.variances], atol=1e-8)
    assert_allclose(own.best_pairs(8, False), plain.best_pairs(8, False))


def test_the_table_is_that_of_each_pairs_own_model():
    table = screened(DATA.grade)
    assert set(table.index[:2]) == PLANTED
    best = table.iloc[0]
    data = DATA.assign(x=1.0 * (DATA[best["first"]] > DATA[best["second"]]))
    plain = hetglmm.glmm("grade ~ x + (x | study)", data).fit(n_quad=1)
    expected = plain.llf, plain.fe_params["x"], np.sqrt(plain.cov_re["study"].loc["x", "x"])
    assert_allclose(best[["loglik", "effect", "effect_sd"]].astype(float), expected, atol=1e-4)
    assert (best.n_agree, best.n_studies) == (4, 4)


def test_reversed_levels_reverse_the_pairs():
    table, turned = screened(DATA.grade), screened(-DATA.grade.cat.codes, family="ordinal")
    assert list(turned["second"] + ">" + turned["first"]) == list(table.index)
    assert_allclose(turned.effect, table.effect, atol=1e-4)


def test_a_gene_that_only_tells_the_studies_apart_is_not_chosen():
    high = DATA.study.isin(["study1", "study2"])
    genes = DATA[GENES].assign(platform=np.where(high, 1e9, -1e9))
    y = DATA.grade.cat.codes + 3 * high
    table = hetglmm.screen_pairs(genes, y, DATA.study, 4, family="ordinal")
    assert list(table.index) == list(screened(DATA.grade).index)


def test_separation_constant_pairs_and_one_study():
    data = DATA.assign(a=1.0 * (DATA.grade == 4), b=0.5, c=9.0)
    formula = "grade ~ tsp(pairs=['a>b', 'b>a', 'c>b', 'G01>G02'])"
    table = hetglmm.penalized_glmm(formula, data).pairs
    assert_allclose(table.effect[:3], [np.inf, -np.inf, np.nan])
    plain = hetglmm.glmm("grade ~ I(G01 > G02)", data).fit()
    assert table.effect.iloc[3] == pytest.approx(plain.params.iloc[0], abs=1e-5)
    assert table.effect_sd.isna().all() and list(table.n_studies) == [1, 1, 0, 1]


@pytest.mark.parametrize("penalty", ["auto", "mcp", "vote"])
def test_two_levels_give_the_binary_fit_and_resamples(penalty):
    own, plain = (
        hetglmm.penalized_glmm(FORMULA, BINARY, family=family, penalty=penalty, eval_env=globals())
        .fit()
        .bootstrap(3, method="within", rng=0, n_jobs=1)
        for family in ("ordinal", "binomial")
    )
    pd.testing.assert_frame_equal(own.pairs, plain.pairs)
    assert_allclose(own.params, [*plain.params[1:], -plain.params.iloc[0]], atol=1e-5)
    assert_allclose(own.replicates["0|1"], -plain.replicates["Intercept"], atol=1e-5)
    assert own.fit_history == pytest.approx(plain.fit_history, rel=1e-4, abs=1e-6)


def test_planted_pairs_are_selected_and_lucky_ones_are_not():
    fit = hetglmm.penalized_glmm(FORMULA, DATA).fit()
    assert set(fit.selected) == PLANTED and fit.plot_pairs().axes
    assert (
        hetglmm.glmm("grade ~ tsp(GENES, top=2) + (1 | study)", DATA).fit().pvalues.isna()[:2].all()
    )
    noise = hetglmm.datasets.simulate_expression(320, 16, 4, 0, family="ordinal", rng=0)
    fit = hetglmm.penalized_glmm(FORMULA, noise).fit()
    assert fit.selected == [] and fit.predict().shape == (320, 4)
    assert "no interval" in " ".join(fit.heterogeneity(fit.pairs.index[0]).notes)


def test_a_diffuse_signal_gets_a_vote():
    rng = np.random.default_rng(0)
    data = hetglmm.datasets.simulate_expression(300, 200, 4, 0, family="ordinal", rng=rng)
    genes, subtype = data.attrs["genes"], data.grade.cat.codes + rng.normal(0, 1.5, 300)
    data[genes] = data[genes].rank(axis=1) + np.outer(subtype, rng.normal(0, 5, 200))
    assert hetglmm.penalized_glmm("grade ~ tsp(genes) + (1 | study)", data).fit().penalty == "vote"


def test_what_screening_cannot_take_is_refused():
    with pytest.raises(ValueError, match=r"more levels.*association"):
        screened(DATA.grade, screen="likelihood")
    with pytest.raises(ValueError, match=r"weights of 'grade' must be whole"):
        hetglmm.glmm(FORMULA, DATA, weights=np.full(len(DATA), 0.5))
    with pytest.raises(ValueError, match="family='ordinal'"):
        screened(DATA.grade.astype(int))

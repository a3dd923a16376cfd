"""PenalizedGLMM and the tsp term, through their formulas."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from patsy import PatsyError
from scipy import stats
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from hetglmm.datasets import simulate_expression, simulate_studies
from tests.data import r_data

PAIRS = "basal ~ tsp(genes, top=10) + (tsp | study)"


@pytest.fixture(scope="module")
def studies():
    return simulate_studies(1000, 8, 10, effects=(1.5, 1.5), rng=0)


@pytest.fixture(scope="module")
def fit(studies):
    return hetglmm.penalized_glmm("y ~ . + (. | study)", studies).fit()


@pytest.fixture(scope="module")
def tumours():
    return simulate_expression(800, 40, n_pairs=3, rng=0)


def fit_pairs(table, genes, formula=PAIRS):
    return hetglmm.penalized_glmm(formula, table).fit()


@pytest.fixture(scope="module")
def pair_fit(tumours):
    return fit_pairs(tumours, tumours.attrs["genes"])


def test_it_selects_the_true_variables_and_zeroes_the_rest(fit):
    assert fit.converged
    assert fit.selected == ["x1", "x2"]
    assert fit.selected_random == ["x1", "x2"]
    assert (fit.fe_params.drop(["Intercept", "x1", "x2"]) == 0).all()
    assert_allclose(fit.model.loglike(fit.params), fit.llf)


def test_with_no_penalty_it_is_the_glmm_with_independent_effects(studies):
    res = hetglmm.penalized_glmm("y ~ x1 + x2 + (x1 | study)", studies).fit(lam=(0, 0))
    centred = hetglmm.glmm("y ~ x1 + x2 + (center(x1) || study)", studies).fit()
    assert_allclose(res.params, centred.params, atol=1e-4)
    assert_allclose(res.bse, centred.bse, rtol=1e-3)
    assert_allclose(res.predict(studies), centred.fittedvalues, atol=1e-4)
    assert_allclose(res.predict(studies, "marginal"), centred.predict(None, "marginal"), atol=1e-4)


@pytest.mark.parametrize("criterion", ["ebic", "bic", "icq"])
def test_each_criterion_chooses_its_minimum_on_the_path(criterion, fit):
    assert_allclose(getattr(fit.select(criterion), criterion), fit.path[criterion].min())


def test_unpenalized_terms_are_kept(studies):
    res = hetglmm.penalized_glmm("y ~ . + (1 | study)", studies, unpenalized=["x7"]).fit()
    assert "x7" in res.selected
    with pytest.raises(ValueError, match="unpenalized names 'x70'"):
        hetglmm.penalized_glmm("y ~ . + (1 | study)", studies, unpenalized=["x70"])


def test_prediction_needs_only_what_was_selected(fit, studies):
    assert_allclose(fit.predict(studies[["x1", "x2", "study"]]), fit.fittedvalues)


def test_dropped_effects_do_not_spoil_the_tests_of_the_others(fit):
    assert_allclose(fit.t_test("x1 = 0").pvalue, fit.pvalues["x1"])
    assert_allclose(fit.wald_test("x1 = 0").pvalue, fit.pvalues["x1"])


def test_the_planted_pairs_are_found(pair_fit, tumours):
    assert sorted(pair_fit.selected) == [">".join(pair) for pair in tumours.attrs["pairs"]]


def test_the_term_screens_as_screen_pairs_does(pair_fit, tumours):
    expression = tumours[list(tumours.attrs["genes"])]
    alone = hetglmm.screen_pairs(expression, tumours.basal, tumours.study, top=10)
    pd.testing.assert_frame_equal(alone, pair_fit.update(penalty="mcp").pairs)
    quick = hetglmm.screen_pairs(expression, tumours.basal, tumours.study, 10, screen="association")
    pd.testing.assert_frame_equal(quick, pair_fit.pairs)


def test_a_pairs_column_is_the_order_of_its_genes(pair_fit, tumours):
    columns = {
        name: (tumours[a] > tumours[b]) * 1.0 for name, a, b, *_ in pair_fit.pairs.itertuples()
    }
    table = tumours.assign(**columns)
    formula, scope = "basal ~ cols(genes) + (cols(genes) | study)", {"genes": list(columns)}
    # Columns made by hand owe nothing for screening, so they would be tuned differently.
    by_hand = hetglmm.penalized_glmm(formula, table, eval_env=scope).fit(lam=pair_fit.lam)
    pd.testing.assert_series_equal(by_hand.params, pair_fit.params)
    assert_allclose(pair_fit.predict(tumours), by_hand.fittedvalues)


def test_transformed_samples_and_reordered_genes_change_nothing(pair_fit, tumours):
    expression = (
        tumours[list(tumours.attrs["genes"])[::-1]].rank(axis=1).sample(frac=1, random_state=0)
    )
    res = fit_pairs(tumours[["basal", "study"]], expression)
    pd.testing.assert_series_equal(res.params, pair_fit.params)


def test_a_gene_that_one_study_lacks_is_left_out_and_the_study_is_kept(tumours):
    gappy = tumours.assign(G01=tumours.G01.mask(tumours.study == "study2"))
    with pytest.warns(SpecificationWarning, match="G01"):
        assert fit_pairs(gappy, tumours.attrs["genes"]).nobs == len(tumours)


@pytest.mark.parametrize(
    ("genes", "message"),
    [
        (lambda t: ["G01", "G002"], "Did you mean 'G02'"),
        (lambda t: ["G01", "G02", "basal"], "'basal' is the response"),
        (lambda t: t.iloc[:, 2:].T, "genes in rows"),
        (lambda t: "G01", "list of column names"),
    ],
)
def test_bad_genes_are_named(genes, message, tumours):
    with pytest.raises((ValueError, TypeError, PatsyError), match=message):
        fit_pairs(tumours, genes(tumours))


def test_the_bootstrap_screens_again_and_ignores_the_number_of_jobs(pair_fit):
    resampled = pair_fit.bootstrap(8, rng=0)
    assert set(resampled.selection_frequency.index) > set(pair_fit.pairs.index)
    assert (resampled.bse[pair_fit.selected] > 0).all()
    pd.testing.assert_frame_equal(
        resampled.replicates, pair_fit.bootstrap(8, rng=0, n_jobs=2).replicates, check_exact=True
    )


def test_plots_name_the_selected_effects(pair_fit):
    effects, path = pair_fit.plot_effects().axes[0], pair_fit.plot_path().axes[0]
    assert [label.get_text() for label in effects.get_yticklabels()] == pair_fit.selected
    assert {text.get_text() for text in path.get_legend().get_texts()} > set(pair_fit.selected)
    pyplot.close("all")


def test_real_measurements_give_a_readable_signature():
    biopsies = r_data("dslabs", "brca")
    markers = biopsies.drop(columns="y").apply(stats.zscore)
    table = markers.assign(label=1 * (biopsies.y == "M"), study=biopsies.index % 5)
    res = fit_pairs(table, markers.columns, "label ~ tsp(genes) + (tsp | study)")
    assert res.converged
    assert max(map(len, res.summary().as_text().splitlines())) <= 100
    best = res.pairs.iloc[0]
    by_best_pair = table.label.groupby(table[best["first"]] > table[best["second"]])
    errors = table.label - res.predict(table, "marginal")
    assert np.mean(errors**2) < np.mean((table.label - by_best_pair.transform("mean")) ** 2)


def test_ebic_charges_a_screened_pair_for_every_pair_that_it_beat():
    table = simulate_expression(500, 200, n_pairs=2, rng=0)
    res = fit_pairs(table, table.attrs["genes"], "basal ~ tsp(genes) + (1 | study)")
    for_pairs = stats.chi2.isf(0.05 / (200 * 199), 1) * len(res.selected)
    n_variances = np.count_nonzero(res.params.iloc[-1:])
    assert_allclose(res.ebic, -2 * res.llf + np.log(500) + np.log(4) * n_variances + for_pairs)
    assert sorted(res.selected) == [">".join(pair) for pair in table.attrs["pairs"]]


def test_binomial_weights_are_trials(studies):
    rows = studies.assign(n=1 + np.arange(len(studies)) % 3).eval("p = y / n")
    terms = " ~ x1 + x2 + x3 + (x1 | study)"
    counts = hetglmm.penalized_glmm("cbind(y, n - y)" + terms, rows).fit()
    shares = hetglmm.penalized_glmm("p" + terms, rows, family="binomial", weights="n").fit()
    assert_allclose(shares.params, counts.params)


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("y ~ x1 + (1 | study) + (1 | n)", {}, "one grouping factor"),
        ("y ~ x1 + (1 | study)", {"family": "binomial", "link": "probit"}, "probit link"),
        ("n ~ x1 + (1 | study)", {"family": "negativebinomial"}, "negativebinomial family"),
        ("x2 ~ x1 + (1 | study)", {"weights": "n"}, "trials of a binomial"),
    ],
)
def test_what_only_the_glmm_fits_is_refused(formula, settings, message, studies):
    rows = studies.assign(n=1 + np.arange(len(studies)) % 3)
    with pytest.raises(ValueError, match=message):
        hetglmm.penalized_glmm(formula, rows, **settings)

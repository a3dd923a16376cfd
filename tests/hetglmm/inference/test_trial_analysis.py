"""Marginal means, tests of terms and checks of residuals: reductions, invariances and refusals."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from statsmodels.tools.sm_exceptions import CollinearityWarning

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from hetglmm.design.response import read_family
from tests.references.tables import TABLES, trial

BLUES = TABLES["blues"]()


def blues(right, table=BLUES, **settings):
    return hetglmm.glmm(f"bdi ~ {right} + (1 | id)", table, **settings).fit()


def counts(rng, groups=40, size=6, sd=0.6, level=1.0, noise=None, zeros=0.0):
    g, x = np.arange(groups * size) % groups, rng.normal(size=groups * size)
    mean = np.exp(level + 0.3 * x + sd * rng.normal(size=groups)[g])
    mean = mean if noise is None else rng.gamma(1 / noise, noise * mean)
    y = rng.poisson(mean) * (rng.random(len(g)) >= zeros)
    return pd.DataFrame({"y": y, "x": x, "g": g})


@pytest.mark.parametrize("kind", [2, 3])
@pytest.mark.parametrize(
    "right",
    [
        "C(treatment, Sum) * C(visit, Helmert)",
        "C(treatment, Treatment(1)) * C(visit, Poly)",
        "visit * treatment",
    ],
)
def test_anova_and_means_ignore_the_coding(right, kind):
    plain, other = blues("pre + treatment * visit"), blues(f"pre + {right}")
    tables = (fit.anova(kind).sort_values("F").to_numpy() for fit in (plain, other))
    assert_allclose(*tables, rtol=2e-4)
    means = (fit.marginal_means("visit", "treatment").contrasts() for fit in (plain, other))
    assert_frame_equal(*means, rtol=1e-4)


@pytest.mark.parametrize("kind", [2, 3])
def test_without_random_effects_anova_is_that_of_least_squares(kind):
    formula = "bdi ~ C(drug, Sum) * C(length, Sum) * C(visit, Sum) + pre"
    expected = sm.stats.anova_lm(smf.ols(formula, BLUES).fit(), typ=kind)
    table = hetglmm.glmm("bdi ~ drug * length * visit + pre", BLUES).fit().anova(kind)
    expected = expected.rename(lambda term: term.replace("C(", "").replace(", Sum)", ""))
    assert_allclose(table[["F", "pvalue"]], expected.loc[table.index, ["F", "PR(>F)"]], rtol=1e-5)


def test_an_outer_factor_is_averaged_over_the_one_within_it():
    nested, crossed = blues("treatment / visit").anova(), blues("treatment * visit").anova()
    assert_allclose(nested.loc["treatment"], crossed.loc["treatment"], rtol=1e-5)
    assert nested.loc["treatment:visit", "df_num"] == 6


def test_an_empty_cell_spoils_only_what_needs_it():
    table = BLUES[(BLUES.drug == "No") | (BLUES.length == "<6m")]
    with pytest.warns(CollinearityWarning):
        fit = blues("treatment + drug * length", table)
    means = fit.marginal_means("treatment")
    assert means.summary_frame().isna().all(axis=None)
    assert "NaN" in str(means.notes)
    assert means.contrasts().estimate.iloc[0] == pytest.approx(fit.params["treatment[T.TAU]"])
    with pytest.warns(EstimabilityWarning, match="drug:length"):
        assert fit.anova().loc["drug:length"].tolist() == pytest.approx(
            [np.nan, 0, np.nan, np.nan], nan_ok=True
        )


def test_a_frequency_counts_in_the_covariates_mean():
    table = BLUES.assign(copies=1 + BLUES.id % 3)
    fits = (
        blues("log(pre) + drug", table, freq_weights="copies"),
        blues("log(pre) + drug", table.loc[table.index.repeat(table.copies)]),
    )
    assert_frame_equal(*(fit.marginal_means("drug").summary_frame() for fit in fits), rtol=1e-5)


def test_many_two_valued_covariates_are_averaged_term_by_term():
    rng = np.random.default_rng(0)
    flags = pd.DataFrame(rng.integers(2, size=(len(BLUES), 30)), BLUES.index).add_prefix("f")
    fit = blues("drug + " + " + ".join(flags), BLUES.join(flags))
    expected = fit.predict(
        flags.head(2).assign(drug=["No", "Yes"], **dict.fromkeys(flags, 0.5)), "fixed"
    )
    assert_allclose(fit.marginal_means("drug").summary_frame().estimate, expected)


@pytest.mark.parametrize("rows", [False, True])
def test_a_loaded_fit_gives_the_same_tables(tmp_path, rows):
    table = BLUES.assign(id="patient " + BLUES.id.astype(str))
    fit = blues("bs(pre, df=4) + treatment * C(month) + I(drug == 'Yes')", table)
    fit.save(path := tmp_path / "fit", rows=rows)
    loaded = hetglmm.load(path)
    for ask in lambda f: f.anova(2), lambda f: f.marginal_means("treatment", "month").contrasts():
        assert_frame_equal(ask(loaded), ask(fit))
    with zipfile.ZipFile(path) as archive:
        assert any(b"patient 1" in archive.read(name) for name in archive.namelist()) == rows


def test_a_model_from_arrays_has_the_formulas_tables():
    X = pd.DataFrame({"const": 1.0, "pre": BLUES.pre, "drug": 1 * (BLUES.drug == "Yes")})
    arrays, formula = hetglmm.GLMM(BLUES.bdi, X, BLUES.id).fit(), blues("pre + drug")
    assert_allclose(
        *(fit.marginal_means("drug").summary_frame() for fit in (arrays, formula)), rtol=1e-6
    )
    assert_allclose(arrays.anova(2), formula.anova(2).loc[["pre", "drug"]], rtol=1e-6)


def test_a_cox_models_ratios_are_its_hazard_ratios():
    fit = hetglmm.glmm("Surv(t, d) ~ arm + x + (1 | centre)", trial()).fit()
    row = fit.summary_frame(exponentiate=True).loc["arm"]
    for which in "response", "linear":
        found = fit.marginal_means("arm", which=which).contrasts(ratio=True).iloc[0]
        assert_allclose(
            found[["estimate", "ci_lower", "ci_upper"]], row.iloc[[0, -2, -1]], rtol=1e-6
        )
    assert fit.anova().pvalue["arm"] == pytest.approx(fit.pvalues["arm"])


def test_after_selection_means_have_no_limits():
    fit = hetglmm.penalized_glmm("bdi ~ pre + drug + (1 | id)", BLUES).fit()
    table = fit.marginal_means("pre", at={"pre": [10, 20]}).summary_frame()
    assert np.diff(table.estimate) == pytest.approx(10 * fit.params["pre"])
    assert table[["std_err", "ci_lower"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"variables": "treatmnt"}, "treatment"),
        ({"variables": "id"}, "do not read 'id'"),
        ({"variables": "treatment", "by": "treatment"}, "once"),
        ({"variables": "treatment", "at": {"treatment": ["TAU", "CBT"]}}, "CBT"),
        ({"variables": "treatment", "at": {"pre": np.nan}}, "none missing"),
        ({"variables": "pre", "at": {"pre": range(3000)}}, "means"),
    ],
)
def test_a_request_that_has_no_answer_is_refused(asked, message):
    with pytest.raises(ValueError, match=message):
        blues("pre + treatment").marginal_means(**asked)


@pytest.mark.parametrize("size", [2, 10])
def test_residuals_of_the_true_model_are_uniform_in_small_groups_too(size):
    table = counts(np.random.default_rng(size), groups=2000 // size, size=size, sd=1.0)
    fit = hetglmm.glmm("y ~ x + (1 | g)", table, family="poisson").fit()
    check = fit.check_residuals(100)
    assert stats.kstest(check.residuals, "uniform").statistic < 0.035
    assert_allclose(check.tests.ratio, 1, atol=0.12)
    assert "overdispersed" not in str(fit.summary())
    assert check.residuals.equals(fit.check_residuals(100).residuals)
    assert len(check.plot().axes) == 2


def test_counts_are_drawn_from_any_mean():
    means, family = np.array([0.0, 1e17, 1e25]), read_family("poisson")
    assert_allclose(family.draw(means, np.ones(3), [], np.random.default_rng(0)), means, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "extra", "variance"),
    [("negativebinomial", 1e-318, 0.4), ("betabinomial", np.inf, 0.24 / 5)],
)
def test_draws_without_overdispersion_are_the_plain_familys(name, extra, variance):
    mean, rng = np.full(20_000, 0.4), np.random.default_rng(0)
    y = read_family(name).draw(mean, np.full(len(mean), 5.0), [extra], rng)
    assert_allclose([y.mean(), y.var()], [0.4, variance], rtol=0.06)


def test_overdispersion_is_named_with_the_family_to_try(tmp_path):
    table = counts(np.random.default_rng(0), noise=0.5)
    fit = hetglmm.glmm("y ~ x + (1 | g)", table, family="poisson").fit()
    fit.save(tmp_path / "fit")
    for own in fit, hetglmm.load(tmp_path / "fit"):
        assert "family='negativebinomial'" in str(own.summary())
    assert "negativebinomial" in str(fit.check_residuals(100))
    assert fit.update(family="negativebinomial").check_residuals(100).tests.pvalue.min() > 0.05
    seeds = hetglmm.glmm(
        "cbind(y, n - y) ~ seed + root", TABLES["orob2"]().loc[np.tile(range(21), 3)]
    ).fit()
    assert "family='betabinomial'" in str(seeds.summary())


def test_one_event_where_none_is_expected_is_no_overdispersion():
    table = counts(np.random.default_rng(0), level=-2.0).assign(days=1.0)
    table.loc[0, ["y", "days"]] = 1, 1e-4
    fit = hetglmm.glmm("y ~ x + offset(log(days)) + (1 | g)", table, family="poisson").fit()
    assert (fit.resid_pearson**2).mean() > 10
    assert "overdispersed" not in str(fit.summary())


def test_extra_zeros_are_found_and_then_mended():
    table = counts(np.random.default_rng(0), level=1.5, zeros=0.2)
    fit = hetglmm.glmm("y ~ x + (1 | g)", table, family="poisson").fit()
    zeros = fit.check_residuals(100).tests.loc["zeros"]
    assert zeros.observed == (table.y == 0).sum() > 1.5 * zeros.expected
    assert zeros.pvalue < 0.02
    assert fit.update(zero_inflation="~ 1").check_residuals(100).tests.pvalue.min() > 0.05


def test_a_linear_models_residuals_are_its_studentised_ones():
    formula = "bdi ~ pre + drug"
    expected = smf.ols(formula, BLUES).fit().get_influence().resid_studentized_internal
    check = hetglmm.glmm(formula, BLUES).fit().check_residuals()
    assert_allclose(check.residuals, stats.norm.cdf(expected), rtol=1e-5)
    assert check.tests.isna().all(axis=None)


@pytest.mark.parametrize(
    "term",
    [
        "relevel(factor(visit), ref='bdi.6m')",
        "C(visit, Treatment('bdi.6m'))",
        "factor(visit, levels=c('bdi.6m', 'bdi.2m', 'bdi.4m', 'bdi.8m'))",
    ],
)
def test_the_control_is_the_models_reference(term):
    fit = blues(f"pre + {term}")
    table = fit.marginal_means("visit").contrasts("control")
    assert list(table.index) == [f"bdi.{k}m - bdi.6m" for k in (2, 4, 8)]
    assert_allclose(table.estimate, fit.fe_params[1:4])


def test_means_come_in_the_order_of_the_terms_levels_and_weights_may_name_them():
    means = blues("factor(month, levels=c(8, 2, 4, 6))").marginal_means("month")
    estimates = means.summary_frame().estimate
    assert list(estimates.index) == [8, 2, 4, 6]
    weights = {"list": [1, 0, -1, 0], "dict": {4: -1, 8: 1}, "series": pd.Series({4: -1, 8: 1})}
    assert_allclose(means.contrasts(weights).estimate, estimates[8] - estimates[4])
    with pytest.raises(ValueError, match="names '5'"):
        means.contrasts({"wrong": {5: 1}})


@pytest.mark.parametrize(
    "response",
    ["log(a.b)", "log(`a b`)", "I(np.log(y))", "log(y, 2)", "log10(y / one)", "log(2e-1 + less)"],
)
def test_a_logged_response_has_ratios_of_geometric_means_however_it_is_written(response):
    y = BLUES.bdi + 1
    table = BLUES.assign(y=y, one=1, less=y - 0.2, **{"a.b": y, "a b": y})
    expected = np.exp(np.log(y).groupby(table.drug).mean())
    fit = hetglmm.glmm(f"{response} ~ drug", table).fit()
    assert_allclose(
        fit.marginal_means("drug").summary_frame().estimate, expected - 0.2 * ("less" in response)
    )
    ratio = fit.marginal_means("drug", which="linear").contrasts(ratio=True).estimate
    assert_allclose(ratio, expected["Yes"] / expected["No"])
    with pytest.raises(ValueError, match="no ratio"):
        fit.update("I(100 * log(y)) ~ .").marginal_means("drug").contrasts(ratio=True)


def test_errors_under_the_inverse_link_follow_the_units():
    tables = [
        hetglmm.glmm("y ~ drug", BLUES.assign(y=unit * (BLUES.bdi + 1)), family="gamma")
        .fit()
        .marginal_means("drug")
        .contrasts()
        for unit in (1, 1e6)
    ]
    assert_allclose(tables[1].std_err, 1e6 * tables[0].std_err, rtol=1e-6)


def test_a_cox_models_contrasts_do_not_depend_on_an_origin():
    fits = (hetglmm.glmm(f"Surv(t, d) ~ arm + {x}", trial()).fit() for x in ("x", "I(x + 50)"))
    assert_frame_equal(*(fit.marginal_means("arm").contrasts() for fit in fits), rtol=1e-5)


def test_a_redundant_number_is_held_at_its_mean_too():
    with pytest.warns(CollinearityWarning):
        fit = blues("drug + month + weeks + one", BLUES.assign(weeks=4 * BLUES.month, one=3.0))
    means = (own.marginal_means("drug").summary_frame() for own in (fit, blues("drug + month")))
    assert_frame_equal(*means, rtol=1e-6)


def test_a_term_that_names_one_patient_does_not_save_the_others(tmp_path):
    table = BLUES.head(12).assign(name=[f"PT{k:03}" for k in range(12)])
    hetglmm.glmm("bdi ~ pre + I(name == 'PT003')", table).fit().save(tmp_path / "fit")
    with zipfile.ZipFile(tmp_path / "fit") as archive:
        assert b"PT004" not in archive.read("model.json")

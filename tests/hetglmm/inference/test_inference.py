"""Inference after the fit, against lme4, ANOVA and dense algebra."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot
from numpy.testing import assert_allclose
from patsy import PatsyError
from scipy import linalg, optimize, special, stats
from statsmodels.genmod import families

import hetglmm
from hetglmm import compare, glmm
from hetglmm.datasets import simulate_studies
from tests.data import r_data
from tests.references import cases

SLEEP, CBPP, DYE = (r_data("lme4", name) for name in ("sleepstudy", "cbpp", "Dyestuff"))
HERDS = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
LME4 = cases("lme4_inference")
CI, PI = ["ci_lower", "ci_upper"], ["pi_lower", "pi_upper"]


@pytest.fixture(scope="module")
def sleep():
    return glmm("Reaction ~ Days + (Days | Subject)", SLEEP).fit(reml=True)


@pytest.fixture(scope="module")
def herds():
    return glmm(HERDS, CBPP).fit()


@pytest.fixture(scope="module")
def studies():
    return simulate_studies(400, 4, 8, rng=1)


@pytest.fixture(scope="module")
def penalized(studies):
    return hetglmm.penalized_glmm("y ~ x1 + x2 + x3 + (x1 + x2 + x3 | study)", studies).fit()


def of_family(family, link, sd=0.3, n=600):
    rng = np.random.default_rng(5)
    t = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % 30, "w": rng.integers(1, 5, n)})
    mean = np.exp(1 + 0.2 * t.x + sd * rng.normal(size=30)[t.g])
    t["y"] = {
        "binomial": rng.binomial(t.w, mean / (3 + mean)) / t.w,
        "poisson": rng.poisson(mean),
        "negativebinomial": rng.negative_binomial(2, 2 / (2 + mean)),
        "gamma": rng.gamma(4 * t.w, mean / (4 * t.w)),
        "gaussian": rng.normal(mean, t.w**-0.5),
    }[family]
    return t, glmm("y ~ x + (1 | g)", t, family=family, link=link, weights="w").fit()


FAMILIES = [
    ("binomial", "logit"),
    ("binomial", "cloglog"),
    ("poisson", "log"),
    ("negativebinomial", "log"),
    ("gamma", "log"),
    ("gamma", "inverse"),
    ("gaussian", "identity"),
    ("gaussian", "log"),
]


def test_crossed_errors_are_those_of_hendersons_equations():
    t = r_data("lme4", "Penicillin").sample(100, random_state=0)
    t["x"], t["w"] = np.sin(np.arange(100)), 1 + np.arange(100) % 3
    res = glmm("diameter ~ x + (1 | plate) + (1 | sample)", t, weights="w").fit(reml=True)
    parts = [pd.get_dummies(t[name], dtype=float) for name in ("plate", "sample")]
    variances = np.repeat([res.cov_re[name].iloc[0, 0] for name in ("plate", "sample")], [24, 6])
    C = np.c_[np.ones(100), t.x, *parts]
    precision = (C.T * t.w.to_numpy()) @ C / res.scale + np.diag(np.r_[0, 0, 1 / variances])
    given_beta = linalg.inv(precision[2:, 2:]).diagonal()
    assert_allclose(pd.concat(res.random_effects_se.values()).Intercept ** 2, given_beta)

    new = t.assign(plate=t.plate.where(t.x > 0, "unseen"))
    is_new = (new.plate == "unseen").to_numpy()
    C[is_new, 2:26] = 0
    expected = ((C @ linalg.inv(precision)) * C).sum(axis=1) + is_new * variances[0]
    table = res.get_prediction(new).summary_frame()
    assert_allclose(table.se**2, expected)
    assert table.index.equals(new.index)
    assert_allclose(res.get_prediction(new.iloc[[7]]).summary_frame(), table.iloc[[7]], rtol=1e-5)


def test_a_penalized_fits_conditional_covariance_is_the_inverse_curvature(penalized, studies):
    prior, own = penalized.cov_re["study"].to_numpy(), studies.study == 2
    Z, mean = np.c_[np.ones(own.sum()), studies[own][["x1", "x2", "x3"]]], penalized.predict()[own]
    information = (Z.T * (mean * (1 - mean)).to_numpy()) @ Z
    expected = linalg.solve(np.eye(4) + prior @ information, prior)
    assert_allclose(penalized.random_effects_cov["study"].loc[2], expected, atol=1e-6)


def test_intervals_of_a_balanced_design_are_those_of_its_anova():
    res, batches = glmm("Yield ~ (1 | Batch)", DYE).fit(reml=True), DYE.groupby("Batch").Yield
    between, within = 5 * batches.mean().var(), batches.var().mean()

    def limits(a, b):
        variance = a * between + b * within
        df = variance**2 / ((a * between) ** 2 / 5 + (b * within) ** 2 / 24)
        return [stats.t.interval(0.9, df, 1527.5, np.sqrt(variance))]

    new = {"Batch": ["unseen"]}
    table = res.get_prediction(new, weights=2).summary_frame(0.1)
    assert_allclose(table[CI], limits(1 / 30 + 1 / 5, -1 / 5), rtol=1e-5)
    assert_allclose(table[PI], limits(1 / 30 + 1 / 5, 1 / 2 - 1 / 5), rtol=1e-5)
    for which in ("marginal", "fixed"):
        assert_allclose(res.get_prediction(new, which).summary_frame(0.1)[CI], limits(1 / 30, 0))


def test_without_groups_intervals_are_those_of_least_squares():
    ours = glmm("Reaction ~ Days", SLEEP).fit(reml=True).get_prediction().summary_frame()
    theirs = smf.ols("Reaction ~ Days", SLEEP).fit().get_prediction().summary_frame()
    assert_allclose(ours, theirs, rtol=1e-6)


def test_a_marginal_probabilitys_error_allows_for_the_variance(herds):
    def marginal(params):
        return stats.norm.expect(lambda z: special.expit(params[0] + params[1] + params[-1] * z))

    gradient = optimize.approx_fprime(herds.params.to_numpy(), marginal, 1e-6)
    error = herds.get_prediction({"period": [2]}, "marginal").se
    assert_allclose(error**2, gradient @ herds.cov_params() @ gradient, rtol=1e-4)


@pytest.mark.parametrize(("family", "link"), FAMILIES)
def test_every_kind_of_prediction_lies_in_its_interval(family, link):
    _, res = of_family(family, link, sd=0.15)
    new = pd.DataFrame({"x": [0.5, 0.5, np.nan], "g": [3, 99, 3]}, list("abc"))
    for which in ("mean", "marginal", "fixed", "linear"):
        table = res.get_prediction(new, which).summary_frame()
        assert_allclose(table.predicted, res.predict(new, which))
        assert table.predicted[:2].between(table.ci_lower[:2], table.ci_upper[:2]).all()
        assert table.loc["c"].isna().all()
    assert table.se["b"] > table.se["a"]


def test_after_bootstrap_predictions_use_its_errors(herds, penalized):
    for res, new in ((herds, {"period": [1]}), (penalized, {"x1": [0], "x2": [0], "x3": [0]})):
        resampled = res.bootstrap(8, rng=0, n_jobs=1)
        table = resampled.get_prediction(new, "fixed").summary_frame()
        assert_allclose(table[CI], special.expit(resampled.conf_int().iloc[:1]))


@pytest.mark.parametrize(("family", "link"), FAMILIES)
def test_residuals_are_those_of_statsmodels_families(family, link):
    t, res = of_family(family, link)
    theirs = {
        "binomial": families.Binomial(),
        "poisson": families.Poisson(),
        "negativebinomial": families.NegativeBinomial(alpha=res.params.get("alpha", 1.0)),
        "gamma": families.Gamma(families.links.Log()),
        "gaussian": families.Gaussian(),
    }[family]
    mean = res.fittedvalues
    assert_allclose(res.resid_pearson, (t.y - mean) * np.sqrt(t.w / theirs.variance(mean)))
    assert_allclose(res.resid_deviance, theirs.resid_dev(t.y, mean, t.w), atol=1e-6)
    plotted = res.plot_diagnostics().axes[1].lines[0].get_ydata()
    assert stats.kstest(plotted, "norm").statistic < 0.08


def test_simulations_have_the_fitted_moments(sleep, herds):
    draws, Z = sleep.simulate(4000, rng=0), np.c_[np.ones(10), np.arange(10)]
    expected = Z @ sleep.cov_re["Subject"].to_numpy() @ Z.T + sleep.scale * np.eye(10)
    by_subject = (draws.to_numpy() - sleep.predict(which="fixed").to_numpy()[:, None]).T
    by_subject = by_subject.reshape(-1, 10)
    assert_allclose(by_subject.T @ by_subject / len(by_subject), expected, rtol=0.04)
    for conditional, which in ((True, "mean"), (False, "marginal")):
        counts = herds.simulate(4000, 1, conditional=conditional)
        assert_allclose(counts.mean(axis=1) / CBPP["size"], herds.predict(which=which), atol=0.015)


def test_frequencies_act_as_repeated_rows():
    t = SLEEP.assign(n=np.arange(180) % 3)
    one = glmm("Reaction ~ Days + (1 | Subject)", t, freq_weights="n").fit()
    other = glmm("Reaction ~ Days + (1 | Subject)", t.loc[t.index.repeat(t.n)]).fit()
    assert_allclose(one.r_squared, other.r_squared)
    assert_allclose(*(r.get_prediction(t).summary_frame() for r in (one, other)), rtol=1e-5)
    pd.testing.assert_frame_equal(one.simulate(2, 0), other.simulate(2, 0))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . - nitro", "yield_ ~ Variety + offset(o) + (1 | Block/Variety)"),
        ("~ . - (1|Variety:Block) - offset(o)", "yield_ ~ nitro + Variety + (1 | Block)"),
        ("log(.) ~ . - (1 | Block/Variety) - 1", "log(yield_) ~ 0 + nitro + Variety + offset(o)"),
        (". ~ . + (1 | Block)", "yield_ ~ nitro + Variety + offset(o) + (1 | Block/Variety)"),
        (". ~ nitro + (1 | Block)", "yield_ ~ nitro + (1 | Block)"),
    ],
)
def test_update_reads_rs_notation(change, expected):
    t = r_data("nlme", "Oats").rename(columns={"yield": "yield_"}).assign(o=0.1)
    old = glmm("yield_ ~ nitro + Variety + offset(o) + (1 | Block/Variety)", t).fit(reml=True)
    new = old.update(change)
    assert new.model.formula == expected
    assert new.llf == pytest.approx(glmm(expected, t).fit(reml=True).llf)


def test_update_keeps_the_method_unless_told_otherwise(herds, penalized):
    exact = herds.update(n_quad=9)
    assert (exact.n_quad, exact.update(". ~ . + size").n_quad) == (9, 9)
    at = penalized.update(lam=(0.05, 0.05), penalty="lasso").update(". ~ . + x4")
    assert (at.lam, at.model.penalty, "x4" in at.params) == ((0.05, 0.05), "lasso", True)
    with pytest.raises(PatsyError, match=r"no term \(1 \| period\)"):
        herds.update(". ~ . - (1 | period)")
    with pytest.raises(PatsyError, match="by itself"):
        herds.update(". ~ . + (size + (1 | period))")


def test_a_variance_is_tested_against_a_mixture(sleep):
    forms = ["", "+ (1 | Subject)", "+ (Days || Subject)", "+ (Days | Subject)"]
    fits = [sleep.update(f". ~ Days {bars}", reml=False) for bars in forms]
    table = compare(*fits)
    assert_allclose(table.chi2[2:], LME4["likelihood_ratios"], atol=1e-3)
    assert_allclose(table.pvalue[1:], stats.chi2.sf(table.chi2[1:], 1) * [0.5, 0.5, 1])
    both = compare(fits[3], fits[1]).iloc[1]
    assert both.pvalue == pytest.approx(stats.chi2.sf(both.chi2, [1, 2]).mean(), abs=0)
    assert "upper bound" in compare(fits[0], fits[3]).note.iloc[1]
    _, counts = of_family("negativebinomial", "log")
    assert "mixture" in compare(counts.update(family="poisson"), counts).note.iloc[1]


def test_reml_fits_with_other_fixed_effects_are_refitted(sleep):
    assert set(compare(sleep.update(". ~ Days + (1 | Subject)"), sleep).method) == {"REML"}
    table = compare(sleep.update(". ~ . - Days"), sleep)
    assert set(table.method) == {"refitted by ML"}
    assert table.llf.iloc[1] == pytest.approx(cases("lme4")["sleepstudy_corr_ml"]["loglik"])
    rescaled = compare(sleep.update(". ~ . - Days + I(Days / 7)"), sleep)
    assert rescaled.llf.iloc[0] == pytest.approx(rescaled.llf.iloc[1])


def test_compare_gives_no_invalid_test(sleep, herds, penalized):
    others = {
        "not nested": (herds, herds.update(". ~ . + size", family="binomial", link="probit")),
        "n_quad": (herds.update(n_quad=1), herds.update(". ~ . + size", n_quad=9)),
        "penalized": (penalized, penalized.update(". ~ . + x4")),
        "nested": (sleep.update(". ~ Days + (1 | Days)"), sleep),
    }
    for reason, fits in others.items():
        row = compare(*fits).iloc[1]
        assert reason in row.note
        assert np.isnan(row.pvalue)
    shuffled = herds.update(". ~ . + size", data=CBPP.sample(frac=1, random_state=0))
    assert compare(herds, shuffled).df.iloc[1] == 1
    with pytest.raises(ValueError, match="different rows"):
        compare(sleep.update(data=SLEEP[1:]), sleep.update(data=SLEEP[:-1]))
    with pytest.raises(ValueError, match="different responses"):
        compare(sleep, sleep.update("log(.) ~ ."))


def test_profile_limits_are_lme4s(sleep):
    limits = sleep.update(reml=False).profile_conf_int(n_jobs=1)
    assert_allclose(limits, [*LME4["profile_limits"].values()], rtol=1e-4)
    assert list(limits.index[2:]) == list(sleep.variance_components().index)


def test_profile_limits_of_a_balanced_design_are_exact():
    # lme4 interpolates its profile, and prints 12.1985 and 84.0631.
    batches = DYE.groupby("Batch").Yield
    between, within = 25 * batches.mean().var(), 24 * batches.var().mean()

    def profile(sd):
        def deviance(noise):
            mean = noise + 5 * sd**2
            return 6 * np.log(mean) + between / mean + 24 * np.log(noise) + within / noise

        return optimize.minimize_scalar(deviance, bounds=(100, 10_000)).fun

    limits = glmm("Yield ~ (1 | Batch)", DYE).fit(reml=False).profile_conf_int().iloc[1]
    best = profile(np.sqrt((between / 6 - within / 24) / 5))
    assert_allclose([profile(sd) - best for sd in limits], stats.chi2.isf(0.05, 1), rtol=1e-5)


def test_profile_limits_do_not_depend_on_units_or_origin(sleep):
    names = ["Days", "sd(Days | Subject)", "sd(Residual)"]
    expected = sleep.profile_conf_int(names=names)
    for days, unit in ((SLEEP.Days + 2000, 1), (SLEEP.Days * 1e6, 1e-6)):
        limits = sleep.update(data=SLEEP.assign(Days=days)).profile_conf_int(names=names)
        assert_allclose(limits, expected.to_numpy() * [[unit], [unit], [1]], rtol=1e-4)


@pytest.mark.parametrize("case", ["zero variance", "quadrature", "alpha"])
def test_the_likelihood_falls_by_the_critical_value_at_each_limit(case):
    res = {
        "zero variance": lambda: glmm("Yield ~ (1 | Batch)", r_data("lme4", "Dyestuff2")).fit(
            reml=False
        ),
        "quadrature": lambda: glmm(HERDS, CBPP).fit(n_quad=7),
        "alpha": lambda: of_family("negativebinomial", "log", n=150)[1].update(n_quad=1),
    }[case]()
    limits = res.profile_conf_int(0.1)
    if case == "zero variance":
        assert limits.loc["sd(Intercept | Batch)", 0] == 0
    for j in (0, len(limits) - 2, len(limits) - 1):
        for value in filter(None, limits.iloc[j]):

            def fall(others, j=j, value=value):
                return res.llf - res.model.loglike(np.insert(others, j, value))

            start = np.delete(res.params.to_numpy(), j) + 0.1
            best = optimize.minimize(fall, start, method="Nelder-Mead")
            assert 2 * best.fun == pytest.approx(stats.chi2.isf(0.1, 1), abs=2e-3)


def test_bootstrap_limits_of_variances_and_correlations(sleep):
    resampled = sleep.bootstrap(40, rng=0, n_jobs=1)
    table = resampled.variance_components(0.1)
    assert_allclose(table.estimate, [24.741, 5.922, 0.066, 25.592], atol=1e-3)
    along, across = resampled.replicates.iloc[:, 3:5].T.to_numpy()
    assert_allclose(table[CI].iloc[2], np.quantile(along / np.hypot(along, across), [0.05, 0.95]))
    flat = glmm("Yield ~ (1 | Batch)", r_data("lme4", "Dyestuff2")).fit()
    lower, upper = flat.bootstrap(40, rng=0, n_jobs=1).variance_components()[CI].iloc[0]
    assert lower == 0 < upper


def test_shares_of_variance_worked_by_hand(sleep, herds):
    (a, b), (_, c) = sleep.cov_re["Subject"].to_numpy()
    fixed, between = (sleep.params.Days * SLEEP.Days).var(), a + 2 * b * 4.5 + c * 28.5
    total = fixed + between + sleep.scale
    assert_allclose(sleep.r_squared, [fixed / total, (fixed + between) / total])
    assert_allclose(sleep.icc, between / (between + sleep.scale))
    between = herds.params.iloc[-1] ** 2
    assert_allclose(herds.icc, between / (between + np.pi**2 / 3))
    ticks = r_data("lme4", "grouseticks")
    res = glmm("TICKS ~ (1 | BROOD) + (1 | INDEX)", ticks, family="poisson").fit()
    brood, row = (res.cov_re[name].iloc[0, 0] for name in ("BROOD", "INDEX"))
    expected = brood / (brood + row + np.log1p(1 / ticks.TICKS.mean()))
    assert res.icc.to_dict() == pytest.approx({"BROOD": expected})


def test_every_factor_is_drawn_with_its_intervals():
    res = glmm("diameter ~ (1 | plate) + (1 | sample)", r_data("lme4", "Penicillin")).fit()
    for ax, factor in zip(res.plot_random_effects().axes, ("plate", "sample"), strict=True):
        levels = [label.get_text() for label in ax.get_yticklabels()]
        ends = np.array(ax.containers[0].lines[2][0].get_segments())[:, :, 0]
        mode, error = (t[factor].loc[levels] for t in (res.random_effects, res.random_effects_se))
        assert_allclose(ends, np.hstack(stats.norm.interval(0.95, mode, error)))


def test_the_diagnostics_of_a_regression_show_studentised_residuals():
    ax = pyplot.subplots()[1]
    assert glmm("Reaction ~ Days", SLEEP).fit(reml=True).plot_diagnostics(ax) is ax.figure
    influence = smf.ols("Reaction ~ Days", SLEEP).fit().get_influence()
    assert_allclose(ax.lines[0].get_ydata(), influence.resid_studentized_internal)


def test_an_effect_estimated_at_exactly_zero_keeps_its_error_in_predictions():
    table = pd.DataFrame({"g": np.repeat(range(10), 8), "x": [0, 0, 1, 1] * 20, "y": [0, 1] * 40})
    res = glmm("y ~ x + (1 | g)", table, family="binomial").fit()
    errors = res.get_prediction(pd.DataFrame({"x": [0, 1]}), "fixed").summary_frame()["se"]
    assert_allclose(errors, np.sqrt(0.5 * 0.5 / 40), rtol=1e-6)  # a proportion of 40 in each arm

"""Ordinary but awkward data, under every solver and family of `GLMM`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.sm_exceptions import (
    CollinearityWarning,
    ConvergenceWarning,
    PerfectSeparationWarning,
)

import hetglmm

CROSSED = "(1 | site) + (1 | rater)"
# The response, the bars, and the arguments of from_formula and of fit.
MODELS = {
    "slopes": ("event", "(x | site)", {}, {}),
    "quadrature": ("event", "(1 | site)", {"family": "binomial", "link": "probit"}, {"n_quad": 7}),
    "crossed": ("event", CROSSED, {}, {}),
    "counts": ("count", CROSSED, {"family": "negativebinomial"}, {}),
    "gamma": ("cost", "(x || site)", {"family": "gamma", "link": "log"}, {}),
    "linear": ("score", "(x | site)", {}, {}),
    "reml": ("score", "(x | site) + (1 | rater)", {}, {"reml": True}),
}
every_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(3), 720
    site, rater, x = np.arange(n) % 18, rng.integers(0, 11, n), rng.normal(size=n)
    eta = 0.4 * x + rng.normal(0, 0.7, 18)[site] + rng.normal(0, 0.5, 18)[site] * x
    eta += rng.normal(0, 0.5, 11)[rater]
    columns = {"site": site, "rater": rater, "x": x, "z": rng.normal(size=n)}
    return pd.DataFrame(columns).assign(
        event=1 * (rng.random(n) < expit(eta)),
        count=rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
        cost=rng.gamma(4, np.exp(eta) / 4),
        score=eta + rng.normal(size=n),
    )


def fit(kind, table, fixed="x + z", **more):
    response, bars, settings, method = MODELS[kind]
    return hetglmm.glmm(f"{response} ~ {fixed} + {bars}", table, **settings, **more).fit(**method)


@every_model
def test_large_units_and_calendar_years_change_nothing(kind, data):
    plain, res = fit(kind, data), fit(kind, data.assign(x=1e6 * data.x, z=data.z + 2015))
    # The restricted likelihood integrates over the coefficients, in their own units.
    assert res.llf + np.log(1e6) * res.reml == pytest.approx(plain.llf, abs=1e-6)
    assert res.converged
    assert_allclose(res.fittedvalues, plain.fittedvalues, rtol=1e-4, atol=1e-5)
    assert_allclose(res.pvalues[["x", "z"]], plain.pvalues[["x", "z"]], rtol=1e-3)


@every_model
def test_constant_and_collinear_columns_are_named_and_left_out(kind, data):
    padded = data.assign(five=5.0, total=data.x + data.z)
    with pytest.warns(CollinearityWarning, match="five.*total"):
        res = fit(kind, padded, "x + z + five + total")
    assert_allclose(res.params, fit(kind, data).params)
    assert any("total" in note for note in res.summary().notes)
    assert_allclose(res.predict(padded), res.fittedvalues)


@every_model
def test_frequency_weights_are_repeated_rows(kind, data):
    times = np.resize([0, 1, 3, 1, 2], len(data)) * (data.site != 4)
    res, repeated = (
        fit(kind, data, freq_weights=times),
        fit(kind, data.loc[data.index.repeat(times)]),
    )
    assert_allclose([res.llf, res.bic, res.nobs], [repeated.llf, repeated.bic, repeated.nobs])
    assert_allclose(res.summary_frame(), repeated.summary_frame(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("bars", ["(x | site)", CROSSED])
@pytest.mark.parametrize(("response", "family"), [("event", "Binomial"), ("count", "Poisson")])
def test_identical_groups_give_the_glm_and_a_singular_fit(response, family, bars, data):
    copies = pd.concat([data[:40].assign(site=k % 5, rater=k // 5) for k in range(20)])
    res = hetglmm.glmm(f"{response} ~ x + {bars}", copies, family=family.lower()).fit()
    glm = smf.glm(f"{response} ~ x", copies, family=getattr(sm.families, family)()).fit()
    assert res.converged
    assert res.is_singular
    assert not any(covariance.to_numpy().any() for covariance in res.cov_re.values())
    assert_allclose([res.fe_params, res.bse_fe], [glm.params, glm.bse], rtol=1e-5)
    joint = "Intercept = 0, x = 0"
    expected = glm.wald_test(joint, scalar=True).statistic
    assert res.wald_test(joint, use_f=False).statistic == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", ["slopes", "quadrature", "crossed"])
def test_complete_separation_names_the_term(kind, data):
    with pytest.warns(ConvergenceWarning), pytest.warns(PerfectSeparationWarning, match=r"\bz\b"):
        res = fit(kind, data.assign(event=1 * (data.z > 0.3)))
    assert not res.converged


@every_model
def test_a_group_with_one_row_or_one_outcome_fits(kind, data):
    table = data.assign(site=data.site.mask(data.index == 0, 99))
    table.loc[table.site == 5, ["event", "count"]] = 0
    res = fit(kind, table)
    assert res.converged
    assert np.isfinite(res.random_effects["site"].loc[[5, 99]].to_numpy()).all()


@pytest.mark.parametrize(
    ("formula", "change", "family", "message"),
    [
        (f"event ~ x + {CROSSED}", {"rater": "Ann"}, None, "'rater' has one level"),
        (f"score ~ x + {CROSSED}", {"rater": range(720)}, None, "'rater' have one row each"),
        ("score ~ x + (1 | site/id)", {"id": range(720)}, None, "'id:site' have one row each"),
        ("count ~ x + (1 | site)", {"count": np.arange(720) - 1}, "poisson", "'count'.*counts"),
        ("cost ~ x + (1 | site)", {}, "negativebinomial", "'cost'.*counts"),
        ("score ~ x + (1 | site)", {}, "gamma", "'score'"),
        ("I(count / 100) ~ x + (1 | site)", {}, "binomial", "cbind"),
        ("cbind(count, 2 - count) ~ x + (1 | site)", {}, None, "2 - count"),
        ("cbind(cost, count) ~ x + (1 | site)", {}, None, "cost"),
    ],
)
def test_impossible_groups_and_responses_are_named(formula, change, family, message, data):
    with pytest.raises(ValueError, match=message):
        hetglmm.glmm(formula, data.assign(**change), family=family).fit()


def test_a_random_slope_needs_no_fixed_effect(data):
    res = hetglmm.glmm("score ~ 1 + (x | site)", data).fit(reml=False)
    peer = smf.mixedlm("score ~ 1", data, groups="site", re_formula="~x").fit(reml=False, gtol=1e-8)
    assert list(res.fe_params.index) == ["Intercept"]
    assert res.llf == pytest.approx(peer.llf, abs=1e-4)
    assert_allclose(res.cov_re["site"], peer.cov_re, rtol=5e-3, atol=1e-4)


def test_a_double_bar_gives_each_column_of_a_categorical_a_variance(data):
    table = data.assign(dose=pd.cut(data.x, [-9, -0.5, 0.5, 9], labels=["low", "mid", "top"]))
    table = table.assign(mid=1.0 * (table.dose == "mid"), top=1.0 * (table.dose == "top"))
    res = hetglmm.glmm("score ~ dose + (dose || site)", table).fit()
    bars = "(1 | site) + (0 + mid | site) + (0 + top | site)"
    assert_allclose(res.params, hetglmm.glmm(f"score ~ dose + {bars}", table).fit().params)
    assert len(res.params) == 3 + 3 + 1


def test_offsets_of_new_rows_count_under_crossed_factors(data):
    table = data.assign(years=np.resize([1.0, 2.0, 5.0], len(data)))
    res = hetglmm.glmm(f"count ~ offset(log(years)) + {CROSSED}", table, family="poisson").fit()
    for which in ("mean", "marginal", "fixed"):
        tripled = res.predict(table.assign(years=3 * table.years), which)
        assert_allclose(tripled, 3 * res.predict(which=which), rtol=1e-6)


def test_inner_labels_that_recur_in_other_outer_groups_are_distinct_levels(data):
    table = data.assign(region=data.site // 3, clinic=data.site % 3)
    res = hetglmm.glmm("event ~ x + (1 | region/clinic)", table).fit()
    unique = hetglmm.glmm("event ~ x + (1 | site) + (1 | region)", table).fit()
    assert len(res.random_effects["clinic:region"]) == 18
    assert_allclose(res.params, unique.params, atol=1e-6)
    assert_allclose(res.predict(table[::-1]), unique.predict(table[::-1]), rtol=1e-6)


def test_each_row_uses_the_levels_it_shares_with_the_fit_and_averages_over_the_others(data):
    res = hetglmm.glmm(f"count ~ x + {CROSSED}", data, family="poisson").fit()
    new = pd.DataFrame({"x": 1.0, "site": [2, 2, 77, 77], "rater": [3, 77, 3, 77]})
    site, rater = (res.random_effects[name].Intercept for name in ("site", "rater"))
    half = {name: covariance.iloc[0, 0] / 2 for name, covariance in res.cov_re.items()}
    shifts = np.add.outer([site[2], half["site"]], [rater[3], half["rater"]]).ravel()
    assert_allclose(res.predict(new), np.exp(res.fe_params.sum() + shifts), rtol=1e-6)


def test_prior_weights_divide_the_residual_variance(data):
    table = data.assign(w=np.resize([0.5, 1.0, 4.0], len(data)))
    scaled = table.assign(**{c: table[c] * table.w**0.5 for c in ("score", "x")}, one=table.w**0.5)
    res = hetglmm.glmm(f"score ~ x + {CROSSED}", table, weights="w").fit(reml=True)
    by_hand = "score ~ 0 + one + x + (0 + one | site) + (0 + one | rater)"
    expected = hetglmm.glmm(by_hand, scaled).fit(reml=True)
    assert_allclose(res.params, expected.params, rtol=1e-5)
    assert res.llf == pytest.approx(expected.llf + np.log(table.w).sum() / 2, abs=1e-6)

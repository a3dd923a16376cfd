"""Intervals for predictions, and compare, update and simulate."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from statsmodels.duration.survfunc import SurvfuncRight
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from curetree import MixtureCure, compare, mixture_cure
from curetree.datasets import load_bmt, simulate

BMT = load_bmt()
PATIENT = {"age": 40, "mtx": 1, "fab": 1}


def fit(right, table=BMT, **keywords):
    return mixture_cure(f"Surv(t, d) ~ {right}", table, **keywords).fit()


@pytest.fixture(scope="module")
def res():
    return fit("age + fab | mtx", tail="zero")


def test_the_cure_interval_is_walds_on_the_log_odds(res):
    test = res.t_test([[1, 40, 1, 0]])
    row = res.get_prediction(PATIENT).summary_frame(alpha=0.1).iloc[0]
    assert_allclose(row[["ci_upper", "ci_lower"]], expit(-test.conf_int(0.1)[0]), rtol=1e-6)
    assert_allclose(row.se, test.sd * row.predicted * (1 - row.predicted), rtol=1e-6)


def dense_errors(table, res, quantities):
    """The delta method on the full likelihood, with a parameter for every jump."""
    t, d, x = table.time.to_numpy(), table.event.to_numpy(), table.z1.to_numpy()
    steps, centre = np.sort(t[d == 1]), x[d == 1].mean()

    def cumhaz(theta, x, t):
        baseline = np.append(0, np.exp(theta[3:]).cumsum())[steps.searchsorted(t, "right")]
        stretch = np.where(t > steps[-1], np.inf, 1.0)
        if res.tail == "power":
            stretch = np.maximum(t / steps[-1], 1.0) ** res.tail_power
        return np.exp(theta[2] * (x - centre)) * baseline * stretch

    def loglike(theta):
        uncured = expit(theta[0] + theta[1] * x)
        lasting = uncured * np.exp(-cumhaz(theta, x, t))
        return np.log(np.where(d, lasting, 1 - uncured + lasting)).sum() + theta[3:].sum()

    hazard = -np.log(res.predict({"z1": centre}, "latency", steps).to_numpy()[0])
    theta = np.append(res.params, np.log(np.diff(hazard, prepend=0)))
    covariance = np.linalg.inv(-approx_hess(theta, loglike))
    gradient = approx_fprime(theta, lambda theta: quantities(theta, cumhaz), centered=True)
    return np.sqrt(np.diag(gradient @ covariance @ gradient.T))


@pytest.mark.parametrize("tail", ["zero", "power"])
def test_errors_of_curves_match_the_full_information(tail):
    table = simulate(3, 50, rng=1)
    res = mixture_cure("Surv(time, event) ~ z1 | z1", table, tail=tail).fit()
    times, given, patient = np.array([0.3, 2.0, 50.0]), 0.1, {"z1": 0.4}

    def quantities(theta, cumhaz):
        uncured = expit(theta[0] + theta[1] * 0.4)
        latency = np.exp(-cumhaz(theta, 0.4, np.append(given, times)))
        lasting = 1 - uncured + uncured * latency
        return np.r_[lasting[1:], lasting[1:] / lasting[0], latency[1:], (1 - uncured) / lasting[0]]

    requests = [("survival", times), ("survival", times, given), ("latency", times)]
    requests.append(("cure", None, given))
    errors = [np.ravel(res.get_prediction(patient, *request).se) for request in requests]
    expected = dense_errors(table, res, quantities)
    expected[expected == 0] = np.nan  # what the zero tail alone decides
    assert_allclose(np.concatenate(errors), expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("resampled", [False, True])
def test_the_frame_of_curves_follows_the_callers_rows_and_times(res, resampled):
    res = res.bootstrap(20, rng=0) if resampled else res
    table, times = BMT.loc[[7, 3, 5]].assign(age=[30, np.nan, 50]), [365, 0, 9000]
    frame = res.get_prediction(table, "survival", times).summary_frame()
    assert list(frame.index) == [(row, time) for row in (7, 3, 5) for time in times]
    assert_allclose(frame.predicted, np.ravel(res.predict(table, "survival", times)))
    assert frame.loc[3].isna().all(axis=None)
    assert list(frame.loc[(7, 0)]) == [1, 0, 1, 1]
    assert frame.loc[(5, 365)][["ci_lower", "predicted", "ci_upper"]].diff()[1:].gt(0).all()
    assert res.get_prediction(table[:0], "cumhaz", times).summary_frame().shape == (0, 4)
    assumed = res.get_prediction(PATIENT, given=9000).summary_frame().iloc[0]
    assert assumed.predicted == 1 and assumed[1:].isna().all()


def test_resamples_predict_as_their_coefficients_say_and_hold_no_rows():
    formula = "Surv(time // 1, event) ~ z1 | cox(z2, ties='breslow')"
    res = mixture_cure(formula, simulate(1, 3000, rng=0)).fit()
    boot = res.bootstrap(10, rng=0)
    cure = expit(-boot.replicates.iloc[:, :2] @ [1, 0.3])
    assert_allclose(boot.get_prediction({"z1": 0.3}).se, cure.std())
    copied = pickle.loads(pickle.dumps(boot))
    assert_allclose(copied.get_prediction({"z1": 0.3}).se, cure.std())
    assert len(pickle.dumps(boot)) - len(pickle.dumps(res)) < 10 * 3000


def test_a_subgroup_with_no_events_is_stated_and_spoils_only_its_own_intervals():
    table = BMT.assign(spared=(BMT.d == 0) & (BMT.index % 4 == 0))
    with pytest.warns(PerfectSeparationWarning, match="spared"):
        res = fit("spared + age | mtx", table)
    assert np.isfinite(res.params).all()
    assert "no finite estimate of incidence:spared" in res.summary().as_text()
    frame = res.get_prediction({"spared": [True, False], "age": [30, 30]}).summary_frame()
    assert frame.predicted[0] == pytest.approx(1) and frame.iloc[0, 1:].isna().all()
    assert 0 < frame.se[1] < 0.1
    boot = res.bootstrap(20, rng=0)
    assert list(boot.bse.isna()) == [False, True, False, False]
    frame = boot.get_prediction({"spared": [True, False], "age": [30, 30]}).summary_frame()
    assert list(frame.ci_lower.isna()) == [True, False]


@pytest.mark.parametrize(
    "right", ["spline(age) | mtx", "logit(age, fab, penalty='lasso') | mtx", "age | aft(mtx)"]
)
def test_fits_without_an_information_have_bootstrap_errors_only(right):
    res = fit(right)
    assert res.bse.isna().all() and np.isnan(res.cure_fraction_se)
    assert res.get_prediction(PATIENT).se.isna().all()
    assert "bootstrap()" in res.summary().as_text()
    boot = res.bootstrap(4, rng=0)
    assert boot.bse["latency:mtx"] > 0 and (boot.get_prediction(PATIENT).se > 0).all()


def test_a_parametric_summary_shows_the_baselines_parameters():
    res = fit("probit(age) | weibull(mtx)")
    assert list(res.summary_frame().index) == list(res.params.index)
    text = res.summary().as_text()
    assert "log_shape" in text and "odds ratio" not in text


def test_bootstrap_limits_reach_students_about_the_estimate():
    table = simulate(2, 200, rng=0).assign(site=["rare"] + ["a", "b"] * 99 + ["a"])
    res = mixture_cure("Surv(time, event) ~ tree(z1, z2, site) | z1", table).fit()
    boot, multiplier = res.bootstrap(12, rng=0), stats.t.ppf(0.975, 11)
    margin = multiplier * boot.replicates["latency:z1"].std()
    lower, upper = boot.conf_int().iloc[-1] - res.params.iloc[-1]
    assert lower <= -margin + 1e-12 and upper >= margin - 1e-12
    regression = fit("age | mtx", tail="zero").bootstrap(12, rng=0)
    assert_allclose(regression.conf_int()[1], regression.params + multiplier * regression.bse)
    frame = boot.get_prediction(table).summary_frame()  # some resamples lack the rare site
    assert (frame.ci_lower < frame.ci_upper).all()
    assert frame.min(axis=None) >= 0 and frame.max(axis=None) <= 1


def test_compare_tests_nested_regressions_in_either_order(res):
    small = fit("I(2 * age + 1) | 1", BMT[::-1])
    table = compare(small, res, small)
    assert_allclose(table.aic, [small.aic, res.aic, small.aic])
    assert_allclose(table.pvalue[1:], stats.chi2.sf(2 * (res.llf - small.llf), 2))


@pytest.mark.parametrize(
    ("right", "reason"),
    [
        ("donor_age | mtx", "not nested"),
        ("age | fab", "not nested"),
        ("probit(age) | mtx", "not nested"),
        ("tree(age) | 1", "the data chose"),
        ("fab + age | mtx", "the same model"),
    ],
)
def test_compare_says_why_there_is_no_test(res, right, reason):
    last = compare(res, fit(right, tail="zero")).iloc[-1]
    assert np.isnan(last.pvalue) and reason in last.note


@pytest.mark.parametrize(
    ("right", "keywords", "message"),
    [
        ("age | mtx", {"table": BMT[1:]}, "different rows"),
        ("age | mtx", {"table": BMT.assign(t=BMT.t + 1)}, "different times"),
        ("age | mtx", {"tail": "power"}, "different tails"),
        ("age | cox(mtx, ties='breslow')", {}, "ties or strata"),
        ("age | cox(strata(mtx))", {}, "ties or strata"),
        ("age | weibull(mtx)", {}, "densities"),
    ],
)
def test_compare_refuses_unlike_likelihoods(res, right, keywords, message):
    with pytest.raises(ValueError, match=message):
        compare(res, fit(right, **keywords))


@pytest.mark.parametrize(
    ("old", "change", "new"),
    [
        ("age | mtx", ". ~ . + fab | .", "logit(age + fab) | cox(mtx)"),
        ("age | mtx", "~ . + I(fab * 0.5)", "logit(age + I(fab * 0.5)) | cox(mtx + I(fab * 0.5))"),
        ("age + fab | age", ". ~ . - age", "logit(fab) | cox(1)"),
        ("1 | mtx", ". ~ . + age | . * fab", "logit(age) | cox(mtx + fab + mtx:fab)"),
        ("1 | strata(fab)", ". ~ . | . + age", "logit(1) | cox(strata(fab) + age)"),
        ("1 | age + strata(fab)", ". ~ . - strata(fab)", "logit(1) | cox(age)"),
        ("0 + C(fab) | 1", ". ~ . + age | .", "logit(0 + C(fab) + age) | cox(1)"),
        ("age | cox(mtx, ties='efron')", ". ~ tree(.) | fab", "tree(age) | cox(fab, ties='efron')"),
    ],
)
def test_update_reads_dots_as_r_does(old, change, new):
    assert fit(old).update(change).model.formula == f"Surv(t, d) ~ {new}"


def test_update_keeps_the_rows_and_values_of_the_first_fit():
    table, score, counts = BMT.copy(), BMT.age.to_numpy(copy=True), np.arange(137) % 3
    keywords = {"subset": table.age > 15, "freq_weights": counts, "tail": "power"}
    res = mixture_cure("Surv(t, d) ~ score | 1", table, **keywords).fit()
    expected = fit("age + fab | mtx", **keywords)
    table.loc[:50, ["fab", "t"]], score[:50], counts[:50] = 1, 1, 1
    treated = BMT.mtx  # noqa: F841
    assert_allclose(res.update(". ~ . + fab | treated").params, expected.params)


def test_pickles_leave_out_the_columns_that_only_update_needs():
    saved = pickle.dumps(fit("age | mtx", BMT.assign(name="confidential")))
    assert b"confidential" not in saved
    with pytest.raises(ValueError, match="do not keep the table"):
        pickle.loads(saved).update(". ~ . + fab")
    with pytest.raises(ValueError, match="built by from_formula"):
        MixtureCure(BMT.t, status=BMT.d).fit().update(". ~ . + fab")


@pytest.mark.parametrize("latency", ["cox", "weibull"])
def test_simulated_patients_follow_the_fit_and_are_censored_like_the_data(latency):
    table = simulate(1, 500, rng=0)
    res = mixture_cure(f"Surv(time, event) ~ z1 + z2 | {latency}(z1, z2)", table).fit()
    drawn = res.simulate(40, rng=0)
    pd.testing.assert_frame_equal(drawn.loc[0], res.simulate(1, rng=0).loc[0])
    assert drawn.loc[0].index.equals(table.index) and not drawn.event[drawn.cured].any()
    cured = drawn.cured.groupby(level=1).mean()
    assert np.abs(cured - res.predict()).mean() < 0.05
    times = [0.1, 1, 5]

    def kaplan_meier(time, event):
        curve = SurvfuncRight(time, event)
        return np.interp(times, curve.surv_times, curve.surv_prob)

    expected = res.predict(None, "survival", times).mean()
    assert_allclose(kaplan_meier(drawn.time, drawn.event), expected, atol=0.015)
    censoring = kaplan_meier(table.time, 1 - table.event)
    assert_allclose(kaplan_meier(drawn.time, 1 - drawn.event), censoring, atol=0.02)

"""Marginal means and their contrasts, against predictions, closed forms and the bootstrap."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

import curetree
from curetree import mixture_cure
from curetree.datasets import load_colon, simulate_centres

COLON = load_colon().assign(years=lambda table: table.time / 365.25)
ARMS = ["Obs", "Lev", "Lev+5FU"]


def fit(right, table=COLON, **options):
    options = {"tail": "zero", **options} if "cox" in right else options
    return mixture_cure(f"Surv(years, status) ~ {right}", table, **options).fit()


@pytest.fixture(scope="module", params=["cox(rx, node4, strata(sex))", "lognormal(rx, node4)"])
def res(request):
    return fit(f"rx + node4 + age + sex | {request.param}")


def trial(n=200, effect=0.5, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"arm": np.arange(n) % 2, "x": rng.normal(size=n)})
    uncured = rng.random(n) < expit(0.3 + 1.5 * table.x - effect * table.arm)
    onset = np.where(uncured, rng.exponential(size=n), np.inf)
    return table.assign(years=onset.clip(max=12), status=onset < 12)


@pytest.mark.parametrize("which", ["cure", "uncured", "survival", "latency", "rmst"])
def test_a_mean_is_that_of_the_subgroups_predictions_under_the_level(res, which):
    times = None if "cure" in which else [4, 1.5]
    found = res.marginal_means("rx", "sex", which, times).summary_frame().estimate
    for arm in ARMS:
        predicted = pd.DataFrame(res.predict(COLON.assign(rx=arm), which, times))
        assert_allclose(found.xs(arm), predicted.groupby(COLON.sex).mean().stack(), rtol=1e-9)
    assert found.index.names == ["rx", "sex", *["time"] * bool(times)]


def test_hazards_are_those_of_the_mean_curve():
    res = fit("rx + age | weibull(node4)")

    def mean(which, times=None):
        return res.marginal_means("rx", which=which, times=times).summary_frame().estimate

    assert_allclose(mean("cumhaz", 2), -np.log(mean("survival", 2)))
    assert_allclose(
        mean("hazard", 2), (mean("cumhaz", 2.001) - mean("cumhaz", 1.999)) / 0.002, 1e-6
    )


def test_with_everyone_followed_to_the_end_the_difference_is_that_of_two_proportions():
    table = trial()
    res = fit("arm | cox(arm)", table)
    cured = 1 - table.groupby("arm").status.mean()
    found = res.marginal_means("arm").contrasts().iloc[0]
    assert_allclose(found.estimate, cured[1] - cured[0])
    assert_allclose(found.std_err, np.sqrt(np.sum(cured * (1 - cured) / 100)), rtol=1e-5)
    assert_allclose(found.ci_upper, found.estimate + 1.959964 * found.std_err)
    ratio = res.marginal_means("arm").contrasts(ratio=True)
    error = np.sqrt(np.sum((1 - cured) / cured / 100))
    assert_allclose(
        ratio.loc["1 / 0", "ci_lower"], cured[1] / cured[0] * np.exp(-1.959964 * error), 1e-5
    )


def test_a_cox_restricted_mean_has_the_error_of_a_mean_of_times():
    table = trial(600)
    res = fit("arm | cox(strata(arm))", table)
    lived = table.years.clip(upper=2).groupby(table.arm)
    found = res.marginal_means("arm", which="rmst", times=2).summary_frame()
    assert_allclose(found.estimate, lived.mean(), rtol=3e-3)
    assert_allclose(found.std_err, lived.sem(), rtol=0.015)
    assert_allclose(res.get_prediction({"arm": [0, 1]}, "rmst", 2).se[2], found.std_err, rtol=1e-4)


def test_the_error_is_the_delta_methods_plus_the_sampling_of_patients():
    res = fit("rx + node4 + age | exponential()")

    def gains(params):
        base = params[0] + params[3] * COLON.node4 + params[4] * COLON.age
        return expit(-base - params[2]) - expit(-base)

    params = res.params.to_numpy()
    slopes = approx_fprime(params, lambda own: gains(own).mean(), centered=True)
    variance = slopes @ res.cov_params() @ slopes
    for data, sampling in (None, gains(params).var(ddof=0) / len(COLON)), (COLON, 0.0):
        found = res.marginal_means("rx", data=data).contrasts().loc["Lev+5FU - Obs"]
        assert_allclose(found.std_err, np.sqrt(variance + sampling), rtol=1e-5)


def test_the_overall_mean_is_the_cure_fraction(res):
    found = res.marginal_means().summary_frame().iloc[0]
    assert_allclose(found.estimate, res.cure_fraction)
    assert_allclose(found.std_err, res.cure_fraction_se, rtol=1e-5)


def test_errors_agree_with_the_resamples(res):
    boot = res.bootstrap(150, rng=0)
    for which, times in ("cure", None), ("survival", 2), ("rmst", 5), ("hazard", 1):
        own, drawn = (one.marginal_means("rx", None, which, times) for one in (res, boot))
        assert "bootstrap" in drawn.cov_type and (drawn.summary_frame().df == 149).all()
        assert_allclose(drawn.summary_frame().std_err, own.summary_frame().std_err, rtol=0.2)
        assert_allclose(drawn.contrasts().std_err, own.contrasts().std_err, rtol=0.2)


def test_short_follow_up_widens_a_difference_in_cure_and_its_test_agrees():
    short = fit("rx + node4 | cox(rx, node4)", tail="auto").marginal_means("rx")
    known = fit("rx + node4 | cox(rx, node4)").marginal_means("rx").contrasts(adjust="none")
    found = short.contrasts(adjust="none")
    assert (found.ci_lower.iloc[1] < known.ci_lower.iloc[1] - 0.03).all()
    at_level = short.contrasts(adjust="none", alpha=found.pvalue.iloc[1])
    assert abs(at_level.ci_lower.iloc[1]) < 2e-3


@pytest.mark.parametrize(
    "incidence", ["tree(x, arm)", "tree(x, arm, splits='hard')", "spline(x, arm)"]
)
def test_a_variable_that_was_dropped_is_no_confident_zero(incidence):
    table = trial()
    res = fit(f"{incidence} | cox()", table)
    assert res.importance()["arm"] < 0.02
    means = res.marginal_means("arm")
    found, known = (
        means.contrasts(),
        fit("x + arm | cox()", table).marginal_means("arm").contrasts(),
    )
    assert_allclose(found.estimate, known.estimate, atol=0.015)
    assert_allclose(found.std_err, known.std_err, rtol=0.1)
    assert "free to drop" in means.notes[0]


def test_a_subgroups_effect_is_its_own_whatever_the_tree_shares():
    table = trial(400).assign(site=np.arange(400) // 200)
    res = fit("tree(site, always='arm', max_leaves=1) | cox()", table)
    cured = 1 - table.groupby(["site", "arm"]).status.mean()
    assert_allclose(res.marginal_means("arm", "site").summary_frame().estimate, cured, atol=1e-6)
    lacking = fit("tree(site, always='arm') | cox()", table[table.site + table.arm < 2])
    assert list(lacking.marginal_means("arm", "site").contrasts().estimate.isna()) == [False, True]


def test_many_small_strata_do_not_bias_a_mean_curve():
    table = trial(600).assign(site=np.arange(600) // 4)
    means = fit("arm + x | cox(arm, strata(site))", table).marginal_means(
        "arm", None, "survival", 1
    )
    seen, found = (table.years > 1).groupby(table.arm), means.summary_frame()
    assert (abs(found.estimate - seen.mean()) < seen.sem()).all()
    assert_allclose(found.std_err, seen.sem(), rtol=0.15)
    assert "share a baseline" in means.notes[0]


def test_a_mean_over_centres_is_the_cure_fraction_and_clusters_widen_it():
    table = simulate_centres(600, 12, 0)
    formula = "Surv(t, d) ~ logit(arm, (1 | centre)) | weibull(arm)"
    res = mixture_cure(formula, table).fit()
    found = res.marginal_means().summary_frame().iloc[0]
    assert_allclose(
        [found.estimate, found.std_err], [res.cure_fraction, res.cure_fraction_se], 0.01
    )
    robust = mixture_cure("Surv(t, d) ~ arm | cox(arm)", table, cluster="centre", tail="zero").fit()
    frame = robust.marginal_means("arm", which="rmst", times=2).summary_frame()
    rows = robust.get_prediction({"arm": [0, 1]}, "rmst", 2)
    assert_allclose(frame.std_err, rows.se[2], rtol=1e-3)
    assert (frame.df <= 11).all()


def test_frequencies_arrays_files_and_shuffles_give_the_same_means(tmp_path):
    table = trial().assign(
        count=1 + np.arange(200) % 3, label=lambda t: t.arm.map({0: "b", 1: "a"})
    )
    repeated = table.loc[table.index.repeat(table["count"])].sample(frac=1, random_state=0)
    res = fit("arm + x | weibull(arm)", table, freq_weights="count")
    arrays = curetree.MixtureCure(
        *(repeated[names].to_numpy() for names in ("years", ["arm"], "status", ["x", "arm"])),
        latency="weibull",
    )
    res.save(tmp_path / "fit", rows=True)
    expected = res.marginal_means("arm", None, "rmst", 3).summary_frame()
    for other, name in [
        (fit("arm + x | weibull(arm)", repeated), "arm"),
        (fit("C(label, levels=['b', 'a']) + x | weibull(label)", repeated), "label"),
        (arrays.fit(), "z2"),
        (curetree.load(tmp_path / "fit"), "arm"),
    ]:
        assert_allclose(other.marginal_means(name, None, "rmst", 3).summary_frame(), expected, 1e-4)
    res.remove_data()
    given = res.marginal_means("arm", None, "rmst", 3, data=repeated[["x"]], at={"arm": [0, 1]})
    assert_allclose(given.summary_frame().estimate, expected.estimate)


def test_at_sets_the_levels_and_holds_other_variables(res):
    found = res.marginal_means("age", at={"age": [70, 40], "rx": "Lev"}).summary_frame().estimate
    assert_allclose(
        found, [res.predict(COLON.assign(age=age, rx="Lev")).mean() for age in (70, 40)]
    )


def test_a_subgroup_may_be_any_labels_with_gaps(res):
    means = res.marginal_means("rx", by=COLON.differ)
    assert list(means.summary_frame().index.unique("differ")) == [1, 2, 3]
    assert "only as the formula allows" in means.notes[0]
    assert "23 patients lack a value" in means.notes[1]


def test_a_trees_subgroups_have_their_own_rates():
    table = trial()
    res = fit("tree(x, arm, max_leaves=1) | cox()", table)
    found = res.marginal_means(by="arm").summary_frame().estimate
    assert_allclose(found, 1 - table.groupby("arm").status.mean(), atol=1e-6)
    leaves = fit("tree(node4, always='rx') | cox()").marginal_means("rx", "leaf").contrasts()
    assert list(leaves.index.unique("leaf")) == [1, 2]


@pytest.mark.parametrize("argument", ["weights", "freq_weights"])
def test_other_patients_are_weighted_as_the_fitted_ones_were(argument):
    table = trial().assign(size=lambda own: 1 + 4 * (own.x > 0))
    res = fit("arm + x | cox()", table, **{argument: "size"})
    own, given = (res.marginal_means("arm", data=data).summary_frame() for data in (None, table))
    assert_allclose(given.estimate, own.estimate)
    assert "not weighted" in res.marginal_means("arm", data=table[["arm", "x"]]).notes[0]


def test_names_that_the_table_uses_too_and_time_zero():
    table = trial().rename(columns={"arm": "time", "x": "group"})
    res = fit("time + group | weibull()", table)
    means = res.marginal_means("time", np.arange(200) < 80, "survival", range(6))
    frame = means.summary_frame()
    assert frame.index.names == ["time", "subgroup", "follow-up time"] and means.plot().axes
    assert (frame.xs(0, level=2)[["ci_lower", "ci_upper"]] == 1).all(axis=None)


@pytest.mark.parametrize("latency", ["cox(arm)", "cox()", "weibull(arm)"])
@pytest.mark.parametrize("asked", [{}, {"which": "rmst", "times": [2]}])
def test_an_arm_without_events_has_no_limits_and_leaves_the_other_its_own(latency, asked):
    table = trial().assign(status=lambda own: own.status & (own.arm == 0))
    with pytest.warns(UserWarning):
        res = fit(f"arm | {latency}", table.assign(years=table.years.where(table.arm == 0, 12)))
    means = res.marginal_means("arm", **asked)
    assert means.summary_frame().std_err.notna().tolist() == [True, False]
    assert means.contrasts().pvalue.isna().all() and "no finite estimate" in means.notes[-1]
    errors = res.get_prediction({"arm": [0, 1]}, **asked).se
    assert np.isnan(np.ravel(errors)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("right", "arguments", "message"),
    [
        ("node4 | cox(rx)", {"variables": "rx"}, "does not act in the incidence"),
        ("rx | cox()", {"variables": "Rx"}, "Did you mean 'rx'"),
        ("rx | cox()", {"variables": "rx", "by": "rx"}, "cannot also make the groups"),
        ("rx | cox()", {"variables": "rx", "by": "sexx"}, "Did you mean 'sex'"),
        ("rx | cox()", {"variables": "rx", "which": "rmst"}, "needs its horizon"),
        ("rx | cox()", {"which": "survival", "times": range(1001)}, "limit is 1,000"),
        ("rx | cox(sex)", {"variables": "rx", "by": "sex"}, r"as in rx \* sex"),
        ("age | cox()", {"variables": "age"}, "which values of 'age'"),
        ("logit(rx, age, penalty='mcp') | cox()", {"variables": "rx"}, "unpenalized="),
        ("0 | weibull(rx)", {"variables": "rx"}, "Nobody is cured"),
    ],
)
def test_a_question_that_the_model_cannot_answer_is_refused(right, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(right).marginal_means(**arguments)

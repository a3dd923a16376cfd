"""Cox models with random effects, against coxme and survival, and through their whole life."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from patsy import PatsyError
from scipy import special
from statsmodels.tools.sm_exceptions import (
    CollinearityWarning,
    ConvergenceWarning,
    PerfectSeparationWarning,
)

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.kaplan_meier import kaplan_meier
from tests.references import cases
from tests.references.tables import TABLES

FORMULA = "Surv(t, d) ~ arm + x + (x | centre)"
TIMES = [0.5, 1.0]


@pytest.fixture(scope="module")
def trial():
    return TABLES["trial"]()


@pytest.fixture(scope="module")
def fit(trial):
    return hetglmm.glmm(FORMULA, trial).fit()


def assert_same_fit(one, other, scale=1.0):
    assert one.llf == pytest.approx(other.llf, abs=1e-6)
    np.testing.assert_allclose(one.fe_params * scale, other.fe_params, rtol=1e-4)
    np.testing.assert_allclose(one.bse_fe * scale, other.bse_fe, rtol=1e-3)


@pytest.mark.parametrize("case", cases("coxme").values(), ids=list(cases("coxme")))
def test_coxme(case):
    res = hetglmm.glmm(case["formula"], TABLES[case["data"]]()).fit()
    assert res.converged and list(res.fe_params.index) == list(case["coefficients"])
    errors = np.array(case["std_errors"])
    assert (np.abs(res.fe_params - pd.Series(case["coefficients"])) < 0.03 * errors).all()
    np.testing.assert_allclose(res.bse_fe, errors, rtol=0.01)
    variances = np.concatenate([np.diag(block) for block in res.cov_re.values()])
    np.testing.assert_allclose(variances, case["variances"], rtol=0.02)
    assert res.llf == pytest.approx(case["loglik"], abs=0.2)


@pytest.mark.parametrize("case", cases("survfit").values(), ids=list(cases("survfit")))
def test_without_a_bar_everything_is_coxphs(case):
    table = TABLES[case["data"]]()
    res = hetglmm.glmm(case["formula"], table, ties=case["ties"]).fit()
    np.testing.assert_allclose(res.params, case["coefficients"], atol=1e-7)
    np.testing.assert_allclose(res.bse, case["std_errors"], rtol=1e-4)
    assert (res.llf, res.bic) == pytest.approx((case["loglik"], case["bic"]), abs=1e-7)
    for row, curve in zip([0, 9], case["curves"], strict=True):
        found = res.get_prediction(table.iloc[[row]], "survival", times=case["times"])
        np.testing.assert_allclose(found.summary_frame(), pd.DataFrame(curve), rtol=2e-4)
    assert res.check_ph().chi2.to_dict() == pytest.approx(case["zph"], rel=1e-5)
    np.testing.assert_allclose(res.resid[:20], case["martingale"], atol=1e-6)
    np.testing.assert_allclose(res.resid_deviance[:20], case["deviance"], atol=1e-6)


def test_orders_units_origins_and_labels_change_nothing(trial, fit):
    other = trial.sample(frac=1, random_state=0).assign(
        t=lambda own: 365 * own.t**2,
        d=lambda own: own.d + 1,
        arm=lambda own: 1e6 * own.arm + 2e9,
        centre=lambda own: "site " + (20 - own.centre).astype(str),
    )
    moved = hetglmm.glmm(FORMULA, other).fit()
    assert_same_fit(moved, fit, np.array([1e6, 1.0]))
    ours = fit.get_prediction(trial[:5], "survival", times=TIMES).summary_frame()
    theirs = moved.get_prediction(other.loc[range(5)], "survival", times=365 * np.square(TIMES))
    np.testing.assert_allclose(theirs.summary_frame(), ours, rtol=1e-3)


def test_splitting_follow_up_changes_nothing(trial, fit):
    early = trial.assign(start=0.0, t=trial.t.clip(upper=0.7), d=trial.d * (trial.t <= 0.7))
    split = pd.concat([early, trial[trial.t > 0.7].assign(start=0.7)])
    assert_same_fit(hetglmm.glmm(FORMULA.replace("(t,", "(start, t,"), split).fit(), fit)


@pytest.mark.parametrize("bar", ["(x | centre)", "strata(centre) + (0 + x | centre)"])
def test_frequency_weights_are_repeated_rows(trial, bar):
    table, formula = trial.assign(n=np.arange(900) % 3), f"Surv(month, d) ~ arm + x + {bar}"
    repeated = hetglmm.glmm(formula, table.loc[table.index.repeat(table.n)]).fit()
    weighted = hetglmm.glmm(formula, table, freq_weights="n").fit()
    assert_same_fit(weighted, repeated)
    a, b = (res.get_prediction(trial[:3], "survival", times=6) for res in (weighted, repeated))
    np.testing.assert_allclose(a.summary_frame(), b.summary_frame(), rtol=1e-3)
    np.testing.assert_allclose(weighted.check_ph(), repeated.check_ph(), rtol=1e-3)


def test_an_offset_is_a_coefficient_held_at_its_estimate(trial, fit):
    table = trial.assign(known=fit.params["arm"] * trial.arm + 500)
    held = hetglmm.glmm("Surv(t, d) ~ offset(known) + x + (x | centre)", table).fit()
    assert held.llf == pytest.approx(fit.llf, abs=1e-6)
    curves = (res.predict(table[:4], "survival", times=TIMES) for res in (held, fit))
    np.testing.assert_allclose(*curves, rtol=1e-4)


def test_arrays_are_the_formula(trial):
    expected = hetglmm.glmm("Surv(t, d) ~ arm + x + strata(rater) + (1 | centre)", trial).fit()
    X, new = trial[["arm", "x"]].assign(const=1), trial[:3]
    for endog, family in (
        (trial[["t", "d"]], "cox"),
        (np.rec.fromarrays([trial.d > 0, trial.t]), None),
    ):
        res = hetglmm.GLMM(endog, X, trial.centre, family=family, strata=trial.rater).fit()
        assert_same_fit(res, expected)
    found = res.predict(X[:3], "survival", groups=new.centre, strata=new.rater)
    pd.testing.assert_frame_equal(found, expected.predict(new, "survival"), rtol=1e-5)
    with pytest.raises(ValueError, match="give strata="):
        res.predict(X[:3], "survival")


def test_each_row_is_predicted_by_its_own_rule(trial, fit):
    rows = pd.DataFrame({"arm": 1, "x": [0.5, 0.5, np.nan], "centre": [3, 99, 3]}, list("abc"))
    z, fixed = np.array([1, 0.5]), fit.fe_params @ [1, 0.5]
    own = fixed + fit.random_effects["centre"].loc[3] @ z
    np.testing.assert_allclose(fit.predict(rows), [own, fixed, np.nan])
    baseline = fit.baseline_survival.asof(TIMES).to_numpy()
    nodes, weights = special.roots_hermitenorm(80)
    linear = fixed + np.sqrt(z @ fit.cov_re["centre"] @ z) * nodes
    averaged = weights @ baseline ** np.exp(linear)[:, None] / weights.sum()
    expected = [baseline ** np.exp(own), averaged, [np.nan] * 2]
    np.testing.assert_allclose(fit.predict(rows, "survival", times=TIMES), expected, rtol=1e-6)
    np.testing.assert_allclose(
        fit.predict(rows, "cumhaz", times=TIMES), -np.log(expected), rtol=1e-6
    )
    np.testing.assert_allclose(
        fit.predict(rows[:1], "marginal", times=TIMES), [averaged], rtol=1e-6
    )
    typical = baseline ** np.exp(fixed)
    np.testing.assert_allclose(fit.predict(rows[:1], "fixed", times=TIMES), [typical])


def test_a_new_groups_band_holds_the_spread_between_groups(trial, fit):
    rows = trial[:1].assign(x=0.0, centre=99)
    lower, upper = fit.get_prediction(rows, "survival", times=1.0).limits()
    width = np.log(np.log(lower.iloc[0, 0]) / np.log(upper.iloc[0, 0]))
    assert 1.0 < width / (2 * 1.96 * fit.variance_components().estimate.iloc[0]) < 1.25


def test_curves_start_at_one_keep_the_order_given_and_warn_beyond_follow_up(trial, fit):
    found = fit.get_prediction(trial[:1], "survival", times=[2, 0, 1]).summary_frame()
    assert found.predicted.iloc[0] < found.predicted.iloc[2] and [*found.iloc[1]] == [1, 0, 1, 1]
    with pytest.warns(EstimabilityWarning, match="Nobody was followed beyond"):
        late = fit.predict(trial[:1], "survival", times=[trial.t.max(), 100])
    assert late.iloc[0, 0] == late.iloc[0, 1]


def test_the_marginal_curve_of_frail_pairs_is_kaplan_and_meiers():
    rng, pair = np.random.default_rng(0), np.arange(1500).repeat(2)
    t = rng.exponential(np.exp(-2 * rng.normal(size=1500))[pair])
    table = pd.DataFrame({"t": t.clip(max=3), "d": t < 3, "pair": pair})
    res = hetglmm.glmm("Surv(t, d) ~ 1 + (1 | pair)", table).fit()
    assert abs(res.params.iloc[0] - 2) < 2.5 * res.bse.iloc[0]
    curve = kaplan_meier(sort_rows(table.t.to_numpy(), 1.0 * table.d.to_numpy()))
    found = res.predict(table[:1], "marginal", times=curve.time[::200])
    np.testing.assert_allclose(found.iloc[0], curve.survival[::200], atol=0.005)


def test_check_ph_tells_a_drift_from_the_fading_that_frailty_causes():
    rng, pair = np.random.default_rng(0), np.arange(1000).repeat(2)
    table = pd.DataFrame({"x": rng.normal(size=2000), "pair": pair, "d": 1})
    table["t"] = rng.exponential(np.exp(-table.x - 1.5 * rng.normal(size=1000)[pair]))
    pooled, paired = (hetglmm.glmm(f"Surv(t, d) ~ x {bar}", table) for bar in ("", "+ (1 | pair)"))
    assert pooled.fit().check_ph().pvalue["x"] < 1e-3 < 0.01 < paired.fit().check_ph().pvalue["x"]
    drifting = table.assign(t=table.t ** np.exp(0.3 * table.x))
    assert hetglmm.glmm(paired.formula, drifting).fit().check_ph().pvalue["x"] < 1e-6


@pytest.mark.parametrize("left", ["t, d", "entry, t, d"])
def test_simulated_follow_up_gives_the_fit_back(trial, left):
    res = hetglmm.glmm(f"Surv({left}) ~ arm + x + strata(rater) + (1 | centre)", trial).fit()
    drawn = res.simulate(20, rng=0, conditional=True)
    assert drawn.event.mean() == pytest.approx(trial.d.mean(), abs=0.04)
    assert (drawn.time.loc[0] > trial.entry).all() or left == "t, d"
    refits = [
        res.update(data=trial.assign(t=own.time.to_numpy(), d=own.event.to_numpy())).fe_params
        for _, own in drawn.groupby("simulation")
    ]
    assert (np.abs(np.mean(refits, axis=0) - res.fe_params) < 0.7 * res.bse_fe).all()


@pytest.mark.parametrize("method", ["parametric", "groups", "within"])
def test_resamples_give_about_the_errors_of_the_likelihood(trial, method):
    res = hetglmm.glmm("Surv(t, d) ~ arm + strata(region) + (1 | centre)", trial).fit()
    resampled = res.bootstrap(40, rng=0, n_jobs=1, method=method)
    assert not resampled.failed_resamples
    assert resampled.bse["arm"] == pytest.approx(res.bse["arm"], rel=0.35)


def split(table, cuts):
    pieces = [
        table.assign(start=a, d=table.d * (table.t <= b), t=table.t.clip(upper=b))[table.t > a]
        for a, b in itertools.pairwise(cuts)
    ]
    return pd.concat(pieces).reset_index(names="patient")


def test_split_rows_simulate_and_resample_as_much_information_as_they_hold(trial):
    table = split(trial[:300], np.arange(0, 3.1, 0.1))
    res = hetglmm.glmm("Surv(start, t, d) ~ arm + x", table).fit()
    drawn = res.simulate(30, rng=0)
    assert drawn.event.sum() / 30 == pytest.approx(table.d.sum(), rel=0.04)
    assert (drawn.time - drawn.start).sum() / 30 == pytest.approx((table.t - table.start).sum())
    np.testing.assert_allclose(res.bootstrap(300, rng=0, n_jobs=1).bse, res.bse, rtol=0.12)
    with pytest.raises(ValueError, match="one row at a time, and one event at most"):
        res.update(". ~ . + (1 | patient)")


@pytest.mark.parametrize("penalty", ["auto", "lasso"])
def test_splitting_follow_up_changes_no_selection(trial, penalty):
    table = trial.assign(skewed=np.exp(trial.x), start=0.0)
    formula = "Surv(start, t, d) ~ arm + skewed + size + rater + (1 | centre)"
    whole, cut = (
        hetglmm.penalized_glmm(formula, own, penalty=penalty).fit()
        for own in (table, split(table, [0, 0.4, 0.8, 1.2, 1.6, 3]))
    )
    np.testing.assert_allclose(cut.params, whole.params, atol=1e-4)
    np.testing.assert_allclose(cut.r_squared, whole.r_squared, rtol=1e-3)


def test_a_curve_ends_with_the_follow_up_of_its_own_stratum(trial):
    is_cut = (trial.arm == 1) & (trial.t > 1)
    table = trial.assign(t=trial.t.mask(is_cut, 1.0), d=trial.d * ~is_cut)
    res, rows = (
        hetglmm.glmm("Surv(t, d) ~ x + strata(arm)", table).fit(),
        {"x": [0, 0], "arm": [0, 1]},
    )
    with pytest.warns(EstimabilityWarning, match="beyond 1 in the stratum"):
        lower, _ = res.get_prediction(rows, "survival", times=1.5).limits()
    assert lower.iloc[0, 0] > 0 == lower.iloc[1, 0]
    assert res.predict(rows, "survival").columns.max() <= 1
    assert res.baseline_survival[1].last_valid_index() <= 1
    drawn = [line.get_data() for line in res.plot_survival(rows).axes[0].lines]
    assert [x[np.isfinite(y)].max() for x, y in drawn] == [table.t.max(), 1]


def test_a_horizon_beyond_the_training_studies_gets_no_risk(trial):
    is_cut = (trial.region > 0) & (trial.t > 1)
    table = trial.assign(t=trial.t.mask(is_cut, 1.0), d=trial.d * ~is_cut)
    found = hetglmm.leave_one_study_out("Surv(t, d) ~ x + (1 | region)", table, "glmm", horizon=1.5)
    assert found.scores.brier.isna().all() and found.scores.concordance.notna().all()
    assert "within chance" not in str(found.summary())


def test_groups_that_order_the_times_have_not_converged(trial):
    table = trial[:150].assign(fifth=lambda own: pd.qcut(own.t, 5, labels=False))
    with pytest.warns(ConvergenceWarning) as caught:
        assert not hetglmm.glmm("Surv(t, d) ~ x + (1 | fifth)", table).fit().converged
    assert "order of the times" in str(caught[-1].message)


def test_a_model_without_terms_is_quiet_and_age_at_entry_may_be_a_term(trial, capfd):
    null = hetglmm.glmm("Surv(t, d) ~ 1", trial).fit()
    at_risk = (trial.t.to_numpy()[:, None] >= trial.t[trial.d > 0].to_numpy()).sum(axis=0)
    assert null.llf == pytest.approx(-np.log(at_risk).sum()) and not capfd.readouterr().out
    assert hetglmm.glmm("Surv(t - entry, d) ~ entry", trial).fit().converged


def test_profile_limits_are_where_the_likelihood_has_fallen(trial):
    res = hetglmm.glmm("Surv(t, d) ~ arm + (1 | centre)", trial).fit(n_quad=1)
    for limit in res.profile_conf_int(names=["arm"], n_jobs=1).loc["arm"]:
        held = res.update(". ~ . - arm + offset(known)", data=trial.assign(known=limit * trial.arm))
        assert 2 * (res.llf - held.llf) == pytest.approx(3.8415, abs=0.02)


def test_compare_knows_that_the_baseline_is_an_intercept(trial, fit):
    table = hetglmm.compare(fit.update(". ~ I(arm + 5) + x + (1 | centre)"), fit)
    plain = hetglmm.compare(fit.update(". ~ arm + x + (1 | centre)"), fit)
    assert table.df.iloc[1] == 2 and table.pvalue.iloc[1] == pytest.approx(plain.pvalue.iloc[1])
    for change in ". ~ . + strata(rater)", "Surv(month, d) ~ .":
        with pytest.raises(ValueError, match="cannot be compared"):
            hetglmm.compare(fit, fit.update(change))
    with pytest.raises(ValueError, match="cannot be compared"):
        hetglmm.compare(fit, hetglmm.glmm("d ~ arm", trial, family="poisson").fit())


def test_update_keeps_and_drops_strata(trial):
    res = hetglmm.glmm("Surv(t, d) ~ arm + strata(rater, region)", trial).fit()
    assert res.update(". ~ . + x - strata(region)").model.formula == (
        "Surv(t, d) ~ arm + strata(rater) + x"
    )


def test_what_the_baseline_takes_over_is_left_out_and_named(trial):
    table = trial.assign(start=np.floor(trial.t), late=np.floor(trial.t), wide=trial.region**2)
    formula = "Surv(start, t, d) ~ arm + strata(region) + (1 | centre)"
    with pytest.warns(CollinearityWarning, match="late, wide"):
        res = hetglmm.glmm(formula + " + late + wide", table).fit()
    assert_same_fit(res, hetglmm.glmm(formula, table).fit())
    assert res.predict(table).notna().all()


def test_studies_without_events_or_with_one_row_and_time_zero_are_fitted(trial):
    table = trial.assign(d=trial.d * (trial.centre != 4))
    table.loc[0, "centre"], table.loc[1, ["t", "d"]], table.loc[2, ["t", "d"]] = 77, (0, 1), (0, 0)
    res = hetglmm.glmm("Surv(t, d) ~ arm + (1 | centre)", table).fit()
    assert res.converged and res.random_effects["centre"].Intercept.idxmin() == 4
    assert "1 of the 19 levels of 'centre' had no event" in str(res.summary())


@pytest.mark.parametrize("column", ["d == 0", "t < 0.3", "-t"])
def test_a_likelihood_that_rises_for_ever_names_its_term(trial, column):
    table = trial[:200].assign(sure=lambda own: 1.0 * own.eval(column))
    with pytest.warns(ConvergenceWarning), pytest.warns(PerfectSeparationWarning, match="n: sure "):
        res = hetglmm.glmm("Surv(t, d) ~ sure + (1 | centre)", table).fit()
    assert not res.converged and "NO" in str(res.summary())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("Surv(t, entry, d) ~ x", {}, "is after exit"),
        ("Surv(t, t, d) ~ x", {}, "at the very time of entry"),
        ("Surv(t - 1, d) ~ x", {}, "is negative in rows"),
        ("Surv(t, d * 0) ~ x", {}, "There are no events"),
        ("Surv(d > 0, t) ~ x", {}, r"The order is Surv\(time, event\)"),
        ("Surv(t) ~ x", {}, "Surv takes the time and the event"),
        ("Surv(t, d) ~ t", {}, "is the response"),
        ("Surv(t, d) ~ x + (1 | row)", {}, "Each level of 'row' has one row"),
        ("Surv(t, d) ~ strata(centre) + (x | centre)", {}, r"as in \(0 \+ x \| centre\)"),
        ("Surv(9 * arm, t + 9 * arm, d) ~ x + (1 | arm)", {}, "ever at risk together"),
        ("Surv(t, d) ~ x + offset(row)", {}, r"offset\(row\) spans 899"),
        ("Surv(t, d) ~ C(centre) + (1 | centre)", {}, "already give each level"),
        ("Surv(t, d) ~ x:strata(rater)", {}, "stands alone"),
        ("d ~ x + strata(rater)", {}, "stands alone"),
        ("Surv(t, d) ~ logit(x) | cox(x)", {}, "curetree.mixture_cure"),
        ("Surv(t, d) ~ logit(x, (1 | centre)) | cox(x)", {}, "curetree.mixture_cure"),
        ("Surv(t, d) ~ x + frailty(centre)", {}, r"\(1 \| group\)"),
        ("Surv(t, d) ~ x", {"family": "poisson"}, "leave out family="),
        ("Surv(t, d) ~ x", {"weights": "t"}, "use freq_weights="),
        ("Surv(t, d) ~ x", {"freq_weights": np.full(900, 10**6)}, "Use ties='breslow'"),
        ("Surv(t, d) ~ x", {"ties": "exact"}, "ties must be"),
        ("d ~ x", {"family": "cox"}, r"needs the response Surv\("),
        ("d ~ x", {"ties": "efron"}, "is for Cox models"),
    ],
)
def test_bad_input_says_what_is_wrong(trial, formula, options, message):
    with pytest.raises((ValueError, PatsyError), match=message):
        hetglmm.glmm(formula, trial.assign(row=range(900)), **options).fit()


def test_an_unseen_stratum_is_named_and_a_missing_one_gives_nan(trial):
    res = hetglmm.glmm("Surv(t, d) ~ x + strata(rater)", trial).fit()
    rows = pd.DataFrame({"x": 0.0, "rater": ["a", None]})
    assert res.predict(rows, "survival", times=1).iloc[:, 0].isna().tolist() == [False, True]
    assert res.predict(rows[["x"]]).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"rater.*'z'"):
        res.predict(rows.assign(rater="z"), "survival")


def test_a_file_without_rows_predicts_alike_and_shows_no_patient(trial, fit, tmp_path):
    fit.save(tmp_path / "fit")
    loaded, rows = hetglmm.load(tmp_path / "fit"), trial.drop(columns="centre")[:20]
    for which in "survival", "marginal":
        ours, theirs = (r.get_prediction(rows, which, times=TIMES) for r in (fit, loaded))
        assert (np.abs(theirs.predicted - ours.predicted) < 0.125 * ours.se).all(axis=None)
        np.testing.assert_allclose(theirs.se, ours.se, rtol=0.03)
    # The reciprocals of exact jumps differ by the relative risk of the patient who left.
    risks = np.exp(fit.predict())[trial.t[trial.d > 0].sort_values().index][:-1]
    for res, shows in (fit, True), (loaded, False):
        with np.errstate(divide="ignore", invalid="ignore"):
            guesses = -np.diff(1 / np.diff(res.record.baseline.cumhaz, prepend=0))
        assert (abs(risks.corr(pd.Series(guesses, risks.index), "spearman")) > 0.2) == shows
    assert (
        pickle.loads(pickle.dumps(fit))
        .predict(rows, "survival")
        .equals(fit.predict(rows, "survival"))
    )


def test_strata_that_name_the_groups_are_saved_only_on_request(trial, tmp_path):
    res = hetglmm.glmm("Surv(t, d) ~ x + strata(centre) + (0 + x | centre)", trial).fit()
    with pytest.raises(ValueError, match="group_effects=True"):
        res.save(tmp_path / "fit")


def test_tables_and_plots_speak_of_hazards(trial, fit):
    assert "hazard ratio" in str(fit.summary()) and "Hazard ratio" in str(fit.table())
    assert fit.plot_effects().axes[0].get_xlabel() == "Log hazard ratio"
    rows = trial[:2].assign(x=0.0, centre=1, arm=[0, 1])
    lines = fit.plot_survival(rows).axes[0].lines
    assert [line.get_label() for line in lines] == ["arm = 0", "arm = 1"]
    times, curve = lines[1].get_data()
    np.testing.assert_allclose(curve, fit.predict(rows[1:], "survival", times=times).iloc[0])
    residuals = fit.plot_diagnostics().axes[1].lines[0].get_ydata()
    assert np.std(residuals) == pytest.approx(1, abs=0.08)

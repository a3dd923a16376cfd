"""Held-out scores, the ROC curve, and the tests of follow-up and of proportional hazards."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from _modelkit.survival import scoring
from _modelkit.survival.followup import sort_rows
from curetree import cross_validate, mixture_cure
from curetree.datasets import load_bmt, simulate
from curetree.design import incidences
from curetree.inference.folds import Folds
from curetree.plateau import followup_test

BMT = load_bmt()
FORMULA = "Surv(t, d) ~ fab + age | mtx + age"


def tied_rows(rng, delayed):
    time = rng.integers(2, 12, 80).astype(float)
    entry = np.floor(time * rng.random(80)) * delayed
    return sort_rows(time, rng.random(80) < 0.5, rng.integers(1, 4, 80).astype(float), entry)


def trial(rng, n, drift=0.0):
    """The hazard ratio of `arm` is constant unless `drift` bends that arm's time scale."""
    x, arm = rng.normal(size=n), rng.integers(0, 2, n)
    onset = (rng.exponential(size=n) / np.exp(0.5 * x + 0.5 * arm)) ** (1 / (1 + drift * arm))
    onset[rng.random(n) > expit(0.5 + x - 0.7 * arm)] = np.inf
    end = rng.uniform(0, 10, n)
    return pd.DataFrame({"t": np.minimum(onset, end), "d": onset < end, "x": x, "arm": arm})


def test_censoring_weights_by_hand():
    # The censoring at 2 follows the event there, and leaves 3 of 4 under observation.
    rows = sort_rows(np.array([1.0, 2, 2, 3, 4, 5]), np.array([1, 1, 0, 1, 0, 0]))
    case, control = scoring.Censoring(rows).status(3.5)
    assert_allclose(6 * case, [1, 1, 0, 4 / 3, 0, 0])
    assert_allclose(6 * control, [0, 0, 0, 0, 4 / 3, 4 / 3])


@pytest.mark.parametrize("delayed", [False, True])
def test_concordance_counts_every_pair(delayed):
    rng = np.random.default_rng(0)
    rows, risk = tied_rows(rng, delayed), rng.integers(0, 9, 80).astype(float)
    time, event = rows.time[:, None], rows.event[:, None] > 0
    at_risk = (rows.time > time) | ((rows.time == time) & (rows.event == 0))
    if delayed:
        at_risk &= rows.entry < time
    pairs = np.outer(rows.weight, rows.weight) * (event & at_risk)
    credit = (1 + np.sign(risk[:, None] - risk)) / 2
    assert_allclose(scoring.concordant_pairs(rows, risk), [(pairs * credit).sum(), pairs.sum()])


def test_auc_and_slope_match_scikit_learn_and_statsmodels():
    rng = np.random.default_rng(1)
    rows, risk = tied_rows(rng, False), rng.integers(1, 9, 80) / 10
    status = scoring.Censoring(rows).status(7.0)
    case, weight = status.case > 0, rows.weight * (status.case + status.control)
    auc = scoring.roc_curve(risk, status, rows.weight).auc
    assert_allclose(auc, roc_auc_score(case, risk, sample_weight=weight))
    line = GLM(case, np.column_stack((np.ones(80), logit(risk))), Binomial(), var_weights=weight)
    slope = scoring.calibration_slope(risk, status, rows.weight)
    assert_allclose(slope, line.fit().params[1], atol=1e-5)


def test_patients_who_enter_later_do_not_put_off_the_default_horizon():
    # After the event at time t, 30 - t patients are followed: ten at time 20.
    time, event = np.arange(1.0, 31), np.ones(30)
    assert scoring.Censoring(sort_rows(time, event)).horizon(None) == 20
    entry, weight = np.append(0 * time, 40), np.append(event, 500)
    rows = sort_rows(np.append(time, 50), np.append(event, 0), weight, entry)
    assert scoring.Censoring(rows).horizon(None) == 20


def test_folds_share_out_every_patient_and_the_events():
    rows = tied_rows(np.random.default_rng(2), False)
    folds = Folds.deal(rows, 4, 0)
    assert_allclose(np.bincount(folds.position, folds.weight), rows.weight)
    held = [folds.split(part)[1] for part in folds.parts]
    assert np.ptp([fold.weight @ fold.event for fold in held]) <= 1


def test_scores_are_those_of_refitting_by_hand():
    # Nobody is censored before the horizon, so the Brier score needs no weights.
    cv = cross_validate(FORMULA, BMT, rng=0, horizon=200)
    times, errors = cv.brier_curve.index.to_numpy(), []
    for _, held in cv.predictions[FORMULA].groupby("fold"):
        test = BMT.loc[held.index.get_level_values(1)]
        fit = mixture_cure(FORMULA, BMT.drop(test.index)).fit()
        assert_allclose(held, fit.predict(test), atol=1e-5)
        errors.append(fit.predict(test, "survival", times) - (test.t.to_numpy()[:, None] > times))
    assert_allclose(cv.scores["brier"], np.mean(np.vstack(errors) ** 2), atol=1e-6)


def test_formulas_share_rows_and_folds_whatever_n_jobs():
    gappy = BMT.assign(donor_age=BMT.donor_age.mask(BMT.index < 9))
    shift = 3  # noqa: F841
    formulas = {"a": FORMULA, "b": "Surv(t, d) ~ I(donor_age + shift) | 1", "c": "Surv(t, d) ~ 1|1"}
    both = cross_validate(formulas, gappy, rng=1, n_jobs=2)
    alone = cross_validate(FORMULA, BMT[9:], rng=1)
    assert_allclose(both.scores.iloc[0, :5], alone.scores.iloc[0, :5])
    assert_allclose(both.scores.loc["c", ["concordance", "auc"]], 0.5)
    assert "every formula: 9" in both.summary().as_text()


def test_a_tree_is_regrown_without_each_fold(monkeypatch):
    seen, fit = [], incidences.INCIDENCES["tree"].fit

    def spy(self, rows, *rest):
        seen.append(rows.source)
        return fit(self, rows, *rest)

    monkeypatch.setattr(incidences.INCIDENCES["tree"], "fit", spy)
    cross_validate("Surv(t, d) ~ tree(age) | 1", BMT, cv=3, rng=0)
    assert (np.bincount(np.concatenate(seen)) == 2).all()


@pytest.mark.parametrize(
    ("formulas", "options", "message"),
    [
        ([], {}, "one or more"),
        ([FORMULA, "Surv(death_time, death) ~ 1 | 1"], {}, "one response"),
        (FORMULA, {"cv": 1}, "at least 2"),
        (FORMULA, {"cv": 60}, "there are 54"),
        (FORMULA, {"horizon": 9000}, "ends at 2640"),
    ],
)
def test_bad_requests_are_explained(formulas, options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(formulas, BMT, **options)


def test_roc_of_noise_is_a_half_unless_it_is_circular():
    rng, areas = np.random.default_rng(3), []
    for _ in range(20):
        noise = trial(rng, 200).join(pd.DataFrame(rng.normal(size=(200, 6)), columns=[*"abcefg"]))
        fit = mixture_cure("Surv(t, d) ~ a + b + c + e + f + g | 1", noise).fit()
        areas.append([fit.roc(rng=rng).auc, fit.roc("paper").auc])
    honest, circular = np.mean(areas, axis=0)
    assert abs(honest - 0.5) < 0.04  # three Monte Carlo errors
    assert circular > 0.58


def test_roc_finds_the_area_against_the_true_status():
    patients = simulate(1, 3000, 0)
    # Every uncured patient has the event early, so those followed for long are the cured.
    onset = np.where(patients.cured, np.inf, np.random.default_rng(0).random(3000))
    end = np.random.default_rng(1).uniform(0, 3, 3000)
    patients = patients.assign(time=np.minimum(onset, end), event=onset < end)
    fit = mixture_cure("Surv(time, event) ~ z1 | 1", patients).fit()
    roc = fit.roc(rng=0)
    assert abs(roc.auc - roc_auc_score(~patients.cured, -patients.z1)) < 2 * roc.auc_se < 0.02
    assert_allclose(roc.curve.iloc[[0, -1]], [[0, 0], [1, 1]])


def test_followup_test_by_hand():
    test = followup_test(sort_rows(np.array([1.0, 2, 6, 8, 10]), np.array([1, 0, 1, 0, 0])))
    # Person-time: 21 to the last event, 6 after it, and 9 in the second half. The curve ends at
    # 8/15, so the margin is the full 5%.
    assert_allclose(test.gap_pvalue, (21 / 27) ** 2)
    assert_allclose(test.rate_pvalue, stats.poisson.cdf(1, -np.log(0.95) * 9 / 10))
    assert_allclose(test.maller_zhou, (1 - 1 / 5) ** 5)
    assert followup_test(sort_rows(np.array([1.0, 2, 3]), np.array([1, 0, 1]))).pvalue == 1


@pytest.mark.parametrize(
    ("cured", "longest", "low", "high"), [(0, 2, 0, 0.07), (0, 0.1, 0, 0.07), (0.4, 20, 0.9, 1)]
)
def test_followup_test_keeps_its_level_and_finds_a_plateau(cured, longest, low, high):
    rng, passed = np.random.default_rng(4), []
    for _ in range(400):
        onset = np.where(rng.random(300) < cured, np.inf, rng.exponential(size=300))
        end = rng.uniform(0, longest, 300)
        passed.append(followup_test(sort_rows(np.minimum(onset, end), onset < end)).sufficient)
    assert low <= np.mean(passed) <= high


def test_the_summary_agrees_with_the_followup_test():
    for table, sufficient in (BMT.assign(t=BMT.t * (9 - 8 * BMT.d)), True), (BMT, False):
        fit = mixture_cure(FORMULA, table, tail="zero").fit()
        assert fit.followup_test().sufficient == sufficient
        assert (fit.followup_test().verdict in " ".join(fit.summary().notes)) != sufficient


def test_check_ph_is_uniform_under_the_null_and_finds_the_drifting_term():
    rng, formula = np.random.default_rng(5), "Surv(t, d) ~ x + arm | x + arm"
    null = [mixture_cure(formula, trial(rng, 300)).fit().check_ph() for _ in range(100)]
    assert stats.kstest([table.pvalue["GLOBAL"] for table in null], "uniform").pvalue > 0.01
    drifting = mixture_cure(formula, trial(rng, 1500, drift=0.6)).fit().check_ph()
    assert drifting.pvalue["arm"] < 1e-4 < drifting.pvalue["x"]


def test_check_ph_tests_a_term_whose_estimate_is_zero():
    twins = pd.concat([BMT.assign(arm=0), BMT.assign(arm=1)])
    table = mixture_cure("Surv(t, d) ~ 1 | arm", twins).fit().check_ph()
    assert table.chi2["arm"] == pytest.approx(0, abs=1e-12)


def test_check_ph_counts_weights_as_rows_and_levels_as_one_term():
    formula, counts = "Surv(t, d) ~ fab | disease_group + age", 1 + BMT.index % 3
    weighted = mixture_cure(formula, BMT, freq_weights=counts).fit().check_ph()
    repeated = BMT.loc[BMT.index.repeat(counts)][::-1].assign(age=lambda table: table.age * 1e4)
    assert_allclose(weighted, mixture_cure(formula, repeated).fit().check_ph(), rtol=1e-4)
    assert weighted["df"].to_dict() == {"disease_group": 2, "age": 1, "GLOBAL": 3}
    with pytest.raises(ValueError, match="no covariates"):
        mixture_cure("Surv(t, d) ~ fab | 1", BMT).fit().check_ph()


@pytest.mark.parametrize(
    "model",
    [
        "Surv(t, d) ~ spline(x, arm) | x + strata(arm)",
        "Surv(t, d) ~ logit(x, arm, noise, penalty='mcp') | cox(x, arm, noise, penalty='mcp')",
        "Surv(t, d) ~ probit(x, arm) | weibull(x)",
        "Surv(t, d) ~ x + arm | aft(x)",
        "Surv(entry, t, d) ~ x + arm | x + arm",
    ],
)
def test_every_kind_of_model_can_be_judged(model):
    rng = np.random.default_rng(6)
    patients = trial(rng, 600).assign(noise=rng.normal(size=600), entry=rng.uniform(0, 0.3, 600))
    if "entry" in model:
        patients = patients[patients.entry < patients.t]
    scores = cross_validate(model, patients, cv=3, rng=0).scores.iloc[0]
    assert scores["auc"] > 0.65
    assert abs(scores["calibration_ratio"] - 1) < 0.1
    fit = mixture_cure(model, patients).fit()
    assert fit.importance().index[0] == "x"
    if "weibull" in model or "aft" in model:
        with pytest.raises(ValueError, match="Cox latency"):
            fit.check_ph()
    else:
        assert fit.check_ph().pvalue["GLOBAL"] > 0.001

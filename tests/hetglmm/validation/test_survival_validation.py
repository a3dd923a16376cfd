"""Leaving out studies of survival, against R's concordance, hand work and refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import SurvfuncRight

import hetglmm
from hetglmm import leave_one_study_out, penalized_glmm
from hetglmm.datasets import simulate_expression, simulate_survival
from hetglmm.validation.estimates import Estimate, over_studies
from hetglmm.validation.scores import HORIZON_AUC
from tests.references import cases
from tests.references.tables import clinics

TRIAL = simulate_survival(400, 3, 4, rng=0).assign(sex=lambda table: table.index % 2)
FORMULA = "Surv(time, event) ~ x1 + x2 + x3 + (x1 | study)"
BARE = "Surv(time, event) ~ (1 | study)"


def curves(training, held_out):
    times = np.array([0.5, 1.0, 2.0, 4.0])
    return pd.DataFrame(np.exp(-0.3 * np.outer(np.exp(held_out.x1), times)), held_out.index, times)


def score(training, held_out):
    return held_out.x1


def kaplan_meier(rows, time):
    curve = SurvfuncRight(rows.time, rows.event)
    return curve.surv_prob[curve.surv_times <= time][-1]


def notes(validation):
    return " ".join(str(validation).split())


@pytest.fixture(scope="module")
def result():
    return leave_one_study_out(FORMULA, TRIAL)


@pytest.mark.parametrize("name", ["efron", "strata", "start_stop"])
def test_concordance_and_its_error_are_rs(name):
    case, rows = cases("survival_studies")[name], clinics()
    effects = pd.Series(case["coefficients"])
    twice = pd.concat([rows.assign(study=1), rows.assign(study=2)], ignore_index=True)
    methods = {"cox": lambda _, new: new[effects.index] @ effects}
    found = leave_one_study_out(case["formula"] + " + (1 | study)", twice, methods)
    assert_allclose(found.scores.concordance, [*[case["concordance"]] * 2, 0.5, 0.5])
    sample = found.samples[1]
    influence = found.scoring.scores["concordance"].statistic(sample, sample.counts, "cox")[1]
    assert_allclose(sample.counts @ influence**2, case["concordance_variance"])


def test_the_brier_score_by_hand():
    """Censoring at 2 follows the event there, and leaves 3 of 4: later patients count 4 / 3."""
    rows = pd.DataFrame({"time": [1, 2, 2, 3, 4, 6], "event": [1, 1, 0, 1, 0, 1]})
    rows["p"] = [0.1, 0.4, 0.5, 0.7, 0.8, 0.6]
    rows = pd.concat([rows.assign(study="a"), rows.assign(study="b")], ignore_index=True)
    methods = {"p": lambda _, new: new.p.to_frame(new.attrs["horizon"])}
    found = leave_one_study_out(BARE, rows, methods, horizon=4)
    own = (0.1**2 + 0.4**2 + 4 / 3 * (0.7**2 + 0.2**2 + 0.4**2)) / 6
    survival = 5 / 6 * 4 / 5 * 2 / 3
    assert_allclose(found.scores.brier, np.repeat([own, survival * (1 - survival)], 2))
    assert_allclose(found.predictions.observed[:6], [1, 1, np.nan, 1, 0, 0])
    # Of the weighted pairs of a case and a control, only 0.7 against 0.6 is in the wrong order.
    auc = HORIZON_AUC.value(found.samples["a"], "p")
    assert_allclose(auc, 1 - (4 / 3) ** 2 / ((2 + 4 / 3) * (8 / 3)))


def test_the_brier_scores_influence_is_its_derivative():
    found = leave_one_study_out(BARE, TRIAL.round({"time": 1}), curves, horizon=2.0)
    sample, brier = found.samples[1], found.scoring.scores["brier"].statistic
    rows = np.arange(0, len(sample.y), 7)
    steps = 1e-6 * np.eye(len(sample.y))[rows]
    value, influence = brier(sample, sample.padded, "curves")
    moved = np.array([brier(sample, sample.padded + step, "curves")[0] for step in steps])
    assert_allclose(influence[rows], (moved - value) / 1e-6, atol=1e-7)


def test_each_method_is_a_fit_to_the_other_studies(result):
    assert result.methods == ["glmm", "glmm_ridge", "pooled", "per_study", "null"]
    assert list(result.scores) == ["concordance", "brier"]
    horizon = np.quantile(TRIAL.time[TRIAL.event == 1], 0.5, method="inverted_cdf")
    assert result.horizon == horizon
    new, rest = TRIAL[TRIAL.study == 2], TRIAL[TRIAL.study != 2]

    def lasso(rows):
        return penalized_glmm("Surv(time, event) ~ x1 + x2 + x3", rows, penalty="lasso").fit("bic")

    fits = {
        "glmm": [penalized_glmm(FORMULA, rest).fit()],
        "per_study": [lasso(rows) for _, rows in rest.groupby("study")],
        "pooled": [lasso(rest)],
    }
    for name, own in fits.items():
        survival = np.mean([fit.predict(new, "survival", times=[horizon]) for fit in own], axis=0)
        assert_allclose(result.predictions[name][new.index], 1 - survival[:, 0], atol=1e-6)
        linear = np.mean([fit.predict(new) for fit in own], axis=0)
        assert_allclose(result.risk_scores[name][new.index], linear, atol=1e-6)
    assert_allclose(result.predictions["null"][new.index], 1 - kaplan_meier(rest, horizon))
    pd.testing.assert_frame_equal(result.signatures[2], fits["glmm"][0].signature(), atol=1e-6)


def test_means_weight_the_studies(result):
    scores, studies = result.scores.loc["glmm"], TRIAL.groupby("study").event
    expected = [
        np.average(scores.concordance, weights=studies.sum()),
        np.average(scores.brier, weights=studies.size()),
    ]
    assert_allclose(result.intervals().estimate["glmm"], expected)
    assert f"{expected[0]:.3f} (" in notes(result)


def test_a_weighted_mean_of_like_studies_has_an_unbiased_variance():
    sizes = np.array([40.0, 3.0, 9.0, 20.0])
    # The variance is a quadratic form, whose mean for standard normal values is its trace.
    each = [[Estimate(value, variance=0.0) for value in row] for row in np.eye(4)]
    trace = sum(over_studies(row, 0.05, True, sizes=sizes)[0].variance for row in each)
    assert_allclose(trace, (1 + 4 / 3) * sizes @ sizes / sizes.sum() ** 2)
    equal = over_studies(each[0], 0.05, True, sizes=np.ones(4))[0]
    assert_allclose(equal, over_studies(each[0], 0.05, True)[0])


def test_the_held_out_outcomes_reach_no_fit():
    data = simulate_expression(240, 10, 4, 2, family="cox", rng=0)
    own, formula = data.study == "study1", "Surv(time, event) ~ tsp(genes, top=3) + (tsp | study)"
    other = data.assign(time=data.time.mask(own, 9 - data.time), event=data.event.mask(own, 1))
    methods = ["glmm", "pooled", "per_study"]
    first, second = (
        leave_one_study_out(formula, rows, methods, horizon=1.0, eval_env=data.attrs)
        for rows in (data, other)
    )
    assert_allclose(first.predictions[first.methods][own], second.predictions[first.methods][own])
    cuts = [found.samples["study1"].survival.rankings["glmm"].cuts for found in (first, second)]
    assert_allclose(*cuts)


def test_shuffled_outcomes_rank_by_chance():
    data = simulate_expression(600, 30, 4, 2, family="cox", rng=0)
    shuffled = data.groupby("study")[["time", "event"]].sample(frac=1, random_state=0)
    data[["time", "event"]] = shuffled.to_numpy()
    formula = "Surv(time, event) ~ tsp(genes, top=10) + (1 | study)"
    found = leave_one_study_out(formula, data, "glmm_ridge", eval_env=data.attrs)
    assert abs(found.intervals().estimate["glmm_ridge", "concordance"] - 0.5) < 0.05


def test_own_functions_give_scores_or_curves():
    def functions(training, held_out):
        assert not {"time", "event"} & set(held_out) and training.attrs["horizon"] == 1.5
        return [lambda t, x=x: np.exp(-0.3 * np.exp(x) * np.floor(t)) for x in held_out.x1]

    methods = [curves, functions, score, {"reversed": lambda *tables: curves(*tables)[::-1]}]
    found = leave_one_study_out(BARE, TRIAL, methods, horizon=1.5)
    for name in ("curves", "functions", "reversed"):
        assert_allclose(found.predictions[name], 1 - np.exp(-0.3 * np.exp(TRIAL.x1)))
        assert_allclose(found.scores.concordance[name], found.scores.concordance["score"])
    assert found.scores.brier["score"].isna().all()
    assert "Risk scores alone get no Brier score: 'score'." in notes(found)
    assert found.beats_null(new_studies=False)["score"]
    with pytest.raises(ValueError, match="does not score the training rows"):
        found.plot_risk_groups(cuts="training")
    with pytest.raises(ValueError, match="'score' has no predicted risks"):
        found.plot_calibration(method="score")


def test_undefined_scores_are_left_out_of_the_means():
    data = TRIAL.copy()
    data.loc[data.study == 1, "event"] = 0
    data.loc[(data.study == 2) & (data.time > 0.8), ["time", "event"]] = 0.8, 0
    data.loc[(data.study == 3) & (data.time > 0.8), ["time", "event"]] = 0.8, 1  # none survives
    found = leave_one_study_out(FORMULA, data, ["glmm", "per_study"], horizon=1.0)
    expected = [[True, False], [False, True], [False, False], [False, False]]
    # Without the fourth, no study has both events and follow-up to the horizon.
    per_study = [*expected[:3], [False, True]]
    assert found.scores.isna().to_numpy().tolist() == expected + per_study + expected
    assert (found.intervals().n_studies.drop("per_study", level="method") == 3).all()
    rows = found.predictions[(data.study == 1) & (data.time >= 1.0)]
    assert_allclose(found.scores.brier["glmm", 1], np.mean(rows.glmm**2))
    assert "Concordance is undefined in 1, where no event" in notes(found)
    assert "in 2, where follow-up ends before the horizon, so its mean is over 3 of 4" in notes(
        found
    )
    for plot in (found.plot, found.plot_roc, found.plot_calibration, found.plot_risk_groups):
        plot().canvas.draw()


def test_a_study_that_is_its_own_stratum_has_no_brier_score(result):
    found = leave_one_study_out(FORMULA + " + strata(study)", TRIAL, ["glmm", "per_study"])
    assert_allclose(found.scores.concordance["glmm"], result.scores.concordance["glmm"], atol=0.02)
    assert found.scores.brier.notna().tolist() == [False] * 8 + [True] * 4
    assert "No other study follows" in notes(found) and "No method beats" not in notes(found)
    assert found.beats_null(new_studies=False).all()
    assert len(found.plot_roc().axes[0].lines) == 6


def test_other_strata_keep_their_baselines():
    formula, new = FORMULA + " + strata(sex)", TRIAL[TRIAL.study == 2]
    found = leave_one_study_out(formula, TRIAL, "glmm", horizon=1.0, ties="breslow")
    fit = penalized_glmm(formula, TRIAL.drop(new.index), ties="breslow").fit()
    expected = 1 - fit.predict(new, "survival", times=[1.0])[1.0]
    assert_allclose(found.predictions.glmm[new.index], expected, atol=1e-6)


def test_split_rows_keep_their_concordance_and_have_no_horizon(result):
    early = TRIAL.assign(start=0.0, time=TRIAL.time / 2, event=0)
    split = pd.concat([early, TRIAL.assign(start=early.time)], ignore_index=True)
    formula = FORMULA.replace("Surv(", "Surv(start, ")
    found = leave_one_study_out(formula, split, ["glmm", "per_study", score])
    whole = leave_one_study_out(FORMULA, TRIAL, score)
    assert_allclose(found.scores.concordance["score"], whole.scores.concordance["score"])
    assert_allclose(found.scores.concordance["glmm"], result.scores.concordance["glmm"], atol=0.01)
    assert found.horizon is None and found.scores.brier.isna().all()
    assert "Start-stop rows get no Brier score" in notes(found)
    found.plot_risk_groups().canvas.draw()
    for refused in (found.plot_roc, found.plot_calibration, found.calibration):
        with pytest.raises(ValueError, match="start-stop rows do not have"):
            refused()
    with pytest.raises(ValueError, match="Leave out horizon="):
        leave_one_study_out(formula, split, horizon=1.0)


def test_weights_units_and_order_change_nothing():
    counts = np.arange(len(TRIAL)) % 3
    repeated = TRIAL.iloc[TRIAL.index.repeat(counts)].assign(time=lambda rows: 365 * rows.time)
    first = leave_one_study_out(FORMULA, TRIAL, "pooled", freq_weights=counts)
    second = leave_one_study_out(FORMULA, repeated[::-1], "pooled")
    second = pickle.loads(pickle.dumps(second))
    for table in ("intervals", "differences", "calibration"):
        both = (getattr(found, table)(by_study=True) for found in (first, second))
        assert_allclose(*both, atol=1e-5)


def test_true_risks_are_calibrated():
    data = simulate_survival(20_000, 1, 2, effects=[1.0], sd=0.0, log_hazards={0: -1.2}, rng=0)
    methods = {"half": lambda *tables: curves(*tables) ** 0.5}
    found = leave_one_study_out(BARE, data, [curves, methods], horizon=2.0).calibration()
    assert_allclose(found.estimate[:4], [0.0, 1.0, np.log(2), 1.0], atol=0.04)


def test_risk_groups_are_cut_in_the_training_studies(result):
    new, rest = TRIAL[TRIAL.study == 2], TRIAL[TRIAL.study != 2]
    fit = penalized_glmm(FORMULA, rest).fit()
    cut = np.median(rest[fit.fe_params.index] @ fit.fe_params)
    groups = [rows for _, rows in new.groupby(fit.predict(new) > cut)]
    ax = result.plot_risk_groups(studies=2).axes[0]
    for line, rows in zip(ax.lines, groups, strict=True):
        assert_allclose(line.get_ydata()[1:-1], SurvfuncRight(rows.time, rows.event).surv_prob)
    at_risk = [str((rows.time >= time).sum()) for rows in groups for time in ax.get_xticks()]
    assert [text.get_text() for text in ax.texts] == ["At risk", *at_risk]
    marked = pd.concat([rows.assign(high=k) for k, rows in enumerate(groups)])
    both = pd.concat([marked, marked.assign(study=0)], ignore_index=True)
    own = hetglmm.glmm("Surv(time, event) ~ high + (1 | study)", both).fit().heterogeneity("high")
    cells = np.exp(own.studies.loc[2, ["estimate", "ci_lower", "ci_upper"]].astype(float))
    assert ax.get_title().endswith("HR {:.2f} ({:.2f} to {:.2f})".format(*cells))
    ax = result.plot_risk_groups(studies=2, cuts="own", n_groups=4).axes[0]
    assert [text.get_text() for text in ax.texts[1 :: len(ax.get_xticks())]] == ["25"] * 4
    assert len(result.plot_risk_groups(method="null").axes) == 4


def test_roc_and_calibration_plots_are_at_the_horizon(result):
    *studies, mean, _ = result.plot_roc().axes[0].lines
    areas = [
        np.sum(np.diff(x) * (y[1:] + y[:-1])) / 2
        for x, y in (line.get_data() for line in [*studies, mean])
    ]
    assert_allclose(areas[:-1], [HORIZON_AUC.value(s, "glmm") for s in result.samples.values()])
    assert f"Mean: {areas[-1]:.2f} (" in mean.get_label()
    rows = TRIAL[TRIAL.study == 1].assign(risk=result.predictions.glmm)
    bins = [own for _, own in rows.groupby(pd.qcut(rows.risk, 5), observed=True)]
    expected = [[own.risk.mean(), 1 - kaplan_meier(own, result.horizon)] for own in bins[2:]]
    assert_allclose(result.plot_calibration().axes[0].lines[0].get_xydata()[2:], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 1e3}, "follow-up ends at"),
        ({"horizon": -1}, "The first event is at"),
        ({"horizon": np.nan}, "The first event is at"),
        ({"horizon": "1y"}, "horizon must be one number"),
        ({"methods": "meta_lasso"}, "needs a binary response"),
        ({"methods": {"f": lambda *tables: curves(*tables).to_numpy()}}, "rows by times"),
        ({"methods": {"f": lambda *t: pd.DataFrame(curves(*t).to_numpy())}}, "are not times"),
        ({"methods": {"f": lambda *tables: 9 * curves(*tables)}}, "between 0 and 1"),
        ({"methods": curves, "horizon": 0.2}, "from time 0.5 on"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        leave_one_study_out(FORMULA, TRIAL, **options)


def test_bad_requests(result):
    with pytest.raises(ValueError, match="All the events are in study 3"):
        leave_one_study_out(FORMULA, TRIAL.assign(event=TRIAL.event * (TRIAL.study == 3)))
    with pytest.raises(ValueError, match="horizon= is for Cox models"):
        leave_one_study_out("event ~ x1 + (1 | study)", TRIAL, horizon=1.0)
    with pytest.raises(ValueError, match="needs the response Surv"):
        leave_one_study_out("event ~ x1 + (1 | study)", TRIAL, "null").plot_risk_groups()
    refused = {"n_groups": 7, "studies": "Rome", "cuts": "best", "ax": pyplot.subplots()[1]}
    for name, value in refused.items():
        with pytest.raises(ValueError, match="studies=" if name == "ax" else name):
            result.plot_risk_groups(**{name: value})

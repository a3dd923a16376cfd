"""The intervals, verdict and plots of a validation, with predictions that are cheap or given."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from hetglmm import leave_one_study_out


def draw(sizes, slope=1.5, seed=0, spread=0.0):
    rng = np.random.default_rng(seed)
    study = np.repeat(np.arange(len(sizes)), sizes)
    x, z = rng.normal(size=(2, len(study)))
    y = rng.binomial(1, expit((slope + spread * rng.normal(size=len(sizes)))[study] * x))
    return pd.DataFrame({"y": y, "x": x, "z": z, "study": study})


def validate(table, formula="y ~ x + (1 | study)", **linear):
    methods = {name: lambda _, new, e=code: expit(new.eval(e)) for name, code in linear.items()}
    return leave_one_study_out(formula, table, methods)


@pytest.fixture(scope="module")
def result():
    table = draw([150, 200, 250, 3000], spread=1.0)
    return validate(table, good="1.5 * x", noisy="x + z")


def test_the_mean_has_nadeau_and_bengios_interval(result):
    gaps = result.scores.auc["good"] - result.scores.auc["null"]
    reach = stats.t.ppf(0.9, 3) * gaps.std() * np.sqrt(1 / 4 + 1 / 3)
    expected = [gaps.mean(), gaps.mean() - reach, gaps.mean() + reach, 4]
    np.testing.assert_allclose(result.differences(alpha=0.2).loc["good", "auc"], expected)


def test_studies_that_agree_exactly_keep_their_sampling_error():
    table = pd.concat([draw([80]).assign(study=k) for k in range(3)])
    same = validate(table, good="x")
    own = same.differences(by_study=True).loc["good", "brier", 0]
    mean = same.differences().loc["good", "brier"]
    ratio = (mean.ci_upper - mean.ci_lower) / (own.ci_upper - own.ci_lower)
    assert ratio == pytest.approx(np.sqrt(1 / 3 + 1 / 2), rel=0.03)


def test_a_large_study_has_delongs_and_the_paired_t_interval(result):
    rows = result.predictions.query("study == 3")
    cases, controls = (rows[rows.observed == y] for y in (1, 0))
    good, noisy = (np.greater.outer(cases[m].values, controls[m].values) for m in ("good", "noisy"))
    wins = good.astype(float) - noisy
    se = np.sqrt(wins.mean(1).var(ddof=1) / len(cases) + wins.mean(0).var(ddof=1) / len(controls))
    losses = [(rows[method] - rows.observed) ** 2 for method in ("good", "noisy")]
    found = result.differences("noisy", by_study=True)
    for score, limits in [
        ("auc", stats.norm.interval(0.95, wins.mean(), se)),
        ("brier", stats.ttest_rel(*losses).confidence_interval()),
    ]:
        np.testing.assert_allclose(found.loc["good", score, 3].iloc[1:], limits, atol=1e-4)


def test_a_perfect_small_study_is_still_uncertain():
    table = draw([12, 12, 12]).assign(y=lambda t: t.x > 0)
    perfect = validate(table, sure="1000 * x")
    found = perfect.intervals(by_study=True).loc["sure"]
    assert (found.loc["auc"].estimate == 1).all()
    assert (found.loc["auc"].ci_lower < 0.9).all()
    assert (found.loc["brier"].ci_upper > 0.1).all()
    assert perfect.calibration().estimate.isna()["sure", "slope"]


def test_exact_predictions_of_a_measurement():
    table = draw([50] * 4).assign(y=lambda t: t.x)
    exact = leave_one_study_out("y ~ x + (1 | study)", table, {"a": lambda _, new: new.x})
    found = exact.intervals().loc["a"].iloc[:, :3]
    np.testing.assert_allclose(found, np.outer([0, 0, 1], [1, 1, 1]), atol=1e-9)
    np.testing.assert_allclose(exact.calibration().estimate["a"], [0, 1], atol=1e-9)


def test_each_studys_interval_covers():
    table = draw([40] * 300)
    found = validate(table, a="x + z").intervals(by_study=True).loc["a"]
    large = draw([200_000], seed=1)
    y, p = large.y, expit(large.x + large.z)
    peers = {"brier": metrics.brier_score_loss, "log_loss": metrics.log_loss}
    peers |= {"auc": metrics.roc_auc_score, "median_error": metrics.median_absolute_error}
    for score, peer in peers.items():
        truth, own = peer(y, p), found.loc[score]
        assert 0.91 <= ((own.ci_lower <= truth) & (truth <= own.ci_upper)).mean() <= 0.99


def test_classification_and_calibration_match_their_references(result):
    rows = result.predictions.query("study == 0")
    (tn, fp), (fn, tp) = metrics.confusion_matrix(rows.observed, rows.noisy >= 0.3)
    found = result.classification(0.3, by_study=True).loc["noisy"].xs(0, level="study")
    for (_, row), hits, misses in zip(
        found.iterrows(), [tp, tn] * 2, [fn, fp, fp, fn], strict=True
    ):
        limits = proportion_confint(hits, hits + misses, method="wilson")
        np.testing.assert_allclose(row, [hits / (hits + misses), *limits])

    rows = result.predictions.query("study == 3")
    X, family = sm.add_constant(logit(rows.noisy)), sm.families.Binomial()
    found = result.calibration(by_study=True).loc["noisy"].xs(3, level="study")
    for name, model in [
        ("slope", sm.GLM(rows.observed, X, family)),
        ("intercept", sm.GLM(rows.observed, X[["const"]], family, offset=X.noisy)),
    ]:
        fit = max(model.fit(), model.fit(cov_type="HC0"), key=lambda fit: fit.bse.iloc[-1])
        assert found.estimate[name] == pytest.approx(fit.params.iloc[-1])
        np.testing.assert_allclose(found.loc[name].iloc[1:], fit.conf_int().iloc[-1], atol=2e-4)


def test_counts_of_successes_equal_their_single_rows():
    table = draw([100] * 3).round()
    counts = table.groupby(["study", "x"]).y.agg(s="sum", n="size").reset_index()
    grouped = validate(counts, "cbind(s, n - s) ~ x + (1 | study)", a="x")
    for name in ("intervals", "differences", "classification", "calibration"):
        tables = [getattr(v, name)(by_study=True) for v in (grouped, validate(table, a="x"))]
        pd.testing.assert_frame_equal(*tables, atol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "slope", "code", "beats", "words"),
    [
        ([300] * 6, 1.5, "1.5 * x", True, ["Better than the base rate in Brier score, for new"]),
        ([300] * 2, 1.5, "1.5 * x", False, ["in these 2 studies"]),
        ([300] * 6, 0.0, "x", False, ["No method beats the base rate", "Worse than"]),
        ([300] * 6, 1.5, "x + 4", False, ["No method beats the base rate", "not calibrated"]),
    ],
)
def test_the_verdict(sizes, slope, code, beats, words):
    found = validate(draw(sizes, slope), a=code)
    notes = " ".join(found.summary().notes)
    assert found.beats_null().to_dict() == {"a": beats}
    assert all(part in notes for part in words)
    assert ("not calibrated" in notes) == ("not calibrated" in words)


def test_roc_curves_are_within_studies(result):
    figure = result.plot_roc(methods=["noisy", "null"])
    areas = [metrics.auc(*line.get_data()) for line in figure.axes[0].lines[:2]]
    np.testing.assert_allclose(areas, [result.scores.auc["noisy"].mean(), 0.5])
    areas = [metrics.auc(*line.get_data()) for line in result.plot_roc().axes[0].lines[:4]]
    np.testing.assert_allclose(areas, result.scores.auc["good"])


def test_plots_draw_the_numbers_of_the_tables(result):
    ax = result.plot_scores(score="auc", reference="noisy").axes[0]
    gaps = result.scores.auc["good"] - result.scores.auc["noisy"]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), gaps)
    ax.clear()
    assert result.plot_calibration(ax, method="noisy") is ax.figure
    rows = result.predictions.query("study == 0")
    fifths = rows.groupby(pd.qcut(rows.noisy, 5), observed=True)[["noisy", "observed"]].mean()
    np.testing.assert_allclose(ax.lines[0].get_xydata(), fifths)


def test_names_stay_text_in_plots():
    odd = r"_$\bad{$"
    found = validate(draw([40] * 3).assign(study=lambda t: odd + t.study.astype(str)), **{odd: "x"})
    for plot in (found.plot, found.plot_scores, found.plot_roc, found.plot_calibration):
        figure = plot()
        figure.canvas.draw()
        assert "bad" in figure.axes[0].get_legend().get_texts()[0].get_text()

"""A model with random effects, from the formula to the saved file."""

import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError
from scipy import special, stats
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

import curetree
from _modelkit.results.tabulating import with_interval
from curetree.datasets import simulate_centres

pytestmark = pytest.mark.filterwarnings("ignore::curetree.FollowUpWarning")

BOTH = "logit(arm, (1 | centre)) | cox(arm, (1 | centre))"
TRIAL = simulate_centres(480, 12, 2, incidence_sd=0.9, latency_sd=0.5)
TRIAL["centre"] = "site " + TRIAL.centre.astype(str)
NEW = pd.DataFrame({"arm": [1, 1, 1, 0], "centre": ["site 3", "elsewhere", None, "site 7"]})


def fit(right=BOTH, table=TRIAL, **options):
    return curetree.mixture_cure(f"Surv(t, d) ~ {right}", table, **options).fit()


@pytest.fixture(scope="module")
def res():
    return fit()


def test_the_effects_are_named_by_their_parts(res):
    names = ["incidence:Intercept", "latency:Intercept"]
    assert list(res.cov_re["centre"]) == list(res.random_effects["centre"]) == names
    truth = TRIAL.groupby("centre")[["incidence_effect", "latency_effect"]].first()
    gaps = res.random_effects["centre"].to_numpy() - (truth - truth.mean()).to_numpy()
    assert (np.abs(gaps) < 3 * res.random_effects_se["centre"].to_numpy()).all()
    assert res.n_params == len(res.params) + 3
    assert fit("arm | arm").cov_re == {}


def test_a_double_bar_makes_effects_independent():
    res = fit("logit(arm, (arm | centre)) | weibull(arm, (1 || centre))")
    assert not res.cov_re["centre"].iloc[2, :2].any()
    assert res.n_params == len(res.params) + 4


def test_labels_order_and_units_do_not_matter(res):
    table = TRIAL.sample(frac=1, random_state=0)
    number = table.centre.str[5:].astype(float)
    for centre in number, pd.Categorical(number, [99.0, *range(12, 0, -1)]):
        other = fit(table=table.assign(centre=centre, t=table.t * 365))
        assert_allclose(other.conf_int(), res.conf_int(), atol=1e-5)
        assert_allclose(other.predict({"arm": 1, "centre": 3}), res.predict(NEW)[:1], atol=1e-6)


def test_a_slope_far_from_zero_gives_the_same_fit():
    near, far = (
        fit("logit(age, (age | centre)) | weibull(1)", TRIAL.assign(age=age))
        for age in (TRIAL.age, 2000 + 1e3 * TRIAL.age)
    )
    assert far.converged and far.llf == pytest.approx(near.llf, abs=1e-6)
    assert_allclose(far.predict(), near.predict(), atol=1e-5)


def test_frequencies_stand_for_repeated_rows():
    table, right = TRIAL[:150], "logit(arm, (1 | centre)) | cox(arm)"
    counts = np.arange(150) % 3
    weighted, repeated = (
        fit(right, table, freq_weights=counts),
        fit(right, table.loc[table.index.repeat(counts)]),
    )
    assert weighted.llf == pytest.approx(repeated.llf, abs=1e-3)
    assert_allclose(weighted.cure_by_centre(), repeated.cure_by_centre(), atol=1e-3)


def test_each_row_is_predicted_by_its_own_rule(res):
    together = res.get_prediction(NEW, "survival", [1, 3]).summary_frame()
    for row in 0, 1:
        alone = res.get_prediction(NEW[row : row + 1], "survival", [1, 3]).summary_frame()
        assert_allclose(together.loc[row], alone, atol=1e-7)
    assert_allclose(together.loc[2], together.loc[1])
    assert_allclose(res.predict({"arm": 1}), res.predict(NEW)[1:2])
    assert (together.ci_lower < together.predicted).all() and (
        together.predicted < together.ci_upper
    ).all()
    assert res.cure_fraction == pytest.approx(res.predict(TRIAL[["arm"]]).mean())


def test_a_large_centres_band_is_that_of_its_own_patients():
    """The baseline and the effects are each far less certain than their sum."""
    table = simulate_centres(4000, 4, 1, incidence_sd=1.0, latency_sd=0.8, correlation=0)
    res = fit("logit((1 | centre)) | cox((1 | centre))", table, tail="zero")
    alone = fit("1 | 1", table[table.centre == 2], tail="zero")
    ratio = res.get_prediction({"centre": 2}).se / alone.cure_fraction_se
    assert ratio.item() == pytest.approx(1, abs=0.05)
    ours, own = (one.get_prediction({"centre": 2}, "survival", 1).se for one in (res, alone))
    assert 0.7 < (ours / own).iloc[0, 0] < 1.05


def test_with_large_centres_the_limits_are_those_of_their_known_effects():
    table = simulate_centres(8000, 8, 5, incidence_sd=1.5, latency_sd=0)
    res = fit("logit((1 | centre)) | weibull(1)", table)
    levels = special.logit(1 - res.cure_by_centre().cure_rate)
    exact = levels.std() * np.sqrt(7 / stats.chi2.ppf([0.975, 0.025], 7))
    assert_allclose(res.variance_components().iloc[0, 1:], exact, rtol=0.1)
    margin = np.diff(res.conf_int().iloc[0])[0] / 2
    assert margin == pytest.approx(stats.t.ppf(0.975, 7) * levels.sem(), rel=0.06)
    width = np.diff(special.logit(res.cure_prediction_interval()))[0] / 2
    assert width == pytest.approx(stats.t.ppf(0.975, 7) * levels.std() * (9 / 8) ** 0.5, rel=0.06)


def test_a_centres_cure_rate_is_that_of_all_patients_in_it(res):
    rates = res.cure_by_centre()
    assert rates.cure_rate["site 5"] == pytest.approx(
        res.predict(TRIAL.assign(centre="site 5")).mean(), abs=1e-4
    )
    assert rates.events.to_dict() == TRIAL.groupby("centre").d.sum().to_dict()
    (lower, upper), (inner, outer) = res.cure_prediction_interval(), res.cure_fraction_conf_int()
    assert lower < inner < outer < upper
    text = str(res.summary())
    assert f"Lowest: {rates.cure_rate.idxmin()}" in text and f"{upper:.3f}" in text
    assert f"{lower:.1%} to {upper:.1%}" in " ".join(res.table().notes)
    with pytest.raises(ValueError, match="same cure rate"):
        fit("logit(arm) | weibull((1 | centre))").cure_by_centre()


def test_a_centre_without_events_and_one_of_one_row_are_fitted():
    table = TRIAL.assign(d=TRIAL.d * (TRIAL.centre != "site 1"))
    table.loc[5, "centre"] = "lone"
    rates = (res := fit(table=table)).cure_by_centre()
    assert res.converged and rates.cure_rate.idxmax() == "site 1"
    assert (rates.ci_upper - rates.ci_lower).idxmax() == "lone"


def test_a_subgroup_without_events_is_named():
    with pytest.warns(PerfectSeparationWarning, match="incidence:arm"):
        res = fit(
            "logit(arm, (1 | centre)) | cox((1 | centre))",
            TRIAL.assign(d=TRIAL.d * (1 - TRIAL.arm)),
        )
    assert res.converged and np.isfinite(res.variance_components().ci_upper.iloc[0])


def test_a_variance_that_runs_away_is_named():
    pairs = TRIAL[:60].assign(centre=range(60), t=lambda own: own.t.where(own.d == 1, 20))
    with pytest.warns(ConvergenceWarning):
        res = fit("logit((1 | centre)) | weibull(1)", pd.concat([pairs, pairs]))
    assert "grows without limit" in " ".join(str(res.summary()).split())
    assert res.conf_int().isna().all().all() and np.isnan(res.cure_prediction_interval()).all()


def test_a_tree_splits_on_a_centres_covariate_only_if_it_matters():
    table = simulate_centres(3000, 40, 0, incidence_sd=1.0)
    table["volume"] = np.random.default_rng(3).normal(size=41)[table.centre]
    table["region"] = table.centre % 8
    formula = "tree(arm, volume, C(region){}) | cox(arm)"
    assert fit(formula.format(""), table).importance()[["volume", "region"]].any()
    found = fit(formula.format(", (1 | centre)"), table).importance()
    assert found["arm"] > 0 == found["volume"] == found["region"]
    table["volume"] = table.incidence_effect + 0.4 * table.volume
    assert fit(formula.format(", (1 | centre)"), table).importance()["volume"] > 0.1


def test_a_slope_varies_beside_baselines_of_each_centre():
    right = "logit(arm) | cox(arm, strata(centre), (0 + arm | centre))"
    table = TRIAL.assign(t=TRIAL.t * np.exp(-TRIAL.arm * TRIAL.incidence_effect * TRIAL.d))
    res, recoded = (
        fit(right, table, tail="zero"),
        fit(right, table.assign(arm=1 - table.arm), tail="zero"),
    )
    assert res.cov_re["centre"].iloc[0, 0] > 0.1
    assert_allclose(recoded.cov_re["centre"], res.cov_re["centre"], rtol=1e-3)
    assert_allclose(res.predict(table, "survival", 1), res.predict(None, "survival", 1))


def test_update_and_compare_test_a_variance_at_its_boundary(res):
    smaller = res.update(". ~ . | . - (1 | centre)")
    plain = smaller.update(". ~ . - (1 | centre)")
    assert plain.llf == fit("arm | arm").llf
    table = curetree.compare(plain, smaller, res)
    chi2 = table.chi2.to_numpy()
    assert table.pvalue.iloc[1] == pytest.approx(stats.chi2.sf(chi2[1], 1) / 2)
    assert table.pvalue.iloc[2] == pytest.approx(stats.chi2.sf(chi2[2], [1, 2]).mean())
    with pytest.raises(PatsyError, match="no term"):
        smaller.update(". ~ . | . - (1 | centre)")
    other = plain.update(". ~ . + age | . + age + (1 | centre)")
    assert "not nested" in curetree.compare(smaller, other).note.iloc[1]


def test_the_likelihood_of_the_coefficients_peaks_at_the_fit(res):
    assert res.model.loglike(res.params) == pytest.approx(res.llf)
    assert_allclose(res.model.score(res.params), 0, atol=1e-2)
    assert res.model.loglike(res.params + 0.1) < res.llf


def test_resamples_and_folds_take_whole_centres(res):
    boot = res.bootstrap(12, rng=0)
    assert boot.replicates.equals(res.bootstrap(12, rng=0, n_jobs=2).replicates)
    assert boot.bse.iloc[0] > 1.5 * fit("arm | arm").bse.iloc[0]
    assert_allclose(boot.get_prediction(NEW).se[::3], res.get_prediction(NEW).se[::3])
    held = curetree.cross_validate(
        [res.model.formula, "Surv(t, d) ~ 1 | 1"], TRIAL, 3, rng=0
    ).predictions
    rows = TRIAL.loc[held.index.get_level_values(1)].assign(fold=held.index.get_level_values(0))
    assert (rows.groupby("centre").fold.nunique() == 1).all()
    first = rows[rows.fold == 0]
    without = fit(table=TRIAL.drop(first.index))
    assert_allclose(held.iloc[: len(first), 0], without.predict(first), atol=1e-3)


def test_simulations_draw_new_centres_unless_conditional(res):
    rates = res.predict().groupby(TRIAL.centre).mean()
    for conditional in True, False:
        drawn = res.simulate(30, rng=0, conditional=conditional).groupby(level=1).mean()
        own = drawn.cured.groupby(TRIAL.centre).mean()
        assert_allclose(
            own, rates if conditional else res.cure_fraction, atol=0.05 if conditional else 0.1
        )
    drawn = res.simulate(30, rng=0, conditional=True)
    early = ((drawn.time < 0.5) & (drawn.event == 1)).groupby(level=1).mean()
    expected = 1 - res.predict(None, "survival", 0.5).iloc[:, 0]
    assert_allclose(*(one.groupby(TRIAL.centre).mean() for one in (early, expected)), atol=0.04)


def test_a_file_keeps_the_centres_only_if_asked(res, tmp_path):
    path = tmp_path / "fit.zip"
    res.save(path)
    assert b"site" not in zipfile.ZipFile(path).read("model.json")
    loaded = curetree.load(path)
    with pytest.warns(UserWarning, match="every one of them as new"):
        assert_allclose(loaded.predict(NEW)[:3], res.predict(NEW)[1])
    assert loaded.cure_prediction_interval(0.2) == res.cure_prediction_interval(0.2)
    assert loaded.conf_int().equals(res.conf_int()) and "not saved" in str(loaded.summary())
    with pytest.raises(ValueError, match="group_effects=True"):
        loaded.cure_by_centre()
    for options, which in ({"group_effects": True}, ["cure"]), ({"rows": True}, ["survival", 1]):
        res.save(path, **options)
        for loaded in curetree.load(path), pickle.loads(pickle.dumps(res)):
            assert str(loaded.summary()) == str(res.summary())
            ours, theirs = (
                one.get_prediction(NEW, *which).summary_frame() for one in (loaded, res)
            )
            assert_allclose(ours, theirs, atol=1e-6)
    with pytest.raises(ValueError, match="name groups of 'centre'"):
        fit("logit((1 | centre)) | cox(strata(centre))", tail="zero").save(path)


def test_plots_show_the_fit(res):
    ax = res.plot_centres().axes[0]
    rates = res.cure_by_centre().cure_rate.sort_values()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(rates.index)
    assert_allclose(ax.collections[1].get_offsets()[:, 0], rates)
    assert res.plot_fit().axes[0].lines[-1].get_ydata()[0] == pytest.approx(res.predict().mean())
    assert len(res.plot_survival(NEW[::3]).axes[0].lines) == 2
    assert_allclose(res.plot_cure().axes[0].lines[0].get_ydata()[1], res.predict(NEW)[1])


def test_scikit_learn_takes_groups(res):
    X, y = TRIAL[["arm"]], np.rec.fromarrays([TRIAL.d == 1, TRIAL.t])
    model = curetree.sklearn.MixtureCureEstimator("logit(., (1 | groups))", "cox(., (1 | groups))")
    model.fit(X, y, groups=TRIAL.centre)
    assert_allclose(model.predict_cure_probability(X, TRIAL.centre), res.predict())
    assert_allclose(model.predict_cure_probability(X), res.predict(X))
    with pytest.raises(ValueError, match="groups="):
        model.fit(X, y)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("arm + (1 | centre)", "hetglmm.glmm"),
        ("logit(arm, 1 | centre) | cox(arm)", "parentheses"),
        ("logit((1 | centre)) | cox((1 | arm))", "one factor.*'centre' and 'arm'"),
        ("logit((1 | centre/arm)) | 1", "one factor"),
        ("logit((1 | same)) | 1", "one level"),
        ("logit((1 | patient)) | 1", "one patient"),
        ("logit((1 | sloppy)) | 1", "Site 1"),
        ("logit((0 | centre)) | 1", "no effects"),
        ("logit((1 | centre), (arm | centre)) | 1", "adds nothing"),
        ("logit((latency_effect | centre)) | 1", "constant within"),
        ("logit((arm * age | centre)) | cox((arm + age | centre))", "limit"),
        ("1 | cox(strata(centre), (1 | centre))", "baseline of its own"),
        ("tree(age, (arm | centre)) | 1", "only \\(1 \\| centre\\)"),
        ("tree(age, (1 | centre), splits='cart') | 1", "cluster='centre'"),
        ("spline(age, (1 | centre)) | 1", "cluster='centre'"),
        ("logit((1 | centre)) | aft(arm)", "cluster='centre'"),
        ("logit(age, (1 | centre), penalty='mcp') | 1", "cluster='centre'"),
    ],
)
def test_what_cannot_be_fitted_is_refused(right, message):
    sloppy = TRIAL.centre.mask(TRIAL.index == 0, "Site 1")
    with pytest.raises((ValueError, PatsyError), match=message):
        fit(right, TRIAL.assign(same=1, patient=TRIAL.index, sloppy=sloppy))


def test_a_table_shows_a_standard_deviation_that_has_no_upper_limit():
    assert with_interval(np.array([0.5, 0.0, np.inf]), 2) == "0.50 (0.00 to ∞)"

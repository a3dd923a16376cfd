"""Errors by cluster, against refits without each cluster."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import curetree
from curetree.datasets import simulate_centres

pytestmark = pytest.mark.filterwarnings("ignore::curetree.FollowUpWarning")

TRIAL = simulate_centres(1500, 10, 4, incidence_sd=0.5, latency_sd=0.3)
TRIAL["volume"] = TRIAL.centre % 2
NEW = {"arm": 1, "volume": 0}


def fit(right="arm + volume | arm", table=TRIAL, cluster="centre", **options):
    return curetree.mixture_cure(f"Surv(t, d) ~ {right}", table, cluster=cluster, **options).fit()


@pytest.mark.parametrize(("latency", "tail"), [("cox", "zero"), ("weibull", None)])
def test_the_errors_are_the_jackknifes(latency, tail):
    def quantities(res):
        curve = res.predict(NEW, "survival", [0.5, 1.5]).iloc[0]
        return [*res.params, res.cure_fraction, *res.predict(NEW, given=1), *curve]

    right = f"logit(arm, volume) | {latency}(arm)"
    res = fit(right, tail=tail)
    refits = [fit(right, TRIAL[TRIAL.centre != k], None, tail=tail) for k in range(1, 11)]
    expected = 3 * np.std(list(map(quantities, refits)), axis=0)
    curve = res.get_prediction(NEW, "survival", [0.5, 1.5]).se.iloc[0]
    found = [*res.bse, res.cure_fraction_se, *res.get_prediction(NEW, given=1).se, *curve]
    # The two corrections agree where each cluster has a tenth of the leverage, and nearly here.
    # But five clusters share each level of volume, so there the leverage is a fifth.
    expected[2] *= np.sqrt((1 - 1 / 5) / (1 - 1 / 10))
    assert_allclose(found, expected, rtol=0.08)
    assert res.params.equals(fit(right, cluster=None, tail=tail).params)


def test_tests_are_students_on_the_clusters_that_inform_them():
    res = fit(tail="zero")
    table = res.summary_frame()
    assert_allclose(table["df"].iloc[1:3], [9, 8], rtol=0.05)
    rare = fit(table=TRIAL.assign(volume=1.0 * (TRIAL.centre < 3)), tail="zero")
    assert rare.summary_frame()["df"].iloc[2] == pytest.approx(
        1.5, rel=0.15
    )  # Welch's, for 2 and 8
    assert_allclose(res.pvalues, 2 * stats.t.sf(table["t"].abs(), table["df"]))
    assert res.t_test("incidence:volume = 0").pvalue == pytest.approx(res.pvalues.iloc[2])
    assert "sandwich, by centre" in str(res.summary())
    compared = curetree.compare(res.update(". ~ . - volume | ."), res)
    assert compared.pvalue.iloc[1] == pytest.approx(res.pvalues.iloc[2])


def test_clusters_of_one_patient_give_about_the_usual_errors():
    res, plain = fit(cluster=TRIAL.index.to_numpy()), fit(cluster=None)
    assert_allclose(res.bse, plain.bse, rtol=0.08)


def test_copies_of_a_patient_add_no_precision():
    table = TRIAL[:300].assign(patient=range(300))
    once, thrice = (
        fit("arm | weibull(arm)", table, "patient", freq_weights=np.full(300, n)) for n in (1, 3)
    )
    assert_allclose(thrice.bse, once.bse, rtol=1e-4)


def test_what_one_cluster_settles_keeps_the_models_error():
    right = "logit(C(centre)) | cox(arm, strata(centre))"
    res, plain = (fit(right, cluster=cluster, tail="zero") for cluster in ("centre", None))
    assert_allclose(res.bse[:10], plain.bse[:10], rtol=0.05)
    ours, theirs = (one.get_prediction(TRIAL[:3], "survival", 1).se for one in (res, plain))
    assert_allclose(ours, theirs, rtol=0.15)


def test_arrays_and_labels_give_the_same_errors():
    res = fit()
    parts = TRIAL.t, TRIAL[["arm"]], TRIAL.d, TRIAL[["arm", "volume"]]
    assert_allclose(
        curetree.MixtureCure(*parts, cluster=-TRIAL.centre).fit().bse, res.bse, rtol=1e-5
    )
    gappy = fit(table=TRIAL.assign(centre=TRIAL.centre.astype(str).mask(TRIAL.index < 5)))
    assert_allclose(gappy.bse, fit(table=TRIAL[5:]).bse, rtol=1e-5)
    assert gappy.model.n_incomplete == 5
    assert "latency:centre" not in fit(". | .", TRIAL[["t", "d", "arm", "centre"]]).params


@pytest.mark.parametrize("right", ["tree(arm, age) | cox(arm)", "logit(arm) | aft(arm)"])
def test_resamples_take_whole_clusters(right):
    table = simulate_centres(400, 8, 0, incidence_sd=1.5)
    boot, plain = (fit(right, table, cluster).bootstrap(15, rng=0) for cluster in ("centre", None))
    assert boot.cure_fraction_se > 2 * plain.cure_fraction_se
    assert boot.summary_frame()["df"].max() <= 7


def test_a_saved_fit_keeps_its_errors(tmp_path):
    res = fit()
    for rows, which in (False, ["cure"]), (True, ["survival", 1]):
        res.save(tmp_path / "fit.zip", rows=rows)
        loaded = curetree.load(tmp_path / "fit.zip")
        assert str(loaded.summary()) == str(res.summary())
        ours, theirs = (one.get_prediction(NEW, *which).summary_frame() for one in (loaded, res))
        assert_allclose(ours, theirs, atol=1e-6)


def test_folds_are_no_more_than_the_clusters():
    table = TRIAL[TRIAL.centre < 4]
    scores = curetree.cross_validate("Surv(t, d) ~ arm | arm", table, cluster="centre", rng=0)
    folds, rows = (scores.predictions.index.get_level_values(level) for level in (0, 1))
    assert (
        scores.cv == 3 and pd.crosstab(folds, table.centre[rows].to_numpy()).gt(0).sum().max() == 1
    )


def test_bad_clusters_are_refused():
    for cluster, message in (
        ("center", "centre"),
        (np.ones(1500), "one level"),
        ([1, 2], "each row"),
    ):
        with pytest.raises(Exception, match=message):
            fit(cluster=cluster)
    with pytest.raises(ValueError, match="cannot name other groups"):
        fit("logit((1 | volume)) | 1")
    with pytest.raises(ValueError, match="strata"):
        fit().check_ph()

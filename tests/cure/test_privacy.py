"""A file without rows does not give single patients' covariates away."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from curetree import load, mixture_cure
from curetree.datasets import load_bmt, simulate

BMT = load_bmt()
PATIENTS = simulate(4, 200, rng=0)


def reloaded(res, tmp_path, **options):
    res.save(tmp_path / "model", **options)
    return load(tmp_path / "model")


def test_ages_cannot_be_read_from_the_steps_of_a_baseline(tmp_path):
    res = mixture_cure("Surv(t, d) ~ 1 | cox(age)", BMT).fit()
    truth = BMT[BMT.d == 1].drop_duplicates("t", keep=False).set_index("t").age

    def within_a_year(fit):
        with np.errstate(all="ignore"):
            at_risk = 1 / np.diff(-np.log(fit.baseline_survival), prepend=0.0)
            ages = np.log(-np.diff(at_risk)) / fit.latency_params["age"]
        return ((pd.Series(ages, fit.baseline_survival.index[:-1]) - truth).abs() < 1).sum()

    assert within_a_year(res) > 50 and within_a_year(reloaded(res, tmp_path)) <= 3


@pytest.mark.parametrize("tail", ["zero", "power"])
@pytest.mark.parametrize("time", ["time", "np.ceil(time)"])
def test_a_loaded_hazard_is_within_an_eighth_of_its_error(time, tail, tmp_path):
    res = mixture_cure(f"Surv({time}, event) ~ z1 | z3 + strata(z2)", PATIENTS, tail=tail).fit()
    curves = res.get_prediction(PATIENTS[:10], "latency")
    hazard, error = -np.log(curves.predicted + 1e-300), curves.se / (curves.predicted + 1e-300)
    loaded = -np.log(reloaded(res, tmp_path).predict(PATIENTS[:10], "latency") + 1e-300)
    assert 0 < (np.abs(loaded - hazard) / error).max(axis=None) <= 1 / 8
    whole = reloaded(res, tmp_path, rows=True)
    assert_allclose(whole.predict(PATIENTS[:10], "latency"), curves.predicted)


def test_residual_times_are_rounded(tmp_path):
    res = mixture_cure("Surv(t, d) ~ 1 | aft(age)", BMT).fit()
    exact, saved = (
        one.record.estimates.parts.latency.errors.data.steps.grid
        for one in (res, reloaded(res, tmp_path))
    )
    assert not np.isin(exact, saved).any()
    assert np.abs(exact[:, None] - saved).min(axis=1).max() < exact.std() / np.sqrt(83) / 7


@pytest.mark.parametrize("before", [(), (StandardScaler(),)])
def test_a_learner_that_keeps_a_column_needs_rows(before, tmp_path):
    def fitted(count):
        steps = *before, QuantileTransformer(n_quantiles=count), LogisticRegression()
        scope = {"own": make_pipeline(*steps)}
        return mixture_cure(
            "Surv(time, event) ~ learner(own, z3) | 1", PATIENTS, eval_env=scope
        ).fit()

    with pytest.raises(ValueError, match=r"own values.*at most 20 quantiles"):
        fitted(150).save(tmp_path / "model")
    assert reloaded(fitted(20), tmp_path).predict(PATIENTS).notna().all()


def test_the_bins_of_a_booster_are_left_out(tmp_path):
    own = HistGradientBoostingClassifier(max_iter=2, max_depth=2)  # noqa: F841
    res = mixture_cure("Surv(time, event) ~ learner(own, z3) | 1", PATIENTS).fit()
    assert_allclose(reloaded(res, tmp_path).predict(PATIENTS), res.predict(PATIENTS))
    content, values = zipfile.ZipFile(tmp_path / "model").read("arrays.bin"), np.sort(PATIENTS.z3)
    assert sum(edge.tobytes() in content for edge in (values[1:] + values[:-1]) / 2) < 50


@pytest.mark.parametrize("latency", ["aft()", "aft(z1)"])
def test_a_loaded_curve_keeps_its_steps_at_the_visits(latency, tmp_path):
    res = mixture_cure(f"Surv(np.ceil(t / 10), d) ~ 1 | {latency}", BMT.assign(z1=BMT.mtx)).fit()
    loaded, patients = reloaded(res, tmp_path), {"z1": [0, 1]}
    assert_allclose(
        loaded.predict(patients, "survival"), res.predict(patients, "survival"), atol=0.03
    )


def test_strata_that_are_patients_need_rows(tmp_path):
    res = mixture_cure(
        "Surv(time, event) ~ 1 | strata(pair)", PATIENTS.assign(pair=np.arange(200) // 2)
    ).fit()
    with pytest.raises(ValueError, match="single patients"):
        res.save(tmp_path / "model")
    assert reloaded(res, tmp_path, rows=True).llf == res.llf


def test_an_unsettled_rank_fit_predicts_without_rows(tmp_path):
    with pytest.warns(PerfectSeparationWarning):
        res = mixture_cure("Surv(t, d) ~ I((d == 0) & (age > 35)) | aft(mtx)", BMT).fit()
    loaded = reloaded(res.bootstrap(4, rng=0), tmp_path)
    assert loaded.get_prediction(BMT[BMT.d == 1][:1], "survival", [300]).se.notna().all(axis=None)

"""Fits through the public interface, against smcure and against exact reductions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.survival.followup import sort_rows
from _modelkit.survival.kaplan_meier import kaplan_meier
from curetree import MixtureCure, mixture_cure
from curetree.datasets import load_bmt, load_colon, load_nwtco, simulate
from curetree.design import incidences
from curetree.fitting import problem
from curetree.likelihood.em import maximize
from tests.references import cases
from tests.references.tables import colon

IN_R = cases("recorded/smcure") | {"colon": cases("plain_em")["logit"]}
BMT = load_bmt()


def words(results):
    return " ".join(results.summary().as_text().split())


@pytest.mark.parametrize("case", IN_R)
def test_matches_smcure_and_a_plain_em_in_r(case):
    reference = IN_R[case]
    spec = reference["model"]
    data = colon() if case == "colon" else BMT.assign(dfs_time=BMT.t, dfs_event=BMT.d)
    incidence, latency = (", ".join(spec[f"{part}_terms"]) for part in ("incidence", "latency"))
    parts = f"logit({incidence}) | cox({latency}, ties='breslow')"
    formula = f"Surv({spec['time']}, {spec['event']}) ~ {parts}"

    res = mixture_cure(formula, data, tail="zero").fit()

    assert res.converged and res.nobs == reference["n"]
    assert res.llf == pytest.approx(reference["loglik"], abs=1e-6)
    assert res.incidence_params.to_dict() == pytest.approx(
        reference["coefficients"]["incidence"], abs=1e-5
    )
    assert res.latency_params.to_dict() == pytest.approx(
        reference["coefficients"]["latency"], abs=1e-5
    )
    times = reference["times"]
    baseline = res.baseline_survival.asof(times)
    assert_allclose(baseline, reference["baseline_survival_at_x_zero"], atol=1e-5)
    for expected in reference["predictions"]:
        patient = expected["covariates"]
        assert_allclose(res.predict(patient, "uncured"), expected["prob_uncured"], atol=1e-5)
        for which, name in ("latency", "survival_uncured"), ("survival", "survival_population"):
            assert_allclose(res.predict(patient, which, times).iloc[0], expected[name], atol=1e-5)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_known_cure_status_splits_the_model_into_a_proportion_and_a_cox_fit(ties):
    patients = BMT.assign(t=np.where(BMT.d, np.ceil(BMT.t / 30), 999))
    res = mixture_cure(f"Surv(t, d) ~ 1 | cox(age, mtx, ties='{ties}')", patients).fit()
    events = patients[patients.d == 1]
    cox = PHReg(events.t, events[["age", "mtx"]], ties=ties).fit()
    cured = 1 - BMT.d.mean()
    assert_allclose(res.latency_params, cox.params, atol=1e-6)
    assert_allclose(res.bse.iloc[1:], cox.bse, rtol=1e-5)
    assert_allclose(res.cure_fraction, cured, rtol=1e-6)
    assert_allclose(res.cure_fraction_se, np.sqrt(cured * (1 - cured) / len(BMT)), rtol=1e-5)
    assert res.icq == pytest.approx(res.bic)


@pytest.mark.parametrize("incidence", ["logit(z1 * z2)", "tree(z1, z2)"])
def test_loglike_score_and_hessian_agree(incidence):
    patients = simulate(1, 300, rng=0).assign(z1=lambda table: 3 * table.z1 + 5)
    model = mixture_cure(f"Surv(time, event) ~ {incidence} | z1 + z2", patients)
    res = model.fit()
    assert res.model.loglike(res.params) == pytest.approx(res.llf, abs=1e-8)
    away = res.params.to_numpy() * 0.8 + 0.05
    assert model.loglike(away) < res.llf
    score = approx_fprime(away, model.loglike, centered=True)
    hessian = approx_fprime(away, model.score, epsilon=1e-4, centered=True)
    assert_allclose(model.score(away), score, rtol=1e-4, atol=1e-4)
    assert_allclose(model.hessian(away), hessian, rtol=1e-3, atol=1e-3)


def test_errors_are_the_inverse_profile_information():
    res = mixture_cure("Surv(t, d) ~ age + mtx | age + donor_age", BMT).fit()
    assert_allclose(res.cov_params(), np.linalg.inv(-res.model.hessian(res.params)), rtol=1e-4)
    assert res.t_test("latency:age = 0").pvalue == pytest.approx(res.pvalues["latency:age"])


def test_terms_are_tested_jointly_in_their_own_part():
    res = mixture_cure("Surv(t, d) ~ disease_group | disease_group + age", BMT).fit()
    assert res.wald_test_terms().table["df_constraint"].to_dict() == {
        "incidence:Intercept": 1,
        "incidence:disease_group": 2,
        "latency:disease_group": 2,
        "latency:age": 1,
    }


def test_icq_is_the_expected_complete_data_likelihood():
    res = mixture_cure("Surv(t, d) ~ age | cox(mtx, ties='breslow')", BMT).fit()
    w, prior, risk = res.posterior_uncured, res.predict(which="uncured"), res.latency_params["mtx"]
    cumhaz = -np.log(res.baseline_survival)
    jumps = cumhaz.diff().fillna(cumhaz.iloc[0])
    exposure = np.nan_to_num(cumhaz.asof(BMT.t).to_numpy()) * np.exp(risk * BMT.mtx)
    events = BMT[BMT.d == 1]
    q = (w * (np.log(prior) - exposure) + (1 - w) * np.log(1 - prior)).sum()
    q += np.log(jumps[events.t]).sum() + risk * events.mtx.sum()
    assert res.icq == pytest.approx(-2 * q + 3 * np.log(137))


def test_arrays_give_the_formula_fit():
    res = mixture_cure("Surv(t, d) ~ age + mtx | donor_age", BMT).fit()
    z, x = BMT[["age", "mtx"]], BMT[["donor_age"]]
    named = MixtureCure(BMT[["t", "d"]], x, exog_incidence=z).fit()
    with_ones = np.column_stack((np.ones(len(z)), z))
    plain = MixtureCure(BMT.t.to_numpy(), x.to_numpy(), list(BMT.d), with_ones).fit()
    pd.testing.assert_series_equal(named.params, res.params)
    assert_allclose(plain.params, res.params)
    expected = res.predict(BMT, "survival", [100, 900])
    assert_allclose(
        named.predict(BMT[["mtx", "donor_age", "age"]], "survival", [100, 900]), expected
    )
    assert_allclose(
        plain.predict(x.to_numpy(), "survival", [100, 900], exog_incidence=with_ones), expected
    )
    with pytest.raises(ValueError, match="needs exog_incidence"):
        plain.predict(x.to_numpy())


def test_a_tree_makes_no_split_on_the_bone_marrow_data_and_says_so():
    res = mixture_cure("Surv(t, d) ~ tree(age, donor_age) | cox(age)", BMT).fit()
    assert res.converged and res.tree.n_leaves == 1 and res.tail == "zero"
    assert "makes no split" in words(res) and "given the tree" in res.cov_type
    assert list(res.summary_frame().index) == ["latency:age"]


def test_a_tree_finds_histology_in_wilms_tumour():
    nwtco = load_nwtco()
    res = mixture_cure("Surv(edrel, rel) ~ tree(age, histol, C(stage)) | histol", nwtco).fit()
    cure = res.predict(nwtco).groupby(nwtco.histol, observed=True).mean()
    assert_allclose(cure, res.predict().groupby(nwtco.histol, observed=True).mean())
    assert cure["favourable"] > 0.85 and cure["unfavourable"] < 0.62
    assert res.tree.rules()["rule"].str.contains("histol").all()
    assert max(map(len, res.summary().as_text().splitlines())) <= 100


def test_a_fit_that_stopped_early_says_so_and_has_no_errors(monkeypatch):
    for module in incidences, problem:
        monkeypatch.setattr(
            module, "maximize", lambda *args, **_: maximize(*args, max_iterations=1)
        )
    with pytest.warns(ConvergenceWarning):
        res = mixture_cure("Surv(t, d) ~ age | age", BMT).fit()
    assert not res.converged and res.bse.isna().all()
    assert "did NOT converge" in words(res)


def test_results_outlive_the_table_and_a_pickle():
    table = BMT.copy()
    res = mixture_cure("Surv(t, d) ~ tree(age, disease_group) | center(age)", table).fit()
    expected = res.predict(BMT, "survival", [200]), words(res)
    table.loc[:, ["t", "age"]] = 1
    restored = pickle.loads(pickle.dumps(res))
    pd.testing.assert_frame_equal(restored.predict(None, "survival", [200]), expected[0])
    assert words(restored) == expected[1]


def test_kaplan_meier_matches_statsmodels():
    curve = kaplan_meier(sort_rows(BMT.t.to_numpy(), BMT.d.to_numpy()))
    expected = SurvfuncRight(BMT.t, BMT.d)
    survival = expected.surv_prob
    power = np.exp(1.959964 * expected.surv_prob_se / survival / -np.log(survival))
    assert_allclose(curve.survival, survival)
    assert_allclose(curve.lower, survival**power, rtol=1e-6)


@pytest.mark.parametrize(
    ("scenario", "cured", "censored"),
    [(1, 0.48, 0.65), (2, 0.47, 0.55), (3, 0.32, 0.46), (4, 0.51, 0.54)],
)
def test_scenarios_have_their_cure_and_censoring_rates(scenario, cured, censored):
    patients = simulate(scenario, 100_000, rng=0)
    assert patients.cured.mean() == pytest.approx(cured, abs=0.01)
    assert 1 - patients.event.mean() == pytest.approx(censored, abs=0.01)
    assert not (patients.cured & patients.event).any()


def test_data_sets_have_their_published_counts():
    nwtco, colon = load_nwtco(), load_colon()
    assert (len(BMT), BMT.d.sum(), (BMT.disease_group == "ALL").sum()) == (137, 83, 38)
    assert (len(nwtco), nwtco.rel.sum(), (nwtco.histol == "unfavourable").sum()) == (4028, 571, 459)
    assert (len(colon), colon.status.sum(), (colon.rx == "Obs").sum()) == (929, 468, 315)

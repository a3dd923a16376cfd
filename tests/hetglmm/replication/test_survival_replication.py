"""Each study's own hazard ratio and their meta-analysis, against coxph, metafor and hand work."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.duration.hazard_regression import PHReg

import hetglmm
from _modelkit.survival.hazard import Times
from hetglmm import glmm
from hetglmm.replication import firth_cox
from tests.references import cases
from tests.references.tables import clinics

CLINICS = clinics()
OWN = ["estimate", "std_err"]


def fitted(terms="arm + age", data=CLINICS, **options):
    return glmm(f"Surv(stop, event) ~ {terms} + (1 | clinic)", data, **options).fit()


def own_fit(rows, columns, offset=0.0):
    times, ones = Times(rows.stop.to_numpy(), None, np.zeros(len(rows), int)), np.ones(len(rows))
    X, event = rows[columns].to_numpy(float), rows.event.to_numpy()
    return firth_cox.fit(firth_cox.CoxRows.of(times, event, ones, X, offset * ones))


@pytest.fixture(scope="module")
def fit():
    return fitted()


@pytest.mark.parametrize("name", cases("survival_studies"))
def test_own_estimates_are_firths_and_pool_as_in_metafor(name):
    case = cases("survival_studies")[name]
    model = glmm(case["formula"] + " + (1 | clinic)", CLINICS, ties=case["ties"])
    found = model.fit().heterogeneity(next(iter(case["coefficients"])), method="knha")
    assert_allclose(found.studies[OWN].T, [case["estimate"], case["std_err"]], atol=2e-6)
    assert_allclose(found.pooled.loc["pooled"], case["pooled"], atol=1e-5)
    assert_allclose(found.prediction_interval, case["prediction_interval"], atol=1e-5)
    expected = [case[key] for key in ("tau", "i_squared", "q")]
    assert_allclose([found.tau, found.i_squared, found.q], expected, atol=1e-4)
    assert found.studies.events.tolist() == CLINICS.groupby("clinic").event.sum().tolist()


@pytest.mark.parametrize("others", [1, 9, 2000])
def test_one_event_among_others_by_hand(others):
    """The chance that the one treated patient fails first is p, and Firth's p is 1.5 / 2."""
    rows = pd.DataFrame({"x": [1] + [0] * others}).assign(event=lambda t: t.x, stop=1.0)
    found = own_fit(rows, ["x"])
    assert_allclose([found.effect, found.variance], [np.log(3 * others), 16 / 3], rtol=1e-5)


def test_a_fit_at_a_given_effect_refits_the_other_terms():
    rows = CLINICS[CLINICS.clinic == 1]
    moved = own_fit(rows, ["age", "arm"]).at(0.3)
    assert_allclose(moved.params, [own_fit(rows, ["age"], 0.3 * rows.arm.to_numpy()).effect, 0.3])
    peer = PHReg(rows.stop, rows[["age", "arm"]], rows.event, ties="efron")
    covariance = np.linalg.inv(-peer.hessian(moved.params))
    assert_allclose(moved.variance, covariance[1, 1])
    assert_allclose(moved.newton_step, (covariance @ peer.score(moved.params))[1])


def test_the_jackknife_is_near_that_of_refitting():
    rows = hetglmm.datasets.simulate_survival(900, 2, 30, rng=0).rename(columns={"time": "stop"})
    found = own_fit(rows, ["x2", "x1"])
    refitted = [own_fit(rows[rows.study != k], ["x2", "x1"]).effect for k in range(1, 31)]
    moves, exact = found.jackknife(rows.study.to_numpy() - 1), found.effect - np.array(refitted)
    assert np.linalg.norm(moves - exact) < 0.15 * np.linalg.norm(exact)


def test_a_second_factor_clusters_the_errors(fit):
    data = CLINICS.assign(ward=np.arange(len(CLINICS)) % 4)
    found = fitted("arm + age + (1 | ward)", data).heterogeneity("arm", factor="clinic").studies
    plain = fit.heterogeneity("arm").studies
    assert_allclose(found.estimate, plain.estimate)
    assert (found.df == 3).all() and (found.std_err >= plain.std_err - 1e-12).all()


def test_units_order_weights_and_split_rows_change_nothing(fit):
    expected = fit.heterogeneity("arm").studies[OWN]
    moved = CLINICS.assign(stop=CLINICS.stop * 365, age=1e6 * CLINICS.age + 1e9)
    assert_allclose(fitted(data=moved[::-1]).heterogeneity("arm").studies[OWN], expected, atol=1e-5)
    early = CLINICS.assign(start=0.0, stop=CLINICS.stop / 2, event=0)
    split = pd.concat([early, CLINICS.assign(start=early.stop)], ignore_index=True)
    found = glmm("Surv(start, stop, event) ~ arm + age + (1 | clinic)", split).fit()
    assert_allclose(found.heterogeneity("arm").studies[OWN], expected, atol=1e-5)
    counts = np.arange(len(CLINICS)) % 3
    weighted, repeated = (
        fitted(freq_weights=counts),
        fitted(data=CLINICS.iloc[CLINICS.index.repeat(counts)]),
    )
    first, second = (own.heterogeneity("arm").studies for own in (weighted, repeated))
    assert_allclose(first[["rows", "events", *OWN]], second[["rows", "events", *OWN]], atol=1e-5)


def test_each_adjustment(fit):
    alone = fitted("arm").heterogeneity("arm").studies[OWN]
    assert_allclose(fit.heterogeneity("arm", adjust="none").studies[OWN], alone)
    # The scores of one other term span just that term.
    scored = fit.heterogeneity("arm", adjust="scores").studies
    assert_allclose(scored[OWN], fit.heterogeneity("arm", adjust="terms").studies[OWN], atol=1e-5)
    found = fitted("arm + age + sex + I(age**2)").heterogeneity("arm").studies
    assert list(found.adjusted_for) == ["terms" if n >= 20 else "scores" for n in found.events]


def test_studies_without_an_estimate_say_why():
    data = CLINICS.copy()
    data.loc[data.clinic == 2, "event"] = 0
    data.loc[data.clinic == 3, "arm"] = 1
    data.loc[data.clinic == 4, "arm"] = data.sex
    data.loc[len(data)] = data.iloc[0].to_dict() | {"clinic": 6}
    found = fitted("arm + age + strata(sex)", data).heterogeneity("arm").studies
    reasons = ["no events", "term is constant", "term is confounded", "", "term is constant"]
    assert list(found.note) == ["", "", *reasons]
    assert (found.estimate.isna() == (found.note != "")).all()


def test_the_baseline_has_no_own_estimate(fit):
    with pytest.raises(ValueError, match="constant within each level"):
        fit.heterogeneity("Intercept")


def test_hazard_ratios_are_shown(fit):
    found = fit.heterogeneity("arm")
    assert found.measure == "Hazard ratio"
    assert f"{np.exp(found.studies.estimate[0]):#.4g}" in str(found)
    reach = special.ndtri(0.975) * found.studies.std_err
    assert_allclose(found.studies.ci_upper, found.studies.estimate + reach)
    ax = fit.plot_forest("arm").axes[0]
    assert (ax.get_xlabel(), ax.get_xscale()) == ("Hazard ratio", "log")
    cells, bar = fit.plot_effects_by_group(own=True).axes
    assert_allclose(cells.images[0].get_array()[0, :-1], found.studies.estimate)
    assert bar.get_ylabel() == "Log hazard ratio"


def test_a_pair_that_may_be_luck_has_no_interval():
    def has_interval(data):
        formula = "Surv(time, event) ~ tsp(genes, top=1) + (1 | study)"
        res = glmm(formula, data, eval_env=data.attrs).fit()
        return res.heterogeneity(res.fe_params.index[0]).pooled.ci_lower.notna().all()

    data = hetglmm.datasets.simulate_expression(400, 12, 4, 1, family="cox", rng=0)
    assert has_interval(data)
    noise = (data.sample(frac=1, random_state=seed)[["time", "event"]] for seed in range(10))
    # Each has a chance of 5% at most.
    assert sum(has_interval(data.assign(time=y.time.array, event=y.event.array)) for y in noise) < 3

"""Other links and learned incidences, against R, exact reductions and simulated truth."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import ExtraTreeClassifier
from statsmodels.tools.numdiff import approx_fprime

from curetree import MixtureCure, mixture_cure
from curetree.datasets import simulate
from curetree.incidence.learned import Learned, alternate
from curetree.incidence.learning.crossfit import deal
from curetree.incidence.learning.products import find_products
from curetree.incidence.learning.target import Target
from tests.references import cases
from tests.references.tables import colon

LINKS = ["probit", "cloglog"]
PATIENTS, NEW = simulate(3, 400, rng=1), simulate(3, 1000, rng=2)


def fit(incidence, data=PATIENTS, rng=None, scope=None, **options):
    formula = f"Surv(time, event) ~ {incidence} | cox(z1, z2)"
    return mixture_cure(formula, data, eval_env=scope or {}, **options).fit(rng=rng)


def error(res, new=NEW):
    return np.mean((res.predict(new, "uncured") - new.uncured_probability) ** 2)


@pytest.mark.parametrize("link", LINKS)
def test_links_match_a_plain_em_in_r(link):
    terms = "treated, sex, age"
    formula = f"Surv(years, status) ~ {link}({terms}) | cox({terms}, ties='breslow')"
    res, expected = mixture_cure(formula, colon()).fit(), cases("plain_em")[link]
    assert res.converged and res.llf == pytest.approx(expected["loglik"], abs=1e-6)
    coefficients, patient = expected["coefficients"], expected["predictions"][0]
    assert res.incidence_params.to_dict() == pytest.approx(coefficients["incidence"], abs=1e-5)
    assert res.latency_params.to_dict() == pytest.approx(coefficients["latency"], abs=1e-5)
    uncured = res.predict(patient["covariates"], "uncured")
    assert_allclose(uncured, patient["prob_uncured"], atol=1e-5)


@pytest.mark.parametrize("link", LINKS)
def test_a_links_errors_are_the_curvature_of_the_likelihood(link):
    res = fit(f"{link}(z1, z2)")
    hessian = approx_fprime(res.params.to_numpy(), res.model.score, 1e-4, centered=True)
    assert_allclose(res.bse, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)


@pytest.mark.parametrize(
    ("incidence", "share"),
    [("stack(z1, z2)", 0.15), ("forest(z1, z2)", 0.25), ("nn(z1, z2)", 0.25),
     ("boost(z1, z2, n_trees=15, learning_rate=0.3)", 0.5)],
)  # fmt: skip
def test_learners_find_an_interaction_that_logit_misses(incidence, share):
    res = fit(incidence)
    assert res.converged and error(res) < share * error(fit("logit(z1, z2)"))
    assert_allclose(res.latency_params, [1.0, 0.5], atol=0.25)
    assert res.incidence_params.empty and res.bse.isna().all() and np.isnan(res.aic)
    assert "bootstrap" in res.summary().as_text()


def test_splines_recover_a_curve_and_a_category_and_stay_additive():
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"z1": rng.normal(size=2000), "z2": rng.normal(size=2000)})
    table["site"] = rng.choice(["a", "b", "c"], 2000)
    table["uncured_probability"] = expit(2 * np.sin(2 * table.z1) + (table.site == "b"))
    onset = np.where(rng.random(2000) < table.uncured_probability, rng.exponential(size=2000), 99)
    exit_ = rng.uniform(0, 15, 2000)
    table = table.assign(time=np.minimum(onset, exit_), event=onset < exit_)
    res = fit("spline(z1, z2, site)", table)
    assert error(res, table) < 0.003
    corners = {"z1": [-0.7, -0.7, 0.7, 0.7], "z2": [0.0] * 4, "site": list("abab")}
    cure = res.predict(corners).to_numpy()
    assert np.log(cure / (1 - cure)) @ [1, -1, -1, 1] == pytest.approx(0, abs=0.02)


def test_a_logistic_learner_is_close_to_the_logit_model():
    table, pipeline = (
        simulate(1, 1000, rng=4),
        make_pipeline(StandardScaler(), LogisticRegression(C=1e6)),
    )
    res = fit("learner(own, z1, z2)", table, scope={"own": pipeline}, tail="zero")
    logit = fit("logit(z1, z2)", table, tail="zero")
    assert_allclose(res.predict(NEW), logit.predict(NEW), atol=0.05)
    assert (
        abs(res.latency_params - logit.latency_params) < 0.5 * logit.bse.iloc[-2:].to_numpy()
    ).all()


def test_a_learner_that_memorises_learns_nothing_from_noise_and_is_left_alone():
    noise = PATIENTS.assign(noise=np.random.default_rng(5).normal(size=len(PATIENTS)))
    estimator = ExtraTreeClassifier()
    state = pickle.dumps((estimator, np.random.get_state()))  # noqa: NPY002
    res = fit("learner(own, noise)", noise, scope={"own": estimator})
    assert res.predict(noise).std() < 0.1
    assert pickle.dumps((estimator, np.random.get_state())) == state  # noqa: NPY002


def test_arrays_and_a_classifier_without_weights():
    z, own = PATIENTS[["z1", "z2"]], KNeighborsClassifier(15)
    options = {"incidence": "learner", "incidence_options": {"estimator": own}}
    res = MixtureCure(PATIENTS.time, z, PATIENTS.event, z, **options).fit()
    same = fit("learner(own, z1, z2)", scope={"own": own})
    assert_allclose(res.params, same.params)
    assert error(same) < 0.05


def test_only_the_seed_changes_a_fit():
    res = fit("stack(z1, z2)")
    moved = PATIENTS.sample(frac=1, random_state=0).assign(z1=lambda rows: 5 + 100 * rows.z1)
    assert_allclose(fit("stack(z1, z2)", moved).predict().sort_index(), res.predict(), atol=1e-4)
    assert abs(fit("stack(z1, z2)", rng=7).predict() - res.predict()).max() > 1e-3


def test_weights_act_as_repeated_rows():
    cells = PATIENTS.assign(time=PATIENTS.time.round(), z1=PATIENTS.z1.round(), z2=PATIENTS.z2 > 0)
    counted = cells.groupby(["time", "event", "z1", "z2"], as_index=False).size()
    weighted = fit("spline(z1, z2)", counted, freq_weights="size")
    assert abs(weighted.predict(cells) - fit("spline(z1, z2)", cells).predict(cells)).mean() < 0.02


def test_folds_part_patients_but_not_a_resamples_copies():
    event, weight = np.arange(20.0) % 2, np.append(np.arange(19.0) % 4 + 1, 50)
    parted, whole = (deal(event, weight, flag, np.random.default_rng(0)) for flag in (False, True))
    assert_array_equal([parted.sum(axis=0), whole.sum(axis=0)], [weight, weight])
    assert_array_equal(np.count_nonzero(parted, axis=0), np.minimum(weight, 5))
    assert_array_equal(np.count_nonzero(whole, axis=0), [1] * 19 + [5])


def test_the_bootstrap_gives_errors_of_the_right_size_whatever_n_jobs():
    table = simulate(1, 400, rng=6)
    res = fit("spline(z1, z2)", table)
    resampled = res.bootstrap(20, rng=1)
    assert_allclose(resampled.bse, fit("logit(z1, z2)", table).bse.iloc[-2:], rtol=0.5)
    assert_array_equal(res.bootstrap(4, rng=2).replicates, res.bootstrap(4, 2, n_jobs=2).replicates)


def test_a_learner_that_keeps_drifting_has_not_converged():
    problem = mixture_cure("Surv(time, event) ~ 1 | z1", PATIENTS).problem
    start, levels = problem.solve(problem.rows).fit, iter(np.linspace(0.5, 0.9, 20))

    def run(level):
        def learn(posterior):
            return Learned.of(None, np.full(len(PATIENTS), level()))

        return alternate(problem.rows, start, learn, window=2, max_rounds=20).converged

    assert run(lambda: 0.7) and not run(lambda: next(levels))


def test_the_held_likelihood_and_its_score_with_delayed_entry():
    ones, log_odds = np.ones(2), np.array([0.0, np.log(3)])
    target = Target(np.array([1.0, 0]), np.array([1, 0.6]), np.array([0.4, 0.2]), ones, ones, ones)
    loglik, score, _ = target.expand(log_odds)
    assert loglik == pytest.approx(np.log(0.5 / 0.8 * 0.55 / 0.85))
    assert_allclose(score, approx_fprime(log_odds, lambda at: target.expand(at)[0], centered=True))


def test_the_held_information_with_delayed_entry_is_the_variance_of_the_score():
    # An event has the chance π (F − G) / (1 − πG) = 3/8, and the score in the log-odds is 5/8
    # with one and −3/8 without.
    ones = np.ones(2)
    target = Target(np.array([1.0, 0]), ones, 0.4 * ones, ones, ones, ones)
    _, score, information = target.expand(np.zeros(2))
    assert_allclose(score, [5 / 8, -3 / 8])
    assert_allclose(information, 3 / 8 * 5 / 8)


def test_products_are_found_off_centre_and_not_in_noise():
    rng = np.random.default_rng(8)
    x, ones = rng.normal(size=(1000, 6)), np.ones(1000)
    sign = (x[:, 1] - 0.4) * (x[:, 2] + 0.3) * x[:, 5] > 0
    found = {one.columns: one.centres for one in find_products(x, 1.0 * sign, ones)}
    assert_allclose(found[1, 2, 5], [0.4, -0.3, 0.0], atol=0.1)
    assert find_products(x, 1.0 * rng.permutation(sign), ones) == []


@pytest.mark.parametrize(
    ("incidence", "message"),
    [("stack(1)", "needs covariates"), ("forest(z1, n_trees=0)", "n_trees must"),
     ("boost(z1, learning_rate=-1)", "positive number"), ("nn(z1, layers=(4, 0))", "layers"),
     ("learner(own, z1)", "no probabilities"), ("learner(3, z1)", "scikit-learn classifier")],
)  # fmt: skip
def test_bad_settings_are_named(incidence, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(incidence, scope={"own": LinearSVC()})


def test_a_network_settles_beside_noise_covariates():
    table = simulate(1, 1000, rng=0)
    table[["u", "v", "w"]] = np.random.default_rng(1).standard_normal((1000, 3))
    res = fit("nn(z1, z2, u, v, w)", table)
    assert res.converged and res.fit_history["iterations"] < 20

"""Where the kinds of incidence and latency meet each other, the formula and the summary."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError
from sklearn.ensemble import GradientBoostingClassifier
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from curetree import mixture_cure
from curetree.datasets import load_bmt, simulate
from curetree.design import learners as methods
from curetree.incidence.learning.boosting import Booster
from curetree.incidence.learning.classifiers import Classifier
from curetree.incidence.learning.target import Target

BMT = load_bmt()


def fit(right, table=BMT, left="Surv(t, d)"):
    return mixture_cure(f"{left} ~ {right}", table).fit()


def prose(res):
    return " ".join(str(res.summary()).split())


@pytest.mark.parametrize("latency", ["cox(z1, z2, penalty='mcp')", "aft(z1, z2)", "weibull(z1)"])
def test_an_unsettled_learner_is_reported_beside_any_latency(latency, monkeypatch):
    arguments = f"spline(z1, z2) | {latency}", simulate(1, 200, rng=1), "Surv(time, event)"
    assert fit(*arguments).converged
    monkeypatch.setattr(methods, "alternate", partial(methods.alternate, max_rounds=1))
    with pytest.warns(ConvergenceWarning):
        assert not fit(*arguments).converged


@pytest.mark.parametrize("left", ["Surv(t, d)", "Surv(entry, t, d)"])
def test_a_penalized_fit_records_the_slope_of_its_likelihood(left):
    table = BMT.assign(entry=BMT.t.clip(upper=300) * (BMT.age > 28) / 3)
    part = "(age, fab, mtx, penalty='lasso', lam=0.05)"
    res = fit(f"logit{part} | cox{part}", table, left)
    assert 0 < len(res.selected) < 6
    assert_allclose(res.fit_history["score"], res.model.score(res.params), atol=1e-3)


def test_the_tail_starts_on_the_accelerated_clock():
    res = fit("1 | aft(mtx)")
    residual = np.log(BMT.t) - res.latency_params["mtx"] * BMT.mtx
    count = (residual > residual[BMT.d == 1].max()).sum()
    assert count != (BMT.t > BMT.t[BMT.d == 1].max()).sum()
    assert (res.posterior_uncured == 0).sum() == count


@pytest.mark.parametrize("written", ["strata(mtx, fab)", "strata(mtx,fab)", "strata( fab , mtx )"])
def test_crossed_strata_are_read_and_removed_in_any_spacing(written):
    res = fit(f"age | cox(age, {written})")
    assert res.baseline_survival.shape[1] == 4
    assert res.update(". ~ . | . - strata(mtx,fab)").llf == fit("age | age").llf
    assert res.update(". ~ . | . - strata(fab)").llf == fit("age | age + strata(mtx)").llf


def test_only_ratios_stand_under_odds_ratio():
    res = fit("age | mtx")
    assert f"{np.exp(res.params['incidence:age']):.4f}" in prose(res)
    assert f"{np.exp(res.params['incidence:Intercept']):.4f}" not in prose(res)
    assert "odds ratio" not in prose(fit("1 | mtx")) + prose(fit("0 + C(fab) | mtx"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(t, d) ~ 1 | cox(age, ties=efron)", "in quotes: ties='efron'"),
        ("Surv(t, d) ~ logit(age, fab, penalty='mcp', unpenalized=age) | 1", "unpenalized='age'"),
        ("Surv(t, d) ~ tree(age, oblique=false) | 1", "Write oblique=False"),
        ("Surv(t, d) ~ learner(age, fab) | 1", "takes a scikit-learn classifier"),
        ("Surv(t, 1) ~ 1 | 1", "event is the constant 1"),
        ("Surv(0, t, d) ~ 1 | 1", "Without delayed entry"),
    ],
)
def test_bare_words_and_constants_are_explained(formula, message):
    with pytest.raises(PatsyError, match=message):
        mixture_cure(formula, BMT)


def test_boosted_leaves_are_those_of_scikit_learn_and_follow_the_weights():
    rng = np.random.default_rng(0)
    x, ones = rng.normal(size=(120, 2)), np.ones(120)
    target = Target(ones, ones, 0 * ones, rng.random(120), ones, rng.integers(1, 4, 120) * ones)
    estimator = GradientBoostingClassifier(n_estimators=10, max_leaf_nodes=5, max_depth=None)
    grown = Booster(estimator).fit(x, target, 0, None)
    assert_allclose(grown.uncured(x), Classifier(estimator).fit(x, target, 0, None).uncured(x))
    mirrored = Booster(estimator).fit(x, target._replace(uncured=1 - target.uncured), 0, grown)
    assert_allclose(mirrored.uncured(x), 1 - grown.uncured(x))

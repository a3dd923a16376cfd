"""The default tail of a regression: smcure's, unless the data reject it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from curetree import compare, load, mixture_cure
from curetree.datasets import load_bmt, simulate

FORMULA = "Surv(time, event) ~ z1 + z2 | z1 + z2"
# The uncured have low hazards, and many outlive the study.
SHORT = simulate(1, 400, rng=0)


def words(results):
    return " ".join(results.summary().as_text().split())


def test_long_follow_up_keeps_the_zero_tail():
    res = mixture_cure("Surv(t, d) ~ age + mtx | age + mtx", load_bmt()).fit()
    assert res.tail == "zero" and "reject" not in words(res)
    assert_array_equal(res.params, res.update(tail="zero").params)


@pytest.mark.parametrize(
    "incidence", ["logit(z1, z2)", "probit(z1, z2)", "logit(z1, z2, penalty='mcp')"]
)
def test_short_follow_up_gets_a_gentler_tail(incidence):
    res = mixture_cure(f"Surv(time, event) ~ {incidence} | z1 + z2", SHORT).fit()
    assert res.tail != "zero" and f"So the {res.tail} tail is used" in words(res)
    assert_array_equal(res.params, res.update(tail=res.tail).params)
    assert res.model.loglike(res.params) == pytest.approx(res.llf)


def test_the_light_tail_adds_a_quarter_and_is_saved(tmp_path):
    res = mixture_cure(FORMULA, simulate(1, 2000, rng=0)).fit()
    res.save(tmp_path / "model", rows=True)
    last = res.baseline_survival.index[-1]
    for fit in res, load(tmp_path / "model"):
        added = -np.log(fit.predict(None, "latency", [99], given=last)[99])
        assert fit.tail == "light"
        assert np.exp(np.log(added[res.model.endog[:, 1] == 1]).mean()) == pytest.approx(0.25)


def test_a_zero_tail_that_was_asked_for_is_kept_and_doubted():
    res = mixture_cure(FORMULA, SHORT, tail="zero").fit()
    assert res.tail == "zero" and "biases the incidence" in words(res)
    with pytest.raises(ValueError, match="different tails"):
        compare(res, res.update(tail="auto"))


def test_default_intervals_cover_under_short_follow_up():
    covered = []
    for seed in range(40):
        table = simulate(1, 600, seed)
        lower, upper = mixture_cure(FORMULA, table).fit().get_prediction(which="uncured").limits()
        covered.append(table.uncured_probability.between(lower, upper).mean())
    assert np.mean(covered) > 0.9  # 0.15 under the zero tail


@pytest.mark.parametrize("seed", [13, 127, 177])
def test_the_tail_does_not_buy_a_leaf_that_cures_low_risk_patients(seed):
    # Searched under the full soft tail, these grow such a leaf, and their errors are over 0.04.
    table = simulate(1, 600, seed)
    res = mixture_cure("Surv(time, event) ~ tree(z1, z2) | z1 + z2", table).fit()
    assert res.tail == "soft" and res.converged
    assert ((res.predict(which="uncured") - table.uncured_probability) ** 2).mean() < 0.03


def test_only_a_flexible_incidences_resamples_vary_the_tail():
    def tails(formula):
        resampled = mixture_cure(formula, SHORT, tail="soft").fit().bootstrap(30, rng=0)
        return np.array([refit.latency.data.tail for refit in resampled._refits])

    drawn = tails("Surv(time, event) ~ tree(z1, z2) | z1 + z2")
    assert stats.kstest(drawn, "expon").pvalue > 0.01
    assert (tails(FORMULA) == 1).all()

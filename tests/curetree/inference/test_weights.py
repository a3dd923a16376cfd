"""Weights that need not be whole."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import curetree
from curetree import mixture_cure
from curetree.sklearn import MixtureCureEstimator

RNG, N = np.random.default_rng(0), 900
X = RNG.normal(size=N)
ARM = 1 * (RNG.random(N) < expit(X))
ONSET = np.where(RNG.random(N) < expit(X - ARM / 2), RNG.exponential(size=N), np.inf)
TABLE = pd.DataFrame({"x": X, "arm": ARM, "t": ONSET.clip(max=15), "d": ONSET < 15}).assign(
    w=1 / expit(X * (2 * ARM - 1)), whole=1 + np.arange(N) % 3
)
RIGHTS = ["arm | cox(arm, ties='breslow')", "arm | weibull(arm)", "tree(x, always='arm') | gamma()"]


def fit(right, table=TABLE, **options):
    return mixture_cure(f"Surv(t, d) ~ {right}", table, **options).fit()


@pytest.mark.parametrize("right", RIGHTS)
def test_only_their_ratios_matter(right):
    one, other = (fit(right, weights=TABLE.w * scale) for scale in (1, 1e4))
    assert str(one.summary()) == str(other.summary())
    assert one.nobs == N and one.cov_type.startswith("sandwich")
    assert_allclose(fit(right, weights=np.full(N, 0.1)).params, fit(right).params, atol=1e-6)


@pytest.mark.parametrize("right", RIGHTS[:2])
def test_whole_ones_give_the_estimates_of_frequencies_and_not_their_errors(right):
    weighted, repeated = (fit(right, **{name: "whole"}) for name in ("weights", "freq_weights"))
    assert_allclose(weighted.params, repeated.params, atol=1e-5)
    assert (weighted.bse > 1.3 * repeated.bse).all()


def test_with_everyone_followed_to_the_end_the_errors_are_a_weighted_regressions():
    res = fit("arm | cox()", weights="w", tail="zero")
    logit = sm.GLM(1 * TABLE.d, sm.add_constant(TABLE.arm), sm.families.Binomial()).fit()
    share = TABLE.groupby("arm").apply(lambda own: np.average(own.d, weights=own.w))
    assert_allclose(1 - res.marginal_means("arm").summary_frame().estimate, share, rtol=1e-6)
    residuals = TABLE.w * (TABLE.d - share[TABLE.arm].to_numpy())
    errors = np.sqrt((residuals**2).groupby(TABLE.arm).sum()) / TABLE.w.groupby(TABLE.arm).sum()
    found = res.marginal_means("arm").summary_frame().std_err
    assert ((found > errors) & (found < 1.03 * errors)).all()  # by the correction for leverage
    assert res.params["incidence:arm"] < 0 < logit.params["arm"]  # which confounding reverses


def test_frequencies_beside_them_are_repeated_rows():
    repeated = TABLE.loc[TABLE.index.repeat(TABLE.whole)]
    one = fit("arm | cox(arm)", weights="w", freq_weights="whole")
    other = fit("arm | cox(arm)", repeated, weights="w")
    assert_allclose(one.summary_frame(), other.summary_frame(), rtol=1e-4)
    assert_allclose(one.cure_fraction_conf_int(), other.cure_fraction_conf_int(), rtol=1e-4)


def test_resamples_draw_patients_who_keep_their_weights():
    res = fit("arm | weibull(arm)", weights="w")
    boot = res.bootstrap(200, rng=0)
    assert_allclose(boot.bse, res.bse, rtol=0.15)
    assert_allclose(boot.replicates.cure_fraction.mean(), res.cure_fraction, atol=0.005)
    assert len(res.simulate(rng=0)) == N


def test_every_interface_takes_them():
    res = fit("arm | weibull(arm)", weights="w")
    arms = TABLE[["arm"]]
    arrays = curetree.MixtureCure(TABLE.t, arms, TABLE.d, arms, latency="weibull", weights=TABLE.w)
    estimator = MixtureCureEstimator("logit", "weibull")
    estimator.fit(arms, np.rec.fromarrays([TABLE.d, TABLE.t]), sample_weight=TABLE.w)
    for other in arrays.fit(), estimator.results_, res.update():
        assert_allclose(other.bse, res.bse)
    dotted = fit(". | weibull(.)", TABLE[["t", "d", "arm", "w"]], weights="w")
    assert_allclose(dotted.params, res.params)
    test = curetree.compare(fit("1 | weibull(arm)", weights="w"), res).iloc[1]
    assert_allclose(test.pvalue, res.pvalues["incidence:arm"])
    scores = curetree.cross_validate("Surv(t, d) ~ spline(x) | cox()", TABLE, 2, 0, weights="w")
    assert scores.nobs == N and abs(scores.scores.calibration_ratio.iloc[0] - 1) < 0.1


def test_a_row_with_no_weight_is_left_out_and_a_negative_one_is_refused():
    weights = TABLE.w.mask(TABLE.index < 3, 0).mask(TABLE.index == 3)
    res = fit("arm | weibull()", weights=weights)
    assert_allclose(res.bse, fit("arm | weibull()", TABLE[4:], weights="w").bse)
    assert res.model.n_incomplete == 1
    with pytest.raises(ValueError, match="'x' is negative in rows"):
        fit("arm | cox()", weights="x")

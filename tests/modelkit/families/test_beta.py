"""The beta family: its density, and a fit's whole life. `test_lme4` compares it with glmmTMB."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hetglmm
from tests.modelkit.simulated import BETA
from tests.references.tables import proportions


def terms(y, eta, log_phi):
    sides = np.array([log_phi])
    own, beside = BETA.terms["logit"](y, eta, sides), BETA.side_terms["logit"](y, eta, sides, 0, 0)
    return np.array(own), np.array(beside)


@pytest.mark.parametrize("phi", [0.01, 1.0, 11.9, 12.1, 30.0, 1e4])
@pytest.mark.parametrize(("y", "eta"), [(0.3, -0.7), (1e-9, -8.0), (0.999, 0.0), (0.02, 12.0)])
def test_the_density_is_scipys_and_its_derivatives_are_its_own(y, eta, phi):
    own, beside = terms(y, eta, np.log(phi))
    expected = stats.beta.logpdf(y, phi * special.expit(eta), phi * special.expit(-eta))
    assert own[0] - np.log(y * (1 - y)) == pytest.approx(expected, rel=1e-11, abs=1e-10)

    def slopes(by_eta, by_phi):
        above, below = (terms(y, eta + s * by_eta, np.log(phi) + s * by_phi) for s in (1, -1))
        return [(a - b) / 2e-4 for a, b in zip(above, below, strict=True)]

    close = {"rtol": 1e-6, "atol": 1e-8 * (1 + phi)}
    assert_allclose(own[1:], slopes(1e-4, 0)[0][:4] * [1, -1, 1, 1], **close)
    assert_allclose(beside, np.r_[slopes(0, 1e-4)[0][:4], slopes(0, 1e-4)[1][:3]], **close)


def test_a_vast_precision_is_the_normal_limit():
    table = proportions()
    rng, mean = np.random.default_rng(0), special.expit(0.4 * table.x + np.sin(table.clinic))
    table["y"] = rng.beta(1e8 * mean, 1e8 * (1 - mean))
    fit = hetglmm.glmm("y ~ x + (1 | clinic)", table, family="beta").fit()
    table = table.assign(z=special.logit(table.y), w=mean * (1 - mean))
    normal = hetglmm.glmm("z ~ x + (1 | clinic)", table, weights="w").fit(reml=False)
    assert fit.converged
    assert_allclose(fit.params[:3], normal.params[:3], rtol=1e-5, atol=1e-6)
    assert fit.params["phi"] == pytest.approx(1 / normal.scale, rel=1e-3)


@pytest.mark.parametrize("value", [0.0, 1.0, 37.0, -0.2])
def test_a_response_outside_the_open_interval_is_refused(value):
    table = proportions()
    table.loc[5, "y"] = value
    with pytest.raises(ValueError, match=r"strictly between 0 and 1, but 'y' has .* in rows 5"):
        hetglmm.glmm("y ~ x + (1 | clinic)", table, family="beta")


def test_weights_are_repeats():
    table = proportions().assign(w=lambda t: 1 + t.rater % 3)
    weighted, repeated = (
        hetglmm.glmm("y ~ x + (1 | clinic)", table, family="beta", **{kind: "w"}).fit()
        for kind in ("weights", "freq_weights")
    )
    assert_allclose(weighted.params, repeated.params, rtol=1e-6)
    assert_allclose(weighted.conf_int(), repeated.conf_int(), rtol=1e-5)
    assert weighted.llf == pytest.approx(repeated.llf, abs=1e-8)


@pytest.mark.parametrize("bars", ["(1 | clinic)", "(1 | clinic) + (1 | rater)"])
def test_a_fit_answers_every_question(bars, tmp_path):
    table = proportions()
    fit = hetglmm.glmm(f"y ~ x + treated + {bars}", table, family="beta").fit()
    phi, mean = fit.params["phi"], fit.fittedvalues
    assert f"phi {phi:.4g}" in str(fit.summary()) and "odds of the mean" in str(fit.table())
    assert_allclose(fit.resid_pearson, (table.y - mean) / np.sqrt(mean * (1 - mean) / (1 + phi)))
    draws = fit.simulate(200, rng=0, conditional=True)
    assert draws.var(axis=1).mean() == pytest.approx((mean * (1 - mean)).mean() / (1 + phi), 0.02)
    wald = phi + np.array([-1.96, 1.96]) * fit.bse["phi"]
    assert_allclose(fit.profile_conf_int(names="phi").loc["phi"], wald, rtol=0.04)
    assert_allclose(fit.bootstrap(100, rng=0).conf_int().loc["phi"], wald, rtol=0.06)
    fit.save(tmp_path / "fit", group_effects=True)
    loaded = hetglmm.load(tmp_path / "fit")
    assert_allclose(
        *(f.get_prediction(table[:5], "marginal").summary_frame() for f in (fit, loaded))
    )
    with pytest.raises(ValueError, match="cannot be compared"):
        counts = table.assign(y=table.treated)
        hetglmm.compare(fit, hetglmm.glmm(f"y ~ x + {bars}", counts).fit())


def test_resamples_near_one_are_those_near_zero_in_a_mirror():
    table, rng = proportions(), np.random.default_rng(0)
    mean = special.expit(-2.5 - 0.5 * table.x)
    table["y"] = rng.beta(mean, 1 - mean).clip(1e-12, 1 - 1e-12)
    low, high = (
        hetglmm.glmm(f"{y} ~ x + (1 | clinic)", table, family="beta").fit().bootstrap(200, rng=0)
        for y in ("y", "I(1 - y)")
    )
    for fit in low, high:
        assert abs(fit.replicates["x"].mean() - fit.params["x"]) < 0.3 * fit.bse["x"]
    assert high.bse["x"] == pytest.approx(low.bse["x"], rel=0.25)
    assert high.simulate(5, rng=0).stack().between(0, 1, inclusive="neither").all()


def test_an_effect_for_each_row_is_refused():
    table = proportions().reset_index()
    with pytest.raises(ValueError, match="cannot be told from residual variation"):
        hetglmm.glmm("y ~ x + (1 | clinic) + (1 | index)", table, family="beta")

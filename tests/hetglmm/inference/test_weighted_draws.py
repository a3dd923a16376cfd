"""Simulation and the bootstrap give prior weights the meaning that the likelihood gives them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from hetglmm import glmm

COUNTS = ["poisson", "negativebinomial"]


def visits():
    rng = np.random.default_rng(0)
    g, w = np.repeat(np.arange(15), 10), rng.choice([1, 4, 9], 150)
    mean = np.exp(1 + 0.5 * rng.normal(size=15)[g])
    table = pd.DataFrame({"g": g, "w": w, "x": rng.normal(size=150)})
    return table.assign(
        count=rng.poisson(rng.gamma(3, mean / 3)),
        gaussian=rng.normal(mean, w**-0.5),
        gamma=rng.gamma(5 * w, mean / (5 * w)),
        binomial=rng.binomial(w, mean / (3 + mean)) / w,
    )


def counted(family, data, keyword="weights"):
    return glmm("count ~ x + (1 | g)", data, family=family, **{keyword: "w"}).fit()


@pytest.mark.parametrize("family", COUNTS)
def test_the_weights_of_counts_are_drawn_as_repeats(family):
    weighted, repeated = (counted(family, visits(), k) for k in ("weights", "freq_weights"))
    assert weighted.llf == pytest.approx(repeated.llf)
    pd.testing.assert_frame_equal(weighted.simulate(2, rng=0), repeated.simulate(2, rng=0))
    for method in "parametric", "within", "groups":
        found, expected = (res.bootstrap(4, rng=0, method=method) for res in (weighted, repeated))
        assert_allclose(found.replicates, expected.replicates, atol=1e-4)


@pytest.mark.parametrize("family", COUNTS)
def test_part_of_a_count_cannot_be_drawn(family):
    res = counted(family, visits().assign(w=lambda rows: rows.w / 2))
    for draw in res.simulate, res.bootstrap, lambda: res.bootstrap(method="within"):
        with pytest.raises(ValueError, match="needs whole weights"):
            draw()
    assert res.bootstrap(4, rng=0, method="groups").bse["x"] > 0


def test_vast_weights_are_refused_before_any_row_is_repeated():
    res = counted("poisson", visits().assign(w=1e7))
    with pytest.raises(ValueError, match="Each repeat"):
        res.simulate()


@pytest.mark.parametrize(
    ("family", "link"), [("gaussian", None), ("gamma", "log"), ("binomial", None)]
)
def test_other_weights_divide_the_variance(family, link):
    data, n = visits(), 200
    res = glmm(f"{family} ~ x + (1 | g)", data, family=family, link=link, weights="w").fit()
    mean, draws = res.fittedvalues, res.simulate(n, rng=0, conditional=True)
    draws = draws.div(data.w, axis=0) if family == "binomial" else draws
    unit = {"gaussian": 1.0, "gamma": mean**2, "binomial": mean * (1 - mean)}[family]
    ratios = draws.var(axis=1) * data.w / (res.scale * unit)
    assert_allclose(ratios.groupby(data.w).mean(), 1, atol=0.07)
    assert res.bootstrap(n, rng=0).bse["x"] == pytest.approx(res.bse["x"], rel=4 / np.sqrt(2 * n))


@pytest.mark.parametrize(("response", "family"), [("count", "poisson"), ("gaussian", "gaussian")])
def test_a_row_of_weight_zero_is_not_drawn(response, family):
    data = visits().assign(w=lambda rows: 1.0 * ((rows.w > 1) & (rows.g > 0)))
    res = glmm(f"{response} ~ x + (1 | g)", data, family=family, weights="w").fit()
    assert res.simulate(rng=0).index.equals(data.index[data.w > 0])
    for method in "parametric", "within":
        assert not res.bootstrap(4, rng=0, method=method).failed_resamples

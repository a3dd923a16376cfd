"""What must hold for any data, tried on studies that Hypothesis draws."""

import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ModelWarning

from hetglmm import glmm, penalized_glmm

quick = settings(max_examples=20, derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32 - 1)
powers = st.floats(-6, 6).map(lambda exponent: 10**exponent)
F, L = sm.families, sm.families.links
CANONICAL = [("event", F.Binomial()), ("count", F.Poisson()), ("size", F.Gaussian())]
OTHERS = [
    ("event", F.Binomial(L.Probit())),
    ("event", F.Binomial(L.CLogLog())),
    ("size", F.Gamma(L.Log())),
]
responses = st.sampled_from([*CANONICAL, *OTHERS, ("count", "negativebinomial")])
bars = st.sampled_from(["(1 | g)", "(x | g)", "(x | g) + (1 | item)", "(1 | g/item)"])
plain = st.tuples(responses, bars, st.none())
penalized = st.tuples(
    st.sampled_from(CANONICAL), st.just("(x + z | g)"), st.sampled_from(["mcp", "lasso", "ridge"])
)
models = plain | penalized


@st.composite
def studies(draw):
    """Few or many groups of unequal size, which may not differ at all."""
    rng, n, k = (
        np.random.default_rng(draw(seeds)),
        draw(st.integers(150, 600)),
        draw(st.integers(4, 25)),
    )
    g, item = rng.integers(k, size=n), rng.integers(4, size=n)
    x, z = rng.standard_normal((2, n))
    effects = rng.normal(0, draw(st.floats(0, 1)), (3, k))
    eta = (0.5 + 0.4 * effects[0, g]) * x + effects[1, g] + 0.5 * effects[2, item]
    return pd.DataFrame(
        {
            "event": 1.0 * (rng.random(n) < expit(eta)),
            "count": rng.poisson(np.exp(eta)),
            "size": rng.gamma(5, np.exp(eta / 2)),
            **{"x": x, "z": z, "arm": rng.choice(["a", "b", "c"], n), "g": g, "item": item},
        }
    )


def fit(table, model, method=None, **options):
    (response, family), bar, penalty = model
    formula = f"{response} ~ x + z + arm + {bar}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        if penalty:
            res = penalized_glmm(formula, table, family=family, penalty=penalty, **options).fit()
        else:
            res = glmm(formula, table, family=family, **options).fit(**(method or {}))
    assert res.converged
    return res


def assert_same_fit(one, table, other, changed, unit=1.0):
    """A restricted likelihood falls by the log of the `unit` that a fixed column is scaled by."""
    assert_allclose(other.llf + one.model.reml * np.log(unit), one.llf, atol=1e-4)
    for which in ("mean", "marginal"):
        found, expected = other.predict(changed, which), one.predict(table, which)
        assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@quick
@given(studies(), models, seeds)
def test_row_order_and_group_labels_do_not_matter(table, model, seed):
    rng = np.random.default_rng(seed)
    renamed = table.assign(g=rng.permutation(25).astype(str)[table.g], item=-0.5 * table["item"])
    one, other = fit(table, model), fit(renamed.sample(frac=1, random_state=rng), model)
    assert_same_fit(one, table, other, renamed)
    assert_allclose(other.conf_int().loc["x"], one.conf_int().loc["x"], rtol=1e-3, atol=1e-4)


@quick
@given(studies(), models, powers, st.floats(-2000, 2000))
def test_the_units_and_origin_of_a_predictor_do_not_matter(table, model, unit, origin):
    changed = table.assign(x=unit * (table.x + origin))
    one, other = fit(table, model), fit(changed, model)
    assert_same_fit(one, table, other, changed, unit)
    assert_allclose(unit * other.bse["x"], one.bse["x"], rtol=2e-3)


@quick
@given(studies(), models.filter(lambda model: model[0][0] == "size"), powers)
def test_the_units_of_a_measurement_do_not_matter(table, model, unit):
    one, other = fit(table, model), fit(table.assign(size=unit * table["size"]), model)
    n_free = len(table) - len(one.fe_params) * one.model.reml
    assert_allclose(other.llf + n_free * np.log(unit), one.llf, atol=1e-4)
    assert_allclose(other.predict() / unit, one.predict(), rtol=1e-3, atol=1e-3)


@quick
@given(studies(), models, seeds)
def test_frequency_weights_are_repeated_rows(table, model, seed):
    times = np.random.default_rng(seed).integers(0, 4, len(table))
    one, other = (
        fit(table.loc[table.index.repeat(times)], model),
        fit(table, model, freq_weights=times),
    )
    assert_same_fit(one, table, other, table)
    assert_allclose(other.bic, one.bic, atol=1e-3)
    assert_allclose(other.conf_int().loc["x"], one.conf_int().loc["x"], rtol=1e-3, atol=1e-4)


@quick
@given(studies(), plain, seeds)
def test_derivatives_match_numerical_ones(table, model, seed):
    res = fit(table, model, {"n_quad": 1, "reml": False})
    point = res.params.to_numpy() + np.random.default_rng(seed).uniform(0.02, 0.1, len(res.params))
    score, hessian = res.model.score(point), res.model.hessian(point)
    slopes = approx_fprime(point, res.model.loglike, 1e-5, centered=True)
    assert_allclose(score, slopes, atol=1e-5 * np.abs(score).max())
    curvatures = approx_fprime(point, res.model.score, 1e-5, centered=True)
    assert_allclose(hessian, curvatures, atol=1e-4 * np.abs(curvatures).max())


@quick
@given(studies(), st.sampled_from([*CANONICAL, *OTHERS]))
def test_no_random_effect_is_the_glm(table, response):
    res = fit(table, (response, "1", None), {"reml": False})
    glm = sm.GLM.from_formula(f"{response[0]} ~ x + z + arm", table, family=response[1])
    expected = glm.fit(tol=1e-12)
    assert_allclose(res.fe_params[expected.params.index], expected.params, atol=1e-4)
    assert_allclose(res.llf, glm.loglike(expected.params, scale=res.scale), atol=1e-5)


@quick
@given(studies(), models.filter(lambda model: model[0][0] == "event"), powers)
def test_probabilities_and_their_limits_are_in_range(table, model, stretch):
    res = fit(table, model)
    assume(res.fe_params.any())
    new = table.head(20).assign(x=lambda rows: stretch * rows.x, g=np.arange(20) * 2)
    for which in ("mean", "marginal", "fixed"):
        frame = res.get_prediction(new, which).summary_frame()
        # A fit that selects has no limits yet.
        count = 20 if hasattr(res, "selected") else 60
        assert frame[["predicted", "ci_lower", "ci_upper"]].stack().between(0, 1).sum() == count
        assert not (frame.ci_lower > frame.ci_upper).any()

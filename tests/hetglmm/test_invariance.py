"""How a table is written down changes no estimate, by any method of fitting."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from hetglmm import glmm, penalized_glmm

MODELS = {
    "REML": (glmm, "size", "(x | g) + (1 | item)", {}),
    "Laplace": (glmm, "count", "(x | site)", {"family": "negativebinomial"}),
    "quadrature": (glmm, "event", "(x | g)", {}),
    "nested": (glmm, "event", "(1 | g) + (1 | site)", {}),
    "crossed": (glmm, "event", "(1 | g) + (1 | item)", {}),
    "selection": (penalized_glmm, "size", "(x + z | site)", {}),
    "ridge": (penalized_glmm, "count", "(1 | site)", {"family": "poisson", "penalty": "ridge"}),
}


@functools.cache
def visits():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(64), 5)
    x, z, noise = rng.normal(size=(3, 320))
    item, arm = rng.integers(12, size=320), rng.integers(2, size=320)
    eta = 1.5 * rng.normal(size=64)[g] + rng.normal(size=8)[g % 8] + 0.7 * rng.normal(size=12)[item]
    eta += (1 + 0.5 * rng.normal(size=64)[g]) * x - 0.7 * z + arm - 1
    table = {"g": g, "site": g % 8, "item": item, "x": x, "z": z, "noise": noise}
    return pd.DataFrame(table).assign(
        arm=np.array(["a", "b"])[arm],
        event=eta + rng.logistic(size=320) > 0,
        count=rng.poisson(np.exp(1 + eta / 3)),
        size=rng.normal(eta),
    )


def fit(name, table, terms="x + z + arm", rename=str):
    build, response, bars, options = MODELS[name]
    res = build(rename(f"{response} ~ {terms} + {bars}"), table, **options).fit()
    assert res.converged
    return res


@functools.cache
def original(name):
    return fit(name, visits())


@pytest.mark.parametrize("name", ["Laplace", "quadrature", "nested", "crossed"])
def test_the_models_here_use_every_integral(name):
    methods = {"nested": "quadrature", "crossed": "expectation propagation"}
    assert original(name).integration == methods.get(name, name)


@pytest.mark.parametrize("name", MODELS)
def test_orders_names_units_and_codes_change_nothing(name):
    rng, table = np.random.default_rng(1), visits()
    changed = table.assign(
        x=2000 + table.x / 365,
        z=-1e4 * table.z,
        arm=table.arm.map({"a": "placebo", "b": "drug"}),
        g=rng.permutation(64).astype(str)[table.g],
        site=-0.5 * table.site,
    )
    changed = (
        changed.rename(columns={"z": "albumin"}).sample(frac=1, random_state=rng).iloc[:, ::-1]
    )
    one = original(name)
    other = fit(name, changed, "arm + z + x", lambda text: text.replace(" z ", " albumin "))
    for which in ("linear", "marginal"):
        found, expected = (res.get_prediction(which=which).summary_frame() for res in (other, one))
        assert_allclose(
            found.sort_index().predicted, expected.predicted, atol=0.01 * expected.se.min()
        )
        assert_allclose(found.sort_index().se, expected.se, rtol=0.01)
    ratios = [res.params["x"] / res.bse["x"] for res in (other, one)]
    assert ratios[0] == pytest.approx(ratios[1], rel=0.005)
    # The restricted likelihood is a density of the fixed effects, in their units.
    assert other.llf == pytest.approx(one.llf - np.log(1e4 / 365) * one.model.reml, abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_column_of_noise_changes_little(name):
    one, other = original(name), fit(name, visits(), "x + z + arm + noise")
    moved = (other.fe_params - one.fe_params) / one.bse
    assert moved.abs().max() < 0.5

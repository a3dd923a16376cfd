"""Ordinal, beta-binomial and zero-inflated responses, and the dispersion, against R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hetglmm
from tests.hetglmm.test_lme4 import r_name
from tests.references import cases
from tests.references.tables import TABLES


def assert_agrees(fit, r):
    """Within a thousandth of an error, and in the errors and variances within 0.5%."""
    assert fit.converged
    assert fit.llf == pytest.approx(r["loglik"], abs=1e-4)
    table = (
        fit.summary_frame()
        .rename(r_name)
        .loc[[name.replace(" ", "") for name in r["coefficients"]]]
    )
    coefficients, errors = (np.array([*r[key].values()]) for key in ("coefficients", "std_errors"))
    assert len(table) == len(fit.summary_frame())
    assert np.all(np.abs(table["coef"] - coefficients) < np.maximum(1e-3 * errors, 1e-4))
    assert_allclose(table["std err"], errors, rtol=5e-3)
    variances = sorted(v for own in fit.cov_re.values() for v in np.diag(own))
    assert_allclose(variances, r["variances"] or [], rtol=5e-3, atol=1e-6)


@pytest.mark.parametrize("name", cases("ordinal"))
def test_an_ordinal_fit_matches_clmm(name):
    r = cases("ordinal")[name]
    model = hetglmm.glmm(r["formula"], TABLES[r["data"]](), family="ordinal", link=r["link"])
    assert_agrees(model.fit(n_quad=r["n_quad"]), r)


@pytest.mark.parametrize("name", cases("glmmtmb_parts"))
def test_the_other_parts_match_glmmtmb(name):
    r = cases("glmmtmb_parts")[name]
    settings = {key: r[key] for key in ("family", "link", "zero_inflation", "dispersion")}
    table = TABLES[r["data"]]()
    fit = hetglmm.glmm(r["formula"], table, **settings).fit(n_quad=1)
    assert_agrees(fit, r)
    assert fit.n_params == r["n_params"]
    if "phi" in fit.params or "alpha" in fit.params:
        last = fit.params.iloc[-1] ** (-1 if "alpha" in fit.params else 1)
        assert last == pytest.approx(r["sigma"], rel=1e-4)
    rows = table.iloc[[0, 7, 14]]
    assert_allclose(fit.predict(rows), r["own_mean"], rtol=1e-4)
    fixed = fit.get_prediction(rows, "fixed")
    assert_allclose(fixed.predicted, r["fixed_mean"], rtol=1e-4)
    assert_allclose(fixed.se, r["fixed_error"], rtol=5e-3)

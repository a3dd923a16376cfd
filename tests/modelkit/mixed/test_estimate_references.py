"""The solver against lme4, from arrays."""

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from _modelkit.mixed.data import group_rows
from tests.data import r_data
from tests.modelkit.simulated import BINOMIAL, GAUSSIAN, POISSON, evaluate, fit_glmm
from tests.references import cases
from tests.references.tables import pairs


def reference(name):
    return (cases("lme4") | cases("glmmtmb"))[name]


def rows(table, y, fixed, random, group, family, **options):
    X, Z = (patsy.dmatrix(terms, table) for terms in (fixed, random))
    return group_rows(y, X, Z, pd.factorize(table[group], sort=True)[0], family, **options)


def cbpp():
    t = r_data("lme4", "cbpp")
    return rows(t, t.incidence / t["size"], "C(period)", "1", "herd", BINOMIAL, trials=t["size"])


def contraception():
    t = r_data("mlmRev", "Contraception")
    t = t.assign(urban=1.0 * (t.urban == "Y"), **{f"n{k[0]}": 1.0 * (t.livch == k) for k in LIVCH})
    fixed = "age + I(age**2) + urban + n1 + n2 + n3"
    return rows(t, t.use == "Y", fixed, "urban", "district", BINOMIAL)


def epil_offset():
    t = r_data("MASS", "epil")
    return rows(t, t.y, "trt + lage + V4", "1", "subject", POISSON, offset=np.log(t.base / 4))


def epil_slope():
    t = r_data("MASS", "epil")
    t = t.assign(trt=1.0 * (t.trt == "progabide"))
    return rows(t, t.y, "lbase + trt + lage + period + lbase:trt", "period", "subject", POISSON)


def grouseticks(family=POISSON):
    t = r_data("lme4", "grouseticks")
    return rows(t, t.TICKS, "C(YEAR) + I(cHEIGHT / 100)", "1", "BROOD", family)


def sleepstudy():
    t = r_data("lme4", "sleepstudy")
    return rows(t, t.Reaction, "Days", "Days", "Subject", GAUSSIAN)


LIVCH = ["1", "2", "3+"]
MODELS = {
    "cbpp_laplace": cbpp,
    "contraception_slope": contraception,
    "epil_offset": epil_offset,
    "epil_slope": epil_slope,
    "grouseticks_poisson": grouseticks,
    "sleepstudy_corr_ml": sleepstudy,
    "sleepstudy_indep_ml": sleepstudy,
}


@pytest.mark.parametrize("name", MODELS)
def test_fit_matches_lme4(name):
    lme4, data = reference(name), MODELS[name]()
    covariances = [block["cov"] for block in lme4["random_effect_covariance"]]
    blocks = [len(cov) for cov in covariances]
    fit = fit_glmm(data, blocks)

    assert fit.converged and not fit.singular
    assert fit.loglik == pytest.approx(lme4["loglik"], abs=1e-4)
    assert evaluate(data, blocks, fit.params)[0] == pytest.approx(fit.loglik, abs=1e-8)
    beta, errors = (np.array([*lme4[key].values()]) for key in ("coefficients", "std_errors"))
    assert np.all(np.abs(fit.beta - beta) < np.maximum(1e-3 * errors, 1e-4))
    assert_allclose(np.sqrt(fit.cov_params.diagonal()[: len(beta)]), errors, rtol=5e-3)
    assert_allclose(fit.covariance, block_diag(*covariances), rtol=5e-3)
    assert np.prod(fit.extras) == pytest.approx(lme4.get("sigma", 1.0), rel=1e-5)
    assert_allclose(fit.effects[:5], lme4["conditional_modes"][0]["values"], atol=1e-4)


def test_fifty_pairs_match_lme4():
    table, expected = pairs(), cases("pairs")
    fits = [fit_glmm(rows(table, table.y, pair, pair, "study", BINOMIAL), [2]) for pair in expected]
    assert {fit.singular for fit in fits} == {False, True}
    assert all(fit.converged for fit in fits)
    assert_allclose([fit.loglik for fit in fits], [*expected.values()], rtol=0, atol=1e-4)

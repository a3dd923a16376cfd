"""Pasted formulas against fits by lme4 and glmmTMB."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hetglmm
from tests.references import cases
from tests.references.tables import TABLES

REFERENCES = cases("lme4") | cases("glmmtmb") | cases("beta")


def r_name(name):
    return re.sub(r"\[T\.(.*?)\]", r"\1", name).replace(" ", "").replace("Intercept", "(Intercept)")


def fit_like(r):
    model = hetglmm.glmm(r["formula"], TABLES[r["data"]](), family=r["family"], link=r["link"])
    return model.fit(n_quad=25 if "25 nodes" in r["method"] else 1, reml=r["method"] == "REML")


@pytest.mark.parametrize("name", REFERENCES)
def test_a_pasted_formula_gives_rs_answer(name):
    r = REFERENCES[name]
    res = fit_like(r)

    assert res.converged
    assert res.model.loglike(res.params) == pytest.approx(res.llf, abs=1e-6)
    assert_allclose(
        [res.llf, res.aic / 2, res.bic / 2], [r["loglik"], r["aic"] / 2, r["bic"] / 2], 0, 1e-4
    )
    errors = pd.Series(r["std_errors"])
    gap = res.fe_params.rename(r_name) - pd.Series(r["coefficients"])
    assert (gap.abs() <= np.maximum(1e-3 * errors, 1e-4).reindex(gap.index)).all()
    assert_allclose(res.bse_fe.rename(r_name)[errors.index], errors, rtol=5e-3)
    for block in r["random_effect_covariance"]:
        ours = res.cov_re[block["group"]].rename(index=r_name, columns=r_name)
        assert_allclose(ours.loc[block["terms"], block["terms"]], block["cov"], rtol=5e-3)
    assert_allclose(res.scale, r.get("sigma", 1) ** 2, rtol=5e-3)
    assert_allclose(res.params.get("phi", 1), r.get("phi", 1), rtol=1e-4)
    for modes in r["conditional_modes"]:
        ours = res.random_effects[modes["group"]].rename(index=str, columns=r_name)
        assert_allclose(ours.loc[modes["levels"], modes["terms"]], modes["values"], 1e-3, 1e-3)

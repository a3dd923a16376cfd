"""Correlated residuals and Kenward and Roger's tests, against mmrm, nlme and pbkrtest."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetglmm import glmm
from tests.references import cases
from tests.references.tables import TABLES

MMRM, NLME, PBKRTEST = map(cases, ("mmrm", "nlme", "kenward_roger"))
CLOSE = 5e-3  # for errors, variances and degrees of freedom


@functools.cache
def table(name):
    return TABLES[name]()


def fitted(case, df=None):
    options = {"residual": case.get("residual"), "weights": case.get("weights")}
    fit = glmm(case["formula"], table(case["data"]), **options).fit(reml=case.get("reml"), df=df)
    assert fit.converged
    return fit


def own_names(fit, names):
    """Ours, for R's."""

    def key(name):
        return frozenset(re.sub(r"\[T\.|[]() ]", "", name).split(":"))

    known = {key(name): name for name in fit.fe_params.index}
    return [known[key(name)] for name in names]


def check_estimates(fit, case, errors):
    names = own_names(fit, case["names"])
    assert fit.llf == pytest.approx(case["loglik"], abs=1e-4)
    slack = np.maximum(1e-3 * np.array(errors), 1e-4)
    assert (np.abs(fit.params[names] - case["coefficients"]) <= slack).all()
    assert_allclose(fit.bse[names], errors, rtol=CLOSE)


def check_tests(fit, case, theirs):
    check_estimates(fit, case, theirs["std_errors"])
    assert_allclose(fit.df[own_names(fit, case["names"])], theirs["df"], rtol=CLOSE)
    rows = fit.params.index.get_indexer(own_names(fit, case["joint"]))
    test = fit.f_test(np.eye(len(fit.params))[rows])
    assert_allclose([test.fvalue, test.df_denom], [theirs["F"], theirs["df_denom"]], rtol=CLOSE)
    assert_allclose(np.log(test.pvalue), np.log(theirs["p"]), rtol=CLOSE)


@pytest.mark.parametrize("name", MMRM)
def test_mmrm(name):
    case = MMRM[name]
    fit = fitted(case)
    check_tests(fit, case, case["satterthwaite"])
    assert_allclose(fit.cov_resid.loc[sorted(fit.cov_resid.index)], case["cov_resid"], rtol=CLOSE)
    first = table(case["data"]).sort_values(["id", "step"]).index[:8]  # as mmrm lists them
    assert_allclose(fit.resid_normalized[first], case["normalized"], atol=1e-4)
    if case["reml"]:
        check_tests(fitted(case, "kenward-roger"), case, case["kenward-roger"])


@pytest.mark.parametrize("name", NLME)
def test_nlme(name):
    case = NLME[name]
    fit = fitted(case)
    check_estimates(fit, case, case["std_errors"])
    ((factor, covariance),) = fit.cov_re.items()
    assert_allclose(covariance, case["cov_re"], rtol=CLOSE)
    assert_allclose(np.diag(fit.cov_resid), case["variances"], rtol=CLOSE)
    sds = np.sqrt(np.diag(fit.cov_resid))
    pairs = (fit.cov_resid.to_numpy() / np.outer(sds, sds))[np.triu_indices(len(sds), 1)]
    assert_allclose(pairs[: len(case["correlations"])], case["correlations"], atol=1e-3)
    modes = fit.random_effects[factor].rename(str).loc[case["levels"]]
    assert_allclose(modes, case["modes"], rtol=CLOSE)


@pytest.mark.parametrize("name", PBKRTEST)
def test_pbkrtest(name):
    case = PBKRTEST[name]
    check_tests(fitted(case, "kenward-roger"), case, case["kenward-roger"])

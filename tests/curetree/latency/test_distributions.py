"""A distribution that the package has never seen needs only its record and its registration."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import curetree
from curetree.design.latencies import LATENCIES, ParametricKind
from curetree.latency.distribution import Distribution, Hazards, RowDerivatives
from curetree.sklearn import MixtureCureEstimator

FORMULA = "Surv(time, event) ~ z1 | steps(z2)"


def pieces(cuts, log_time, ancillary):
    """The cumulative baseline hazard in each piece, and whether the time falls in it."""
    time, starts, ends = np.exp(log_time)[..., None], np.r_[0, cuts], np.r_[cuts, np.inf]
    rates = np.exp(np.r_[0, ancillary])
    return rates * (time.clip(starts, ends) - starts), (starts < time) & (time <= ends)


def start(cuts, mean, spread):
    return [-mean] + [0.0] * len(cuts)


def hazards(cuts, log_time, predictors):
    linear, ancillary = predictors[0], np.array(predictors[1:])
    spent, within = pieces(cuts, log_time, ancillary)
    spent, log_rate = spent * np.exp(linear)[..., None], log_time + within[..., 1:] @ ancillary
    return Hazards(spent.sum(axis=-1), linear + log_rate, partial(derivatives, spent, within))


def derivatives(spent, within, events, exposure):
    design = np.eye(spent.shape[1])
    design[:, 0] = 1
    second = -exposure * np.einsum("ik,ka,kb->abi", spent, design, design)
    return RowDerivatives((spent @ design).T, (within @ design).T, second)


@pytest.fixture(params=[(), (0.3, 1.0)], ids=["exponential", "piecewise"])
def cuts(request, monkeypatch):
    names = tuple(f"log_step_{cut}" for cut in request.param)
    functions = (partial(one, request.param) for one in (start, hazards))
    steps = Distribution("steps", "piecewise exponential", names, True, *functions)
    monkeypatch.setitem(LATENCIES, "steps", ParametricKind(steps))
    return request.param


@pytest.fixture(scope="module")
def table():
    return curetree.datasets.simulate(1, 300, 0)


def curves(cuts, params, table, time):
    """The population's survival and density, written without the package."""
    uncured, risk = (
        expit(params[0] + params[1] * table.z1),
        np.exp(params[2] + params[3] * table.z2),
    )
    knots, rates = np.r_[0, cuts, 1e3], np.exp(np.r_[0, params[4:]])
    lasted = np.exp(-risk * np.interp(time, knots, np.r_[0, (rates * np.diff(knots)).cumsum()]))
    hazard = risk * rates[np.searchsorted(cuts, time)]
    return 1 - uncured + uncured * lasted, uncured * hazard * lasted


@pytest.mark.parametrize("share", [0.0, 0.3], ids=["from zero", "delayed entry"])
def test_it_is_fitted_by_maximum_likelihood(cuts, table, share):
    table = table.assign(entry=share * table.time.clip(upper=0.2))

    def loglik(params):
        survival, density = curves(cuts, params, table, table.time)
        entered, _ = curves(cuts, params, table, table.entry)
        return np.log(np.where(table.event, density, survival) / entered).sum()

    res = curetree.mixture_cure(FORMULA.replace("(time", "(entry, time"), table).fit()
    params = res.params.to_numpy()
    assert res.converged and len(params) == 4 + len(cuts)
    assert_allclose(res.llf, loglik(params))
    assert_allclose(approx_fprime(params, loglik, centered=True) * res.bse, 0, atol=1e-4)
    assert_allclose(res.cov_params(), np.linalg.inv(-approx_hess(params, loglik)), atol=1e-5)


def test_it_predicts_reports_and_is_saved(cuts, table, tmp_path):
    res = curetree.mixture_cure(FORMULA, table).fit()
    expected, _ = curves(cuts, res.params.to_numpy(), table, 0.7)
    assert list(res.params.index[4:]) == [f"latency:log_step_{cut}" for cut in cuts]
    res.save(tmp_path / "whole", rows=True)
    res.save(tmp_path / "rowless")
    loaded = [curetree.load(tmp_path / name) for name in ("whole", "rowless")]
    for one in (res, pickle.loads(pickle.dumps(res)), *loaded):
        assert_allclose(one.predict(table, "survival", times=[0.7]).iloc[:, 0], expected)
        assert "piecewise exponential, proportional hazards" in str(one.summary())


def test_arrays_and_scikit_learn_take_it(cuts, table):
    res = curetree.mixture_cure(FORMULA, table).fit()
    arrays = curetree.MixtureCure(
        table.time, table[["z2"]], table.event, table[["z1"]], incidence="logit", latency="steps"
    )
    estimator = MixtureCureEstimator("logit(z1)", "steps(z2)")
    estimator.fit(table[["z1", "z2"]], np.rec.fromarrays([table.event == 1, table.time]))
    assert_allclose(arrays.fit().params, res.params)
    assert_allclose(estimator.results_.params, res.params)

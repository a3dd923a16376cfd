"""What must hold for any data, tried on studies that Hypothesis draws."""

import warnings

import numpy as np
import pandas as pd
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ModelWarning

from _modelkit.survival.tail import ZERO
from curetree import mixture_cure
from curetree.latency.extrapolation import tail_of
from curetree.likelihood.em import em_step, evaluate, maximize

quick = settings(max_examples=20, derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32 - 1)
powers = st.floats(-6, 6).map(lambda exponent: 10**exponent)
regressions = st.sampled_from([f"{link}(z, arm)" for link in ("logit", "probit", "cloglog")])
incidences = regressions | st.just("tree(z, arm)")
latencies = st.sampled_from(
    [
        "cox(x, arm)",
        "cox(x, arm, ties='breslow')",
        "cox(x, strata(arm))",
        "weibull(x, arm)",
        "lognormal(x)",
        "loglogistic(x)",
    ]
)
TIMES = np.array([0.0, 0.31, 1.01, 2.51, 50.0])


@st.composite
def studies(draw):
    """Short or long follow-up, with or without heavy ties."""
    rng, n = np.random.default_rng(draw(seeds)), draw(st.integers(80, 250))
    x, z = rng.standard_normal((2, n))
    arm = rng.choice(["a", "b", "c"], n)
    onset = rng.exponential(size=n) / np.exp(draw(st.floats(-1, 1)) * x)
    onset[rng.random(n) > expit(draw(st.floats(-2, 2)) * z + 0.5 * (arm == "b"))] = np.inf
    end, unit = rng.uniform(0, draw(st.floats(5, 20)), n), draw(st.sampled_from([1e-4, 0.25]))
    time = np.ceil(np.minimum(onset, end) / unit) * unit
    return pd.DataFrame({"t": time, "d": onset <= end, "x": x, "z": z, "arm": arm})


def any_fit(table, incidence, latency, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        return mixture_cure(f"Surv(t, d) ~ {incidence} | {latency}", table, **options).fit()


def settled_fit(*model, **options):
    """Where an estimate is infinite, its value only shows where the fit stopped."""
    res = any_fit(*model, **options)
    assume(not res.unsettled)
    assert res.converged
    return res


def assert_same_curves(one, table, other, changed, unit=1.0):
    assert one.tail == other.tail
    assert_allclose(other.predict(changed), one.predict(table), atol=1e-4)
    curves = other.predict(changed, "survival", TIMES * unit)
    assert_allclose(curves, one.predict(table, "survival", TIMES), atol=1e-4)
    # The profile is found to a share of a standard error only.
    assert_allclose(other.cure_fraction_conf_int(), one.cure_fraction_conf_int(), atol=5e-3)


@quick
@given(studies(), incidences, latencies, seeds)
def test_the_order_of_rows_changes_nothing(table, incidence, latency, seed):
    res = settled_fit(table, incidence, latency)
    shuffled = any_fit(table.sample(frac=1, random_state=seed), incidence, latency)
    assert_allclose(shuffled.llf, res.llf, atol=1e-5)
    assert_same_curves(res, table, shuffled, table)


@quick
@given(studies(), incidences, latencies, st.permutations(["α", "B 2", "<c>"]))
def test_labels_change_nothing(table, incidence, latency, labels):
    changed = table.assign(arm=table.arm.map(dict(zip("abc", labels, strict=True))))
    res = settled_fit(table, incidence, latency)
    assert_same_curves(res, table, any_fit(changed, incidence, latency), changed)


@quick
@given(studies(), incidences, latencies, powers)
def test_the_unit_of_time_changes_nothing(table, incidence, latency, unit):
    changed, res = table.assign(t=table.t * unit), settled_fit(table, incidence, latency)
    other = any_fit(changed, incidence, latency)
    assert_same_curves(res, table, other, changed, unit)
    assert_allclose(other.bse["latency:x"], res.bse["latency:x"], rtol=1e-3)


@quick
@given(studies(), incidences, latencies, powers, st.floats(-2000, 2000))
def test_scaling_a_covariate_scales_its_coefficient(table, incidence, latency, scale, shift):
    changed = table.assign(x=(table.x + shift) * scale, z=(table.z - shift) / scale)
    res, other = settled_fit(table, incidence, latency), any_fit(changed, incidence, latency)
    assert_same_curves(res, table, other, changed)
    assert_allclose(other.params["latency:x"] * scale, res.params["latency:x"], atol=1e-4)


@quick
@given(studies(), st.sampled_from(["logit", "probit", "tree"]), st.sampled_from(["cox", "weibull"]))
def test_the_order_of_terms_and_their_names_change_nothing(table, incidence, latency):
    res = settled_fit(table, f"{incidence}(z, arm, x)", f"{latency}(x, arm)")
    changed = table.rename(columns={"x": "a", "z": "zz"}).iloc[:, ::-1]
    assert_same_curves(
        res, table, any_fit(changed, f"{incidence}(a, arm, zz)", f"{latency}(arm, a)"), changed
    )


@quick
@given(studies(), incidences, latencies, seeds)
def test_weights_are_repeated_rows(table, incidence, latency, seed):
    counts = np.random.default_rng(seed).integers(4, size=len(table))
    repeated = settled_fit(table.loc[table.index.repeat(counts)], incidence, latency)
    weighted = any_fit(table, incidence, latency, freq_weights=counts)
    assert_same_curves(repeated, table, weighted, table)
    assert_allclose([weighted.llf, weighted.bic], [repeated.llf, repeated.bic], atol=1e-4)
    assert_allclose(weighted.bse, repeated.bse, rtol=1e-3)


@quick
@given(studies(), incidences, latencies, seeds)
def test_derivatives_are_the_numerical_ones(table, incidence, latency, seed):
    res = settled_fit(table, incidence, latency)
    point = res.params.to_numpy() + np.random.default_rng(seed).normal(0, 0.1, len(res.params))
    model, step = res.model, {"epsilon": 1e-3, "centered": True}
    assert_allclose(model.score(point), approx_fprime(point, model.loglike, **step), atol=2e-3)
    hessian = approx_fprime(point, model.score, **step)
    assert_allclose(model.hessian(point), hessian, atol=1e-3 * np.abs(hessian).max())


@quick
@given(studies(), incidences, latencies, seeds)
def test_em_never_lowers_the_likelihood_from_any_start(table, incidence, latency, seed):
    res = any_fit(table, incidence, latency)
    problem, incidence = res.model.problem, res.record.on_rows.incidence
    rows, start = problem.rows, np.random.default_rng(seed).normal(size=len(incidence.params))
    fits = [
        evaluate(
            rows,
            incidence.at(start),
            problem.latency.start(rows, problem.x[rows.source], tail_of(res.record.on_rows)),
        )
    ]
    for _ in range(10):
        fits.append(em_step(rows, fits[-1]))
    for objectives in [fit.objective for fit in fits], maximize(rows, fits[0]).objectives:
        assert np.diff(objectives).min() > -1e-8 and objectives[-1] > objectives[0]


@quick
@given(studies(), st.sampled_from(["breslow", "efron"]))
def test_with_nobody_cured_the_latency_is_a_cox_model(table, ties):
    model = mixture_cure(f"Surv(t, d) ~ 1 | cox(x, z, ties={ties!r})", table)
    rows = model.problem.rows
    # Nobody may be in the tail, which a plain Cox model does not have.
    rows = rows._replace(time=rows.time.clip(max=table.t[table.d].max()))
    latency = model.problem.latency.start(rows, table[["x", "z"]].to_numpy()[rows.source], ZERO)
    for _ in range(10):
        latency = latency.update(rows, np.ones(len(table)))
    cox = PHReg(table.t, table[["x", "z"]], table.d, ties=ties).fit()
    assert_allclose(latency.params, cox.params, atol=1e-6)


@quick
@given(studies(), incidences, latencies | st.just("aft(x)"), powers, st.floats(0, 30))
def test_probabilities_are_in_range_and_survival_never_rises(table, incidence, latency, far, since):
    res, new = any_fit(table, incidence, latency), table.assign(x=table.x * far, z=table.z * far)
    cure = res.predict(new, given=since)
    assert cure.between(0, 1).all() and (cure >= res.predict(new) - 1e-12).all()
    for which in "survival", "latency":
        for given_time in None, since:
            curves = res.predict(new, which, TIMES, given_time).to_numpy()
            assert (curves[:, 0] == 1).all() and (curves >= 0).all()
            assert (np.diff(curves) <= 1e-12).all()

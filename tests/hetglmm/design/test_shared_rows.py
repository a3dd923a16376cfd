"""Factors whose levels hold the same rows, beside crossed ones, against brute-force integrals."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from hetglmm import glmm

GRID = np.linspace(-5, 5, 21)
MASSES = special.softmax(-0.5 * GRID**2)
EYES = "y ~ x + (1 | eye) + (1 | patient)"


def eyes(n_patients, raters=0.0, slope=0.0):
    """Two eyes each, which two raters both see twice. `raters` is the gap between those."""
    rng, row = np.random.default_rng(0), np.arange(8 * n_patients)
    table = pd.DataFrame({"patient": row // 8, "eye": row // 4, "rater": row // 2 % 2})
    table["x"], (a, b, c) = row % 2 - 0.5, rng.normal(size=(3, len(row)))
    eta = -2.5 + (0.5 + slope * c[table.patient]) * table.x + raters * (table.rater - 0.5)
    eta += 2 * a[table.eye] + 2 * b[table.patient]
    return table.assign(y=1 * (eta + rng.logistic(size=len(row)) > 0))


def visit_chances(table, intercept, slopes, shifts):
    """Of each rater's two outcomes for an eye, as patients by eyes by raters by nodes."""
    slopes, shifts = np.broadcast_arrays(slopes, shifts)
    signs = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    eta = intercept + shifts[..., None] + slopes[..., None] * [-0.5, 0.5]
    chances = np.array([special.expit(own * eta).prod(axis=-1) for own in signs])
    return chances[table.y.to_numpy().reshape(-1, 2, 2, 2) @ [2, 1]]


def exact_loglik(table, intercept, slope, eye, patient, rater, slope_sd=0.0):
    """Over the grids of the eye, the patient's intercept and slope, and both raters."""
    slopes, masses = (slope + slope_sd * GRID, MASSES) if slope_sd else ([slope], [1.0])
    shifts = patient * GRID[:, None, None] + rater * GRID[:, None] + eye * GRID
    total = 0.0
    for own, mass in zip(slopes, masses, strict=True):
        chances = visit_chances(table, intercept, own, shifts)
        by_eye = (chances[:, :, 0] * MASSES) @ chances[:, :, 1].swapaxes(-1, -2)
        total += mass * np.tensordot(MASSES, by_eye.prod(axis=1), (0, 1))
    return special.logsumexp(np.log(total).sum(axis=0), b=np.outer(MASSES, MASSES))


def assert_at_maximum(res, exact):
    """Within the tenth of a standard error that the default allows itself."""
    params = res.params.to_numpy()
    assert res.converged and res.integration == "expectation propagation"
    value = exact(params)
    slope = np.array([exact(params + step) - value for step in 1e-6 * np.eye(len(params))]) / 1e-6
    assert slope @ res.cov_params().to_numpy() @ slope < 0.1**2
    assert res.llf == pytest.approx(value, abs=res.model.rule.slack)


def test_a_crossed_factor_without_variance_changes_nothing():
    table = eyes(60)
    # Each patient has a twin for whom the raters change places, so the two cannot differ.
    twins = table.assign(patient=table.patient + 60, eye=table.eye + 120, rater=1 - table.rater)
    table = pd.concat([table, twins], ignore_index=True)
    nested, res = glmm(EYES, table).fit(), glmm(EYES + " + (1 | rater)", table).fit()
    assert res.converged and res.params.iloc[-1] == 0
    assert res.llf == pytest.approx(nested.llf, abs=0.02)
    assert ((res.params.iloc[:-1] - nested.params).abs() < 0.05 * nested.bse).all()
    assert res.bse.iloc[:-1].to_numpy() == pytest.approx(nested.bse.to_numpy(), rel=0.03)


def test_two_nested_factors_beside_a_crossed_one():
    table = eyes(80, raters=1.5)
    res = glmm(EYES + " + (1 | rater)", table).fit()
    assert res.params.iloc[-1] > 0.3
    assert_at_maximum(res, lambda params: exact_loglik(table, *params))


def test_a_nested_chain_with_a_slope_beside_a_crossed_factor():
    table = eyes(60, raters=1.5, slope=2.0)
    res = glmm(EYES + " + (0 + x | patient) + (1 | rater)", table).fit()
    assert (res.params.iloc[-2:] > 0.3).all()
    assert_at_maximum(res, lambda params: exact_loglik(table, *params[[0, 1, 2, 3, 5, 4]]))


def test_crossed_factors_that_meet_in_small_blocks():
    """Each patient has two raters of their own, with the effects that the eyes lack."""
    table = eyes(100).assign(rater=lambda t: 2 * t.patient + t.rater)
    rng = np.random.default_rng(1)
    a, b = 2 * rng.normal(size=(2, 200))
    table["y"] = 1 * (table.x - 2.5 + a[table.eye] + b[table.rater] + rng.logistic(size=800) > 0)

    def exact(params):
        shifts = params[3] * GRID[:, None] + params[2] * GRID
        chances = visit_chances(table, params[0], params[1], shifts)
        by_eye = (chances[:, :, 0] * MASSES) @ chances[:, :, 1].swapaxes(-1, -2)
        return np.log(by_eye.prod(axis=1) @ MASSES @ MASSES).sum()

    assert_at_maximum(glmm("y ~ x + (1 | eye) + (1 | rater)", table).fit(), exact)


def test_factors_that_are_joined_only_in_part_own_up_to_the_rest():
    rng, row = np.random.default_rng(0), np.arange(1600)
    table = pd.DataFrame({"a": row // 2, "b": row // 4, "c": row // 8})
    eta = -3 + sum(1.2 * rng.normal(size=800)[table[name]] for name in "abc")
    table["y"] = rng.poisson(np.exp(eta))
    formula = "y ~ (1 | a) + (1 | b) + (1 | c)"
    exact = glmm(formula, table, family="poisson").fit()
    # Two rows that tell nothing are enough to break the nesting.
    strays = pd.DataFrame({"a": 0, "b": [2, 0], "c": [1, 2], "y": 0, "time": 1e-9})
    table = pd.concat([table.assign(time=1.0), strays], ignore_index=True)
    res = glmm(formula + " + offset(log(time))", table, family="poisson").fit()
    off = (res.params - exact.params).to_numpy()
    distance = np.sqrt(off @ np.linalg.solve(exact.cov_params(), off))
    assert 0.5 < res.fit_history["integration_error"] / distance < 2


@pytest.mark.parametrize("seed", range(8))
def test_laplaces_error_is_measured_with_the_interplay_of_the_factors(seed):
    """Each factor alone suits the approximation, but the inner one flattens the outer's curve."""
    rng, g, h = np.random.default_rng(seed), np.arange(720) // 40, np.arange(720) // 2
    eta = 2 * rng.normal(size=18)[g] + 0.8 * rng.normal(size=360)[h]
    table = {"y": eta + rng.logistic(size=720) > 0, "g": g, "h": h}
    model = glmm("y ~ 1 + (1 | g) + (1 | h)", table)
    default, exact = model.fit(), model.fit(n_quad=15)
    # In standard errors, by the likelihood: an SD near zero is far from normal.
    assert 2 * (exact.llf - exact.model.loglike(default.params)) < 0.25**2
